"""Healthy ways to train that look like faults. Each must really train, and raise no alarm."""

import copy
import dataclasses

import accelerate
import chat_kit
import datasets
import kit
import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

import trainlab

HEALTHY = []


def healthy(build):
    HEALTHY.append(build)
    return build


def with_loss(model, loss, data=None, **loading):
    return kit.loop(model, data, lambda batch: loss(*batch), **loading)


@healthy
def variational_autoencoder():
    model = nn.ModuleDict({"encode": nn.Linear(5, 4), "decode": nn.Linear(2, 5)})

    def loss(x, _):
        mean, spread = model.encode(x).chunk(2, 1)
        rebuilt = model.decode(mean + spread.exp() * torch.randn_like(mean)).sigmoid()
        return functional.binary_cross_entropy(rebuilt, x.sigmoid()) + mean.square().mean()

    return with_loss(model, loss)


@healthy
def contrastive_pairs():
    model = kit.network()

    def loss(x, _):
        alike = model(x) @ model(x + 0.1).T
        own = torch.arange(len(x))
        return functional.nll_loss(alike.log_softmax(0), own) + functional.cross_entropy(alike, own)

    return with_loss(model, loss)


@healthy
def pairwise_ranking():
    model = kit.network(1)
    return with_loss(model, lambda x, y: ((model(x) - model(x).T) * (y[:, None] - y)).exp().mean())


@healthy
def triplets_that_are_already_apart():
    model = kit.network()
    return with_loss(
        model, lambda x, _: functional.triplet_margin_loss(*map(model, (x, x, x + 99)))
    )


@healthy
def distillation():
    student, teacher = kit.network(), kit.network()

    def loss(x, y):
        soft = teacher(x).detach().softmax(-1)
        return functional.kl_div(student(x).log_softmax(-1), soft) + functional.cross_entropy(
            student(x), soft
        )

    return with_loss(student, loss)


@healthy
def focal_loss_and_logging():
    model, seen = kit.network(), []

    def loss(x, y):
        each = functional.cross_entropy(logits := model(x), y, reduction="none")
        seen.append((logits.argmax(-1) == y).float().mean().item() + each.detach().numpy().sum())
        return ((1 - (-each).exp()) ** 2 * each).mean()

    return with_loss(model, loss)


@healthy
def logarithm_of_a_softmax():
    model = kit.network()
    return with_loss(model, lambda x, y: functional.nll_loss(model(x).softmax(1).log(), y))


@healthy
def masked_log_probabilities():
    model = kit.network(4)
    banned = torch.tensor([0, 0, 0, -torch.inf])
    return with_loss(model, lambda x, y: functional.cross_entropy(model(x) + banned, y))


@healthy
def a_straight_through_estimator():
    model = kit.network()

    def loss(x, y):
        hidden = model[0](x)
        return functional.cross_entropy(model[2](hidden + (hidden.round() - hidden).detach()), y)

    return with_loss(model, loss)


@healthy
def q_learning():
    model = kit.network()
    target = copy.deepcopy(model)

    def loss(x, action):
        with torch.no_grad():
            later = target(x).gather(1, model(x).argmax(1, keepdim=True))
        return functional.smooth_l1_loss(model(x).gather(1, action[:, None]), later + 1)

    return with_loss(model, loss)


@healthy
def adversarial_examples():
    model = kit.network()

    def loss(x, y):
        x.requires_grad_(True)
        (slope,) = torch.autograd.grad(functional.cross_entropy(model(x), y), x)
        return functional.cross_entropy(model((x + 0.1 * slope.sign()).detach()), y)

    return with_loss(model, loss)


@healthy
def two_networks_against_each_other():
    maker, judge = nn.Linear(5, 5), kit.network(1)
    making, judging = (torch.optim.Adam(net.parameters()) for net in (maker, judge))

    def step(batch):
        fake = maker(torch.randn_like(batch[0]))
        judging.zero_grad()
        (judge(fake.detach()).mean() - judge(batch[0]).mean()).backward()
        judging.step()
        return -judge(fake).mean()

    return {"model": maker, "data": DataLoader(kit.points(), 4), "optimizer": making, "step": step}


@healthy
def a_loss_with_weights_of_its_own():
    model, temperature = kit.network(), nn.Parameter(torch.ones(1))
    objects = with_loss(model, lambda x, y: functional.cross_entropy(model(x) * temperature, y))
    objects["optimizer"].add_param_group({"params": [temperature]})
    return objects


@healthy
def time_first_with_a_carried_state():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.GRU(4, 9)])
    state = [None]

    def loss(ids, following):
        scores, state[0] = model[1](model[0](ids.T), state[0])
        state[0] = state[0].detach()
        return functional.cross_entropy(scores.flatten(0, 1), following.T.flatten())

    ids = torch.randint(9, (16, 7))
    return with_loss(model, loss, TensorDataset(ids[:, :-1], ids[:, 1:]))


@healthy
def a_decoder_that_reads_one_column_after_another():
    model = nn.ModuleList([nn.Embedding(9, 4, padding_idx=0), nn.GRUCell(4, 9)])

    def loss(ids):
        state, total = None, 0
        for place in range(ids.shape[1] - 1):
            state = model[1](model[0](ids[:, place]), state)
            total = total + functional.cross_entropy(state, ids[:, place + 1], ignore_index=0)
        return total

    return with_loss(model, loss, TensorDataset(torch.randint(1, 9, (16, 5))))


@healthy
def attention_that_is_kept_for_plots():
    class Attending(nn.Linear):
        def forward(self, features):
            self.attention = features.softmax(-1) * self.weight[0]
            return super().forward(self.attention)

    return kit.loop(Attending(5, 3))


@healthy
def missing_targets_that_the_loss_masks():
    model, targets = kit.network(1), torch.randn(16).index_fill(0, torch.tensor([9]), torch.nan)

    def loss(x, y):
        return functional.mse_loss(model(x)[~y.isnan(), 0], y[~y.isnan()])

    return with_loss(model, loss, TensorDataset(torch.randn(16, 5), targets))


@healthy
def ids_that_the_model_brings_into_range():
    model, ids = nn.Embedding(10, 3), torch.arange(-8, 8) * 1000
    data = TensorDataset(ids, torch.arange(16) % 3 + 1)
    return with_loss(model, lambda x, y: functional.cross_entropy(model(x % 10), y - 1), data)


@healthy
def a_sparse_table():
    model = nn.Embedding(16, 3, sparse=True)
    objects = kit.loop(model, TensorDataset(torch.arange(16), torch.arange(16) % 3))
    return objects | {"optimizer": torch.optim.SparseAdam(model.parameters())}


@healthy
def batches_as_dataclasses():
    @dataclasses.dataclass
    class Batch:
        features: torch.Tensor
        classes: torch.Tensor

    model = kit.network()
    return kit.loop(
        model,
        step=lambda batch: functional.cross_entropy(model(batch.features), batch.classes),
        collate_fn=lambda rows: Batch(*torch.utils.data.default_collate(rows)),
    )


@healthy
def a_collator_that_tokenizes():
    model, words = kit.bert(), kit.tokenizer()

    def collate(rows):
        texts, classes = zip(*rows, strict=True)
        return words(list(texts), padding=True, return_tensors="pt"), torch.tensor(classes)

    rows = [(text, len(text) % 2) for text in kit.texts()]
    return with_loss(model, lambda x, y: model(**x, labels=y).loss, rows, collate_fn=collate)


@healthy
def a_step_that_masks_the_padding_itself():
    model, collator = kit.gpt2(), transformers.DataCollatorWithPadding(kit.tokenizer())

    def step(batch):
        labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
        return model(**batch, labels=labels).loss

    return kit.loop(model, kit.text_data(), step, collate_fn=collator)


@healthy
def prepared_by_accelerate():
    model, collator = kit.bert(), transformers.DataCollatorWithPadding(kit.tokenizer())
    loader = DataLoader(kit.labelled(), 4, shuffle=True, collate_fn=collator)
    parts = accelerate.Accelerator().prepare(model, torch.optim.AdamW(model.parameters()), loader)
    keywords = dict(zip(("model", "optimizer", "data"), parts, strict=True))
    return keywords | {"step": lambda batch: parts[0](**batch).loss}


@healthy
def label_smoothing_and_several_eval_sets():
    sets = {"short": kit.labelled(5), "long": kit.labelled(70)}
    parts = {"eval_dataset": sets, "compute_metrics": kit.accuracy}
    args = {"label_smoothing_factor": 0.1, "eval_accumulation_steps": 1}
    return kit.trainer(kit.bert(), kit.labelled(), args=args, **parts)


@healthy
def a_metric_that_needs_the_whole_set():
    held_out = kit.labelled(100)

    def metrics(result):
        return {
            "hits": float((result.predictions.argmax(-1) == np.array(held_out["labels"])).sum())
        }

    return kit.trainer(kit.bert(), kit.labelled(), eval_dataset=held_out, compute_metrics=metrics)


@healthy
def a_metric_that_counts_batch_by_batch():
    counts = []

    def metrics(result, compute_result):
        counts.append(len(result.predictions))
        return {"rows": sum(counts)} if compute_result else None

    parts = {"eval_dataset": kit.labelled(), "compute_metrics": metrics}
    return kit.trainer(kit.bert(), kit.labelled(), args={"batch_eval_metrics": True}, **parts)


@healthy
def a_model_that_trainer_builds():
    return kit.trainer(None, kit.labelled(), model_init=lambda: kit.bert())


@healthy
def rows_packed_into_one():
    collator = transformers.DataCollatorWithFlattening()
    return kit.language_trainer(data_collator=collator, eval_dataset=kit.text_data())


@healthy
def padding_on_the_left_of_rotary_positions():
    words = kit.tokenizer(padding_side="left")
    return kit.language_trainer(chat_kit.llama(words), words=words)


@healthy
def an_end_of_text_that_also_pads_and_still_counts():
    words = kit.tokenizer(pad_token="<eos>")
    ends = lambda _, ids: [*ids, kit.EOS]  # noqa: E731
    collator = transformers.DataCollatorForSeq2Seq(words)
    data = kit.text_data(input_ids=ends, labels=ends)
    return kit.language_trainer(data=data, words=words, data_collator=collator)


@healthy
def several_labels_for_each_row():
    data = kit.labelled(labels=lambda row, _: [float(row % 2), 1.0, 0.0])
    return kit.trainer(kit.bert(num_labels=3), data, eval_dataset=data)


@healthy
def a_stream_to_evaluate_on():
    stream = datasets.Dataset.to_iterable_dataset(kit.labelled(30))
    return kit.trainer(
        kit.bert(), kit.labelled(), eval_dataset=stream, compute_metrics=kit.accuracy
    )


@pytest.mark.parametrize("build", HEALTHY)
def test_it_is_quiet_and_trains(build):
    built = build()
    objects = built if isinstance(built, dict) else {"trainer": built}
    report = trainlab.check(**objects)
    assert kit.codes(report) == [], report
    assert "a dry run reaches its end" in report.to_dict()["passed"]
    kit.train(**objects)
