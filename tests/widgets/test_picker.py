"""`trainlab.lab()` with no arguments."""

import pytest
from widgets import scenes
from widgets.driver import Driver

import trainlab
from trainlab.widgets.picker import Picker, preselect


@pytest.mark.parametrize(
    ("names", "chosen", "obvious"),
    [
        ({"trainer": "t", "model": "a b"}, {"trainer": "t"}, True),
        ({"trainer": "old new"}, {"trainer": "new"}, False),
        (
            {"model": "net", "data": "train val", "eval_data": "train val", "step": "plot"},
            {"model": "net", "data": "train", "eval_data": "val"},
            True,
        ),
        ({"model": "model teacher"}, {"model": "model"}, False),
        ({"model": "net", "step": "train_step"}, {"model": "net", "step": "train_step"}, False),
        ({}, {}, False),
    ],
)
def test_preselection(names, chosen, obvious):
    candidates = {keyword: dict.fromkeys(each.split()) for keyword, each in names.items()}
    assert preselect(candidates) == (chosen, obvious)


def test_one_trainer_opens_at_once(tmp_path):
    trainer = scenes.language_model(tmp_path, pad="[FILL]")
    picker = Picker({"trainer": {"trainer": trainer}}, trainlab.lab)
    assert "[FILL]" in Driver(picker._widget).text
    assert "[FILL]" in repr(picker)


def test_two_trainers_wait_for_a_choice(tmp_path):
    trainers = {
        "broken": scenes.language_model(tmp_path, pad="[FILL]"),
        "sound": scenes.language_model(tmp_path),
    }
    picker = Picker({"trainer": trainers}, trainlab.lab)
    user = Driver(picker._widget)
    assert picker.report is None
    user.press("Open the lab")
    assert picker.report.ok
    user.set("trainer", "broken")
    user.press("Open the lab")
    assert not picker.report.ok


def test_an_empty_notebook_is_told_so():
    assert "no Trainer, model or dataset yet" in Driver(Picker({}, trainlab.lab)._widget).text
