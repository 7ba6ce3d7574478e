"""What the data says, in a watched run of a library."""

import pytest
import torch
import transformers
from observing import runs

import trainlab


class Rows(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index]


def with_the_trainer(trainer):
    with trainlab.watch(trainer) as watch:
        trainer.train()
    return watch.report


def with_nothing(trainer):
    with trainlab.watch() as watch:
        trainer.train()
    return watch.report


def with_the_callback(trainer):
    trainer.add_callback(callback := trainlab.WatchCallback())
    trainer.train()
    return callback.report


@pytest.mark.parametrize("train", [with_the_trainer, with_nothing, with_the_callback])
@pytest.mark.parametrize(("start", "codes"), [(64, []), (0, ["splits-overlap"])])
def test_each_eval_set_is_held_against_the_training_rows(train, start, codes, tmp_path):
    def make():
        rows = runs.rows(96, classes=3)
        held_out = {"a": Rows(rows[32:64]), "b": Rows(rows[start : start + 32])}
        settings = {"gradient_accumulation_steps": 2, "eval_strategy": "epoch"}
        transformers.set_seed(0)
        trainer = runs.trainer(tmp_path, runs.model("bert"), rows[:32], rows[:1], **settings)
        trainer.eval_dataset = held_out
        return trainer

    (plain := make()).train()
    report = train(watched := make())
    assert [finding.code for finding in report.findings if finding._view == "Data"] == codes
    assert [each for each in report.skipped if each.traceback] == []
    assert len(report._facts.contents.splits) == 3
    assert all(map(torch.equal, plain.model.parameters(), watched.model.parameters()))
