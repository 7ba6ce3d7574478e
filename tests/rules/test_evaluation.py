import kit
import numpy as np
import pytest
import torch
import transformers
from rules.twins import twins
from torch import nn

import trainlab


def evaluated(model=None, rows=18, kind=transformers.Trainer, **parts):
    parts = {"compute_metrics": kit.accuracy, "eval_dataset": kit.labelled(rows)} | parts
    return kit.trainer(model or kit.bert(), kit.labelled(), kind, **parts)


def returning(result):
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            outputs = model(**inputs)
            loss = nn.functional.cross_entropy(outputs.logits, labels)
            return result(loss, outputs) if return_outputs else loss

    return Custom


def summariser(metrics, **args):
    model, data = (
        kit.t5(),
        kit.text_data(10, labels=lambda row, ids: [*ids[: 1 + row // 4], kit.EOS]),
    )
    return kit.trainer(
        model,
        data,
        transformers.Seq2SeqTrainer,
        args,
        data_collator=transformers.DataCollatorForSeq2Seq(kit.tokenizer(), model),
        eval_dataset=data,
        compute_metrics=metrics,
    )


class Bag(nn.Module):
    """A model of the user's own. `shape` makes its output from the loss and the logits."""

    def __init__(self, shape, outputs=2):
        super().__init__()
        self.words, self.shape = nn.Embedding(kit.SIZE, outputs), shape

    def forward(self, input_ids, attention_mask, labels):
        logits = (self.words(input_ids) * attention_mask[..., None]).sum(1)
        return self.shape(logits.square().mean(), logits)


@twins("compute-loss-ignores-return-outputs", "return_outputs", crashes=True, repairs=True)
def test_compute_loss_returns_the_loss_alone(faulty):
    return evaluated(kind=returning(lambda loss, outputs: loss if faulty else (loss, outputs)))


@twins("compute-loss-outputs-cut", "4 gives 3 predictions", crashes=True, repairs=True)
def test_compute_loss_returns_bare_logits(faulty):
    return evaluated(kind=returning(lambda loss, x: (loss, x.logits if faulty else x)))


@twins("compute-loss-outputs-cut", "tuple with no loss in front", repairs=True)
def test_compute_loss_returns_a_tuple_without_the_loss(faulty):
    return evaluated(kind=returning(lambda loss, x: (loss, (loss, x.logits)[faulty:])))


@twins("compute-loss-signature", "num_items_in_batch", crashes=True, repairs=True)
def test_compute_loss_from_an_older_guide(faulty):
    class Older(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs)

    return evaluated(kind=Older if faulty else transformers.Trainer)


@twins("eval-batch-axis-lost", "squeeze()", "only 1 row", crashes=True)
def test_a_last_eval_batch_of_one(faulty):
    model = Bag(lambda loss, logits: {"loss": loss, "logits": logits.squeeze()})
    return evaluated(model, rows=17 if faulty else 18)


@twins("predictions-cannot-join", "attentions", crashes=True, repairs=True)
def test_attention_maps_of_several_lengths(faulty):
    return evaluated(kit.bert(output_attentions=faulty, attn_implementation="eager"))


@twins("predictions-cannot-join", "the output note is a str", crashes=True)
def test_an_output_that_is_no_tensor(faulty):
    extra = {"note": "fine"} if faulty else {}
    return evaluated(Bag(lambda loss, logits: {"loss": loss, "logits": logits} | extra))


@twins("prediction-count", "4 examples", "(8,)")
def test_flattened_predictions(faulty):
    model = Bag(lambda loss, x: {"loss": loss, "logits": x.flatten() if faulty else x})
    return evaluated(
        model, compute_metrics=lambda result: {"mean": result.predictions.mean().item()}
    )


@twins("eval-rows-dropped", "2 of the 18", repairs=True)
def test_drop_last_reaches_evaluation(faulty):
    return evaluated(args={"dataloader_drop_last": faulty})


@pytest.mark.parametrize("reduced", [False, True])
def test_memory_is_projected_and_never_allocated(reduced):
    data = kit.text_data(4, 30, 30)
    trainer = kit.language_trainer(
        kit.gpt2(vocab_size=50_000),
        eval_dataset=data.select([0, 1, 2, 3] * 2500),
        compute_metrics=lambda result: {},
        preprocess_logits_for_metrics=(lambda logits, _: logits.argmax(-1)) if reduced else None,
    )
    report = trainlab.check(trainer)
    assert kit.codes(report) == ([] if reduced else ["eval-memory"])
    assert ("60.0 GB" in str(report)) != reduced


@twins("eval-labels-not-found", "['target']", repairs=True)
def test_labels_that_trainer_does_not_know_by_name(faulty):
    class Targeted(nn.Embedding):
        def forward(self, input_ids, attention_mask, target):
            logits = (super().forward(input_ids) * attention_mask[..., None]).sum(1)
            return {"loss": nn.functional.cross_entropy(logits, target), "logits": logits}

    data = kit.labelled().rename_column("labels", "target")
    args = {} if faulty else {"label_names": ["target"]}
    model = Targeted(kit.SIZE, 2)
    return kit.trainer(model, data, args=args, eval_dataset=data, compute_metrics=kit.accuracy)


@twins("padding-reaches-metrics", "-100 in its labels", crashes=True)
def test_decoding_labels_that_hold_padding(faulty):
    def metrics(result):
        labels = result.label_ids if faulty else np.maximum(result.label_ids, kit.PAD)
        return {"texts": len(kit.tokenizer().batch_decode(labels))}

    return summariser(metrics)


@twins("metrics-need-generation", "predict_with_generate", crashes=True, repairs=True)
def test_decoding_logits(faulty):
    def metrics(result):
        return {"texts": len(kit.tokenizer().batch_decode(np.maximum(result.predictions, 0)))}

    return summariser(metrics, predict_with_generate=not faulty, generation_max_length=4)


@twins("metrics-input-mismatch", "gets a tuple", "predictions[0]", crashes=True)
def test_a_model_with_several_outputs(faulty):
    def first_only(result):
        return kit.accuracy(transformers.EvalPrediction(result.predictions[0], result.label_ids))

    model = Bag(lambda loss, x: {"loss": loss, "logits": x, "features": x * 2})
    return evaluated(model, compute_metrics=kit.accuracy if faulty else first_only)


@twins("metrics-broadcast", "(18, 1)", "(18,)")
def test_a_regression_metric_on_a_column(faulty):
    def metrics(result):
        predictions = result.predictions if faulty else result.predictions[:, 0]
        return {"mse": float(((predictions - result.label_ids) ** 2).mean())}

    data = kit.labelled(labels=lambda row, _: row / 10)
    model = kit.bert(num_labels=1, initializer_range=0.5)
    return kit.trainer(model, data, eval_dataset=data, compute_metrics=metrics)


@twins("metrics-not-numbers", "returns a float", crashes=True)
def test_a_metric_without_a_name(faulty):
    return evaluated(compute_metrics=(lambda result: 0.5) if faulty else kit.accuracy)


@twins("metrics-not-numbers", "'per_class'", "ndarray", crashes=True)
def test_an_array_among_the_metrics(faulty):
    def metrics(result):
        counts = np.bincount(result.label_ids)
        return {"per_class": counts if faulty else counts.tolist()}

    saving = {"eval_strategy": "epoch", "save_strategy": "epoch"}
    return evaluated(compute_metrics=metrics, args=saving)


def test_drop_last_in_a_hand_written_loop():
    objects = kit.loop(kit.network())
    held_out = torch.utils.data.DataLoader(kit.points(18), batch_size=4, drop_last=True)
    assert kit.codes(trainlab.check(**objects, eval_data=held_out)) == ["eval-rows-dropped"]


def token_accuracy(skip_padding=True, shift=0):
    def metrics(result):
        guesses, labels = result.predictions.argmax(-1), result.label_ids[:, shift:]
        hits = guesses[:, : labels.shape[1]] == labels
        return {"accuracy": float((hits[labels != -100] if skip_padding else hits).mean())}

    return metrics


@twins("metrics-misread-predictions", "-100", "should get 1")
def test_an_accuracy_that_counts_padding(faulty):
    data = kit.text_data(labels=lambda _, ids: [id_ % 2 for id_ in ids])
    return kit.trainer(
        kit.bert(transformers.BertForTokenClassification),
        data,
        eval_dataset=data,
        data_collator=transformers.DataCollatorForTokenClassification(kit.tokenizer()),
        compute_metrics=token_accuracy(skip_padding=not faulty),
    )


@twins("metrics-misread-predictions", "does not shift")
def test_an_accuracy_on_the_token_just_read(faulty):
    metrics = token_accuracy(shift=0 if faulty else 1)
    return kit.language_trainer(eval_dataset=kit.text_data(), compute_metrics=metrics)


@twins("metrics-misread-predictions", "class ids already")
def test_an_argmax_taken_twice(faulty):
    reduce = (lambda logits, _: logits.argmax(-1)) if faulty else None
    return evaluated(preprocess_logits_for_metrics=reduce)


@twins("metrics-never-called", "prediction_loss_only", repairs=True)
def test_only_the_loss_is_asked_for(faulty):
    return evaluated(args={"prediction_loss_only": faulty})


@twins("metrics-input-mismatch", "tuple of logits and features", "logits[0]", crashes=True)
def test_reducing_logits_that_come_in_a_tuple(faulty):
    model = Bag(lambda loss, x: {"loss": loss, "logits": x, "features": x * 2})
    return evaluated(
        model, preprocess_logits_for_metrics=lambda x, _: (x if faulty else x[0]).float()
    )


@twins("metrics-input-mismatch", "only its loss", crashes=True)
def test_a_model_that_returns_no_logits(faulty):
    return evaluated(Bag(lambda loss, x: {"loss": loss} | ({} if faulty else {"logits": x})))
