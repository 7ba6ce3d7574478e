"""What a watch records, and what it says."""

import logging
import math

import kit
import numpy as np
import pytest
import torch
from observing import runs
from torch import nn

import trainlab
from trainlab.observing.rate_limit import RateLimit


def run_of(watch):
    return watch.report._facts.run


def descend(losses, device="cpu", every=1, scaler=None, give_optimizer=False):
    weight = nn.Linear(1, 1).to(device)
    optimizer = torch.optim.SGD(weight.parameters(), 0)
    with trainlab.watch(weight, optimizer=optimizer if give_optimizer else None) as watch:
        for number, value in enumerate(losses, start=1):
            loss = weight.bias.sum() * 0 + value
            (scaler.scale(loss) if scaler else loss).backward()
            loss.detach().add_(100)
            if every and number % every == 0:
                scaler.step(optimizer) if scaler else optimizer.step()
                scaler and scaler.update()
    return watch


def points(curve):
    return list(zip(curve.steps.tolist(), curve.values.tolist(), strict=True))


def test_each_backward_gives_a_loss(device):
    assert points(run_of(descend([3, 2, 1], device)).train_loss) == [(1, 3), (2, 2), (3, 1)]


@pytest.mark.parametrize("give_optimizer", [False, True])
def test_accumulated_losses_make_one_step(device, give_optimizer):
    run = run_of(descend([1, 2, 3, 4, 5, 6], device, every=3, give_optimizer=give_optimizer))
    assert (run.step, points(run.train_loss)) == (2, [(1, 6), (2, 15)])


def test_with_no_optimizer_each_backward_is_a_step():
    assert run_of(descend([3, 2, 1], every=0)).step == 3


def test_a_scaled_loss_is_shown_unscaled():
    watch = descend([3, 2], scaler=torch.amp.GradScaler("cpu"))
    assert points(run_of(watch).train_loss) == [(1, 3), (2, 2)]


def test_the_first_non_finite_loss_is_logged_once_with_its_step(device, caplog):
    watch = descend([1.0] * 20 + [math.inf, math.nan] + [1.0] * 20, device)
    (finding,) = watch.report.findings
    assert (finding.code, finding.message) == ("non-finite-loss", "the loss is inf at step 21")
    assert caplog.record_tuples == [("trainlab", logging.ERROR, str(finding))]
    assert not watch.report.ok
    assert run_of(watch).step == 42


def test_a_loss_that_is_never_finite(device):
    (finding,) = descend([math.nan] * 3, device).report.findings
    assert finding.message == "the loss is nan at step 1"


def test_a_trainer_hides_a_nan_from_its_log_and_the_watch_does_not(tmp_path, device, caplog):
    data = [row | {"labels": 1.0} for row in runs.rows()]
    data[13]["labels"] = math.nan
    callback = trainlab.WatchCallback()
    assert callback.report.findings == []
    trainer = runs.trainer(tmp_path, runs.model("bert", num_labels=1), data, callbacks=[callback])
    trainer.train()
    assert [x.message for x in callback.report.findings] == ["the loss is nan at step 4"]
    assert "the loss is nan at step 4" in caplog.text


def test_the_callback_guards_and_can_be_used_again(tmp_path):
    data = runs.rows()
    data[25]["input_ids"][3] = runs.WORDS
    trainer = runs.trainer(tmp_path, runs.model(), data)
    trainer.add_callback(callback := trainlab.WatchCallback())
    with pytest.raises(RuntimeError, match=r"(?s)step 7.*train row 25"):
        trainer.train()
    callback.report.findings[0].fix.apply()
    trainer.train()
    assert runs.is_quiet(callback)
    assert run_of(callback).step == 8


SAVING = {
    "eval_strategy": "steps",
    "save_strategy": "steps",
    "eval_steps": 2,
    "save_steps": 2,
    "logging_steps": 1,
    "load_best_model_at_end": True,
}


def test_a_trainers_curves_checkpoints_and_best(tmp_path, caplog):
    options = SAVING | {"save_total_limit": 2, "gradient_accumulation_steps": 2}
    trainer = runs.trainer(tmp_path, runs.model(), runs.rows(64), runs.rows(8, seed=1), **options)
    with trainlab.watch(trainer) as watch:
        trainer.train()
    run, log = run_of(watch), trainer.state.log_history
    assert run.train_loss.values == pytest.approx([x["loss"] for x in log if "loss" in x], abs=1e-3)
    assert run.metrics["eval_loss"].steps.tolist() == [2, 4, 6, 8]
    assert {x.path for x in run.checkpoints if x.path} == set(tmp_path.glob("checkpoint-*"))
    assert run.best.step == trainer.state.best_global_step
    assert runs.is_quiet(watch)
    assert [x for x in caplog.records if x.name == "trainlab"] == []
    assert "<svg" in watch.report.to_html()


def test_a_resumed_run_carries_on_its_curve(tmp_path):
    runs.trainer(tmp_path, runs.model(), runs.rows(), runs.rows(8, seed=1), **SAVING).train()
    trainer = runs.trainer(tmp_path, runs.model(), runs.rows(), runs.rows(8, seed=1), **SAVING)
    with trainlab.watch(trainer) as watch:
        trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-4"))
    assert run_of(watch).train_loss.steps.tolist() == list(range(1, 9))
    assert runs.is_quiet(watch)


def test_a_finding_about_checkpoints_comes_before_the_first_step(tmp_path, caplog):
    options = SAVING | {"metric_for_best_model": "loss", "greater_is_better": True, "max_steps": 2}
    trainer = runs.trainer(tmp_path, runs.model(), runs.rows(), runs.rows(8, seed=1), **options)
    with trainlab.watch(trainer) as watch:
        trainer.train()
    assert "best-metric-wrong-direction" in [x.code for x in watch.report.findings]
    assert caplog.text.count("[best-metric-wrong-direction]") == 1


def test_logged_metrics_give_the_best_so_far():
    model = runs.Recommender()
    with trainlab.watch(model) as watch:
        for score in (np.float32(0.25), torch.tensor([0.75]), 0.5):
            runs.train_ratings(model, runs.ratings(8))
            watch.log(accuracy=1, val_accuracy=score)
    assert points(run_of(watch).metrics["val_accuracy"]) == [(2, 0.25), (4, 0.75), (6, 0.5)]
    assert (run_of(watch).best.metric, run_of(watch).best.step) == ("val_accuracy", 4)


def test_a_check_inside_the_block_is_no_step(tmp_path):
    trainer = runs.trainer(tmp_path, runs.model(), runs.rows(8))
    for subject in (trainer, trainer.model):
        with trainlab.watch(subject) as watch:
            assert trainlab.check(trainer).ok
        assert (run_of(watch).step, run_of(watch).train_loss) == (0, None)


def test_bad_arguments_are_refused_at_once():
    watch = trainlab.watch(nn.Linear(1, 1))
    with pytest.raises(TypeError, match=r"one number for f1, not a Tensor of shape \(2,\)"):
        watch.log(f1=torch.ones(2))
    with pytest.raises(TypeError, match="not a str"):
        watch.log(f1="high")
    with watch, pytest.raises(RuntimeError, match="already running"):
        watch.__enter__()
    with pytest.raises(TypeError, match="no keyword 'modle'"):
        trainlab.watch(modle=None)
    with pytest.raises(ValueError, match="Did you mean 'non-finite-loss'"):
        trainlab.WatchCallback(ignore="non-finite-los")


@pytest.mark.parametrize(("cost", "times"), [(0.001, range(900, 1001)), (0.5, range(5, 10))])
def test_work_is_paced_by_the_clock_and_by_its_cost(cost, times):
    now, done = [0.0], []

    def work():
        done.append(now[0])
        now[0] += cost

    pace = RateLimit(least_seconds=1, clock=lambda: now[0])
    while now[0] < 1000:
        pace.run(work)
        now[0] += 0.05
    assert len(done) in times
    assert len(done) * cost < 0.005 * now[0]


def loss_curve(watch):
    return watch.report._facts.run.train_loss


def test_an_unfinished_accumulation_is_no_step():
    objects = kit.loop(kit.network())
    optimizer, losses = objects["optimizer"], []
    with trainlab.watch(objects["model"], optimizer) as watch:
        for batch in objects["data"]:
            losses.append(objects["step"](batch) / 3)
            losses[-1].backward()
            if len(losses) == 3:
                optimizer.step()
    assert loss_curve(watch).values.tolist() == pytest.approx([sum(losses[:3]).item()])


@pytest.mark.parametrize("by_keyword", [False, True])
def test_the_loss_of_lbfgs_is_the_one_that_it_returns(by_keyword):
    model, (features, classes) = kit.network(), kit.points().tensors
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4)

    def closure():
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(features), classes)
        loss.backward()
        return loss

    with trainlab.watch(model, optimizer) as watch:
        losses = [
            (optimizer.step(closure=closure) if by_keyword else optimizer.step(closure)).item()
            for _ in range(3)
        ]
    assert loss_curve(watch).values.tolist() == pytest.approx(losses)


@pytest.mark.parametrize("made", ["before", "inside"])
def test_an_optimizer_that_replaces_the_given_one(made):
    objects = kit.loop(kit.network())
    second = torch.optim.SGD(objects["model"].parameters(), 0.1)
    with trainlab.watch(objects["model"], objects["optimizer"]) as watch:
        kit.train(**objects)
        if made == "inside":
            objects = kit.loop(kit.network())
            second = objects["optimizer"]
        kit.train(**objects | {"optimizer": second})
    assert loss_curve(watch).steps.tolist() == list(range(1, 9))
