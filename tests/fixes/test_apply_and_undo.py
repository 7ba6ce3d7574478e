"""A fix is applied only while its fault is there, and Undo takes back nothing but the fix."""

import copy

import kit
import pytest
import torch
import transformers
from torch import nn

import trainlab

pytestmark = pytest.mark.slow

HOW = pytest.mark.parametrize("how", ["apply", "paste"])


def fix_of(**objects):
    return kit.alarms(trainlab.check(**objects))[0].fix


def repair(how, **objects):
    fix = fix_of(**objects)
    if how == "apply":
        fix.apply()
    else:
        exec(fix.code, kit.variables_of(objects))
    assert kit.codes(trainlab.check(**objects)) == []
    return fix


def counting_from_one():
    return kit.trainer(kit.bert(num_labels=3), kit.labelled(labels=lambda row, _: row % 3 + 1))


def language_loop(model=None, optimizer=torch.optim.AdamW):
    """It is healthy until `add_pad` is called."""
    model, tokenizer = model or kit.gpt2(), kit.tokenizer()
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    objects = kit.loop(model, kit.text_data(), lambda x: model(**x).loss, collate_fn=collator)
    return objects | {"tokenizer": tokenizer, "optimizer": optimizer(model.parameters())}


def add_pad(tokenizer):
    tokenizer.add_special_tokens({"pad_token": "[FILL]"})


def test_a_fix_whose_fault_has_gone_refuses():
    trainer = counting_from_one()
    first, second = fix_of(trainer=trainer), fix_of(trainer=trainer)
    first.apply()
    with pytest.raises(RuntimeError, match="does not find this label-out-of-range"):
        second.apply()
    assert set(trainer.train_dataset["labels"]) == {0, 1, 2}


def test_applying_twice_is_applying_once():
    trainer = counting_from_one()
    fix = fix_of(trainer=trainer)
    fix.apply()
    fix.apply()
    assert set(trainer.train_dataset["labels"]) == {0, 1, 2}
    fix.undo()
    assert set(trainer.train_dataset["labels"]) == {1, 2, 3}
    with pytest.raises(RuntimeError, match="nothing to undo"):
        fix.undo()


def test_undo_keeps_a_dataset_that_was_assigned_since():
    trainer = counting_from_one()
    fix = repair("apply", trainer=trainer)
    trainer.train_dataset = newer = kit.labelled()
    with pytest.raises(RuntimeError, match="set again since"):
        fix.undo()
    assert trainer.train_dataset is newer


def test_undo_keeps_a_later_change_elsewhere():
    trainer = counting_from_one()
    fix = repair("apply", trainer=trainer)
    trainer.args.learning_rate = 0.5
    fix.undo()
    assert (trainer.args.learning_rate, min(trainer.train_dataset["labels"])) == (0.5, 1)


def test_undo_keeps_a_loops_training():
    objects = language_loop()
    add_pad(objects["tokenizer"])
    fix = repair("apply", **objects)
    kit.train(**objects)
    trained = copy.deepcopy(objects["model"].state_dict())
    with pytest.raises(RuntimeError, match="has trained since"):
        fix.undo()
    torch.testing.assert_close(objects["model"].state_dict(), trained, rtol=0, atol=0)
    kit.train(**objects)


@pytest.mark.parametrize("tied", [True, False])
def test_undo_leaves_an_optimizer_whose_state_fits(tied):
    objects = language_loop(kit.gpt2(tie_word_embeddings=tied))
    kit.train(**objects)
    state = copy.deepcopy(objects["optimizer"].state_dict()["state"])
    add_pad(objects["tokenizer"])
    repair("apply", **objects).undo()
    torch.testing.assert_close(objects["optimizer"].state_dict()["state"], state, rtol=0, atol=0)
    objects["tokenizer"].pad_token = "<pad>"
    kit.train(**objects)


@HOW
@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.Adafactor])
@pytest.mark.parametrize("tied", [True, False])
def test_a_table_grows_while_the_last_loss_is_alive(how, optimizer, tied):
    objects = language_loop(kit.gpt2(tie_word_embeddings=tied), optimizer)
    kit.train(**objects)
    loss = objects["step"](next(iter(objects["data"])))
    loss.backward()
    add_pad(objects["tokenizer"])
    repair(how, **objects)
    kit.train(**objects)
    assert loss.grad_fn is not None


@HOW
def test_a_reference_model_grows_with_the_policy(how):
    trl = pytest.importorskip("trl")
    tokenizer, reference = kit.tokenizer(), kit.gpt2()
    tokenizer.add_tokens(["<new>"])
    rows = {"prompt": ["ba be "] * 4, "chosen": ["<new> bi"] * 4, "rejected": ["bo bu"] * 4}
    trainer = trl.DPOTrainer(
        copy.deepcopy(reference),
        reference,
        args=kit.arguments(trl.DPOConfig, bf16=False, max_length=16),
        train_dataset=kit.datasets.Dataset.from_dict(rows),
        processing_class=tokenizer,
    )
    repair(how, trainer=trainer)
    assert reference.config.vocab_size == trainer.model.config.vocab_size == kit.SIZE + 1
    trainer.train()


@HOW
def test_a_table_within_the_users_own_module(how):
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.body, self.head = kit.bert(transformers.BertModel), nn.Linear(16, 2)

        def forward(self, input_ids, attention_mask, labels):
            pooled = self.body(input_ids, attention_mask).pooler_output
            return {"loss": nn.functional.cross_entropy(self.head(pooled), labels)}

    trainer = kit.trainer(Classifier(), kit.labelled())
    add_pad(trainer.processing_class)
    assert ".body.resize_token_embeddings(" in repair(how, trainer=trainer).code
    trainer.train()


@HOW
def test_an_optimizer_keeps_its_settings_groups_and_scheduler(how):
    model = kit.network()
    groups = [
        {"params": [model[0].weight, model[2].weight], "weight_decay": 0.3},
        {"params": [model[0].bias, model[2].bias], "weight_decay": 0, "lr": 0.02},
    ]
    optimizer = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.9))
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    model[2] = nn.Linear(8, 3)
    objects = kit.loop(model) | {"optimizer": optimizer}
    repair(how, **objects)
    kit.train(**objects)
    scheduler.step()
    settings = [(x["lr"], x["weight_decay"], x["betas"]) for x in optimizer.param_groups]
    assert settings == [(0.005, 0.3, (0.8, 0.9)), (0.01, 0, (0.8, 0.9))]
    assert [list(map(id, x["params"])) for x in optimizer.param_groups] == [
        [id(model[0].weight), id(model[2].weight)],
        [id(model[0].bias), id(model[2].bias)],
    ]


def test_the_fix_follows_an_optimizer_that_was_made_after_the_check():
    trainer = kit.language_trainer(kit.gpt2(tie_word_embeddings=False))
    add_pad(trainer.processing_class)
    fix = fix_of(trainer=trainer)
    trainer.create_optimizer()
    fix.apply()
    held = {id(x) for group in trainer.optimizer.param_groups for x in group["params"]}
    assert held == set(map(id, trainer.model.parameters()))


def test_pasted_code_overwrites_no_variable_of_the_notebook():
    objects = language_loop(kit.gpt2(tie_word_embeddings=False))
    kit.train(**objects)
    add_pad(objects["tokenizer"])
    mine = dict.fromkeys(["weight", "group", "state", "key", "rows", "before", "new"], "mine")
    variables = kit.variables_of(objects) | mine
    exec(fix_of(**objects).code, variables)
    assert {name: variables[name] for name in mine} == mine


@pytest.mark.parametrize("split", ["by layer", "by shape"])
def test_a_new_weight_takes_the_place_of_the_one_that_it_replaced(split):
    model = kit.network(outputs=5)
    names = [name for name, _ in model.named_parameters()]
    parts = (names[:2], names[2:]) if split == "by layer" else (names[::2], names[1::2])
    optimizers = [
        torch.optim.Adam([(name, model.get_parameter(name)) for name in part]) for part in parts
    ]
    model[2] = torch.nn.Linear(model[2].in_features, 3)
    objects = kit.loop(model)
    trainlab.check(model, objects["data"], *optimizers, step=objects["step"]).findings[
        0
    ].fix.apply()
    for optimizer, part in zip(optimizers, parts, strict=True):
        (group,) = optimizer.param_groups
        assert group["param_names"] == part
        assert list(map(id, group["params"])) == [id(model.get_parameter(name)) for name in part]
