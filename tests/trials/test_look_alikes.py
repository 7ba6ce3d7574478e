"""Set-ups that a trial could misread, and faults that it could report twice."""

import functools

import kit
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from trials.learners import answer, loop, network, rows, skipped, trial

from trainlab.facts.trial import Descent, Overfit

smoothed = functools.partial(functional.cross_entropy, label_smoothing=0.4)


class ScaledBranch(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk, self.branch = network(), nn.Linear(3, 3)

    def forward(self, inputs):
        scores = self.trunk(inputs)
        return scores + self.branch(scores) * 1e-6


class WideSoftmax(nn.Module):
    def __init__(self):
        super().__init__()
        self.scores, self.head = nn.Linear(5, 4096), nn.Linear(4096, 3)

    def forward(self, inputs):
        return self.head(self.scores(inputs).softmax(1) * 200)


def train(objects, steps, scheduler=None):
    for batch in (list(objects["data"]) * steps)[:steps]:
        objects["optimizer"].zero_grad()
        objects["step"](batch).backward()
        objects["optimizer"].step()
        if scheduler:
            scheduler.step()
    objects["optimizer"].zero_grad()


@pytest.mark.parametrize("model", [ScaledBranch, WideSoftmax])
def test_a_small_gradient_is_not_blamed_for_the_floor_of_a_loss(model):
    report = trial(loop(model=model(), loss=smoothed), 320)
    assert kit.alarms(report) == []


def test_a_trained_model_is_not_stuck_under_a_loss_whose_chance_is_unknown():
    features = torch.randn(256, 5)
    model = nn.Sequential(nn.Linear(5, 64), nn.Dropout(0.2), nn.Linear(64, 3))
    objects = loop(model=model, data=(features, features[:, :3]), loss=lambda x, y: (x - y).norm())
    train(objects, 200)
    report = trial(objects, 320)
    assert report.findings == []


def test_a_slow_and_steady_fall_is_no_plateau():
    steady = Overfit(Descent(1e-4, tuple(0.69 - 2e-4 * step for step in range(60))))
    level = Overfit(Descent(1e-4, tuple(0.68 + 0.01 * 0.8**step for step in range(60))))
    assert (steady.still_falling, level.still_falling) == (True, False)


def test_a_rate_that_its_schedule_has_lowered_is_not_too_low():
    objects = loop()
    scheduler = torch.optim.lr_scheduler.StepLR(objects["optimizer"], 2, 0.1)
    train(objects, 12, scheduler)
    forward = objects["step"]
    report = trial(objects | {"step": lambda batch: scheduler and forward(batch)}, 200)
    assert kit.codes(report) == []
    assert "already lowered" in answer(report, "rate")


def test_gradients_that_are_tiny_get_no_huge_rate_as_their_fix():
    objects = loop(
        0.01, kind=torch.optim.SGD, loss=lambda x, y: functional.cross_entropy(x, y) / 1e3
    )
    (found,) = kit.alarms(trial(objects, 300))
    assert "tiny gradients" in str(found)
    assert not found.fix.can_apply


def test_maximize_is_named():
    report = trial(loop(kind=functools.partial(torch.optim.Adam, maximize=True)), 150)
    assert kit.codes(report) == ["loss-maximised"]


def test_updates_by_hand_cannot_keep_rows_out():
    objects = loop()

    def step(batch):
        model.zero_grad()
        (loss := functional.cross_entropy(model(batch[0]), batch[1])).backward()
        for weight in model.parameters():
            weight.data -= 0.3 * weight.grad
        return loss

    model = objects["model"]
    report = trial({"model": model, "data": objects["data"], "step": step}, 200)
    assert "rate of zero" in skipped(report)["shuffled labels"]


def test_an_optimizer_that_the_step_gives_a_closure():
    objects = loop(1.0, kind=functools.partial(torch.optim.LBFGS, max_iter=2))
    optimizer, forward = objects["optimizer"], objects["step"]

    def step(batch):
        def closure():
            optimizer.zero_grad()
            (loss := forward(batch)).backward()
            return loss

        return optimizer.step(closure)

    assert answer(trial(objects | {"step": step}, 40), "overfit")


def by_hand(scores, classes):
    return -scores.log_softmax(1)[torch.arange(len(classes)), classes].mean()


def test_the_labels_of_a_loss_that_is_written_by_hand():
    assert answer(trial(loop(loss=by_hand), 200), "shuffled").startswith("Yes")


@pytest.mark.parametrize("weighted", [False, True])
def test_labels_under_any_name_are_found_if_only_one_field_can_be_them(weighted):
    objects = loop()
    model = objects["model"]
    data = [{"kind": y, "row": x, "weight": x[4].abs()} for x, y in zip(*rows(), strict=True)]

    def step(batch):
        loss = by_hand(model(batch["row"]), batch["kind"])
        return loss * batch["weight"].mean() if weighted else loss

    report = trial(objects | {"data": DataLoader(data, 16, shuffle=True), "step": step}, 200)
    assert ("shuffled labels" in skipped(report)) == weighted


def test_labels_that_serve_only_a_metric_are_not_judged():
    def reconstruction(batch):
        output = model(batch[0])
        (output.argmax(1) == batch[1]).sum()
        return (output - batch[0][:, :3]).square().mean()

    objects = loop()
    model = objects["model"]
    report = trial(objects | {"step": reconstruction}, 200)
    assert "the same however" in skipped(report)["shuffled labels"]


def test_unscaled_inputs_explain_a_rate_that_is_too_high():
    features, classes = rows()
    report = trial(loop(0.1, data=(1000 * features, classes), kind=torch.optim.SGD), 300)
    assert answer(report, "rate").startswith("No")
    assert kit.codes(report) == ["inputs-not-scaled"]


def test_a_symptom_gives_way_to_its_cause():
    features, classes = rows(256)
    renumbered = DataLoader(TensorDataset(features, (classes + 1) % 3), 16)
    report = trial(loop() | {"eval_data": renumbered}, 300)
    assert kit.codes(report) == ["classes-numbered-differently"]


@pytest.mark.parametrize("rate", [1e-2, 1e-4])
def test_no_rate_works_where_nothing_gets_past_chance(rate):
    model = network()
    nn.init.constant_(model[0].bias, -20)
    report = trial(loop(rate, model), 450)
    assert "relu in model[1]" in answer(report, "overfit")
    assert not answer(report, "rate").startswith("Yes")
