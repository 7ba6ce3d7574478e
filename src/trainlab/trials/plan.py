"""Put a trial's questions in turn. One that cannot be answered goes under `skipped`."""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from trainlab.adapters.rehearsal import rehearsal, sharing_a_sandbox
from trainlab.adapters.splits import Split
from trainlab.adapters.subject import Subject
from trainlab.facts import Facts
from trainlab.facts.trace import DryRun
from trainlab.facts.trial import Descent, LabelTest, Overfit, Sweep, Trial
from trainlab.inspection.rows import Table
from trainlab.probes.probe import Context
from trainlab.sandbox.copies import Copies, room_for
from trainlab.skipping import CannotCheck
from trainlab.trials import cost, labels
from trainlab.trials.batches import first_epoch
from trainlab.trials.budget import Budget
from trainlab.trials.experiment import Setup, changed_by_training, reporting, training_loop
from trainlab.trials.overfit import overfit_one_batch
from trainlab.trials.rates import sweep_rates
from trainlab.trials.schedule import read_schedule

# What `skipped` calls them.
QUESTIONS = _WHOLE, _COST, _RATES, _OVERFIT, _LABELS = (
    "the trial",
    "the run's time and memory",
    "the range of learning rates",
    "overfitting one batch",
    "shuffled labels",
)
_RATES_TO_OVERFIT = (1e-4, 1e-3)  # where no sweep finds one
_ADDED_PER_WEIGHT = 3  # a gradient, and Adam's two moments


def run_trial(context: Context, facts: Facts, splits: Sequence[Split], budget: Budget) -> Trial:
    trial = context.attempt(_WHOLE, _run, context, facts, splits, budget)
    return dataclasses.replace(trial or Trial(), steps=budget.taken)


def _run(context: Context, facts: Facts, splits: Sequence[Split], budget: Budget) -> Trial:
    def answer(question: str, doing: str, share: float, *work: Any) -> Any:
        budget.announce(doing, share)
        return context.attempt(question, *work)

    subject = context.subject
    runs = _sound_runs(subject, facts)
    split = next(each for each in splits if each.name == runs[0].split)
    evaluated = (x for x in splits if not x.training and isinstance(x.rows, Table) and x.size_known)
    largest = max(runs, key=lambda run: sum(array.nbytes for array in run.batch.values()))
    anchored = bool(facts.objective and facts.objective.reference)
    with _room_for_weights(subject) as copies, sharing_a_sandbox(subject) as sandbox:
        sandbox.allow_training(copies)
        budget.announce("Taking the first steps", 0)
        setup = _set_up(subject, split, next(evaluated, None), budget)
        first = cost.first_steps(setup, largest.rows)
        spent = answer(_COST, "Timing the steps", 0.05, cost.measure_cost, setup, first)
        sweep = answer(_RATES, "Trying learning rates", 0.1, _sweep_rates, setup, anchored)
        rates = [setup.rate, *_RATES_TO_OVERFIT] if anchored else _rates_to_try(setup, sweep)
        overfit = answer(_OVERFIT, "Overfitting one batch", 0.6, overfit_one_batch, setup, rates)
        doing = "Training on the data"
        trained = answer(
            _LABELS, doing, 0.75, _test_labels, setup, rates[0], runs[0], overfit, anchored
        )
        descent, test = trained or (None, None)
        if descent is None:
            with contextlib.suppress(CannotCheck):  # it only draws a curve
                descent = labels.train_briefly(setup, rates[0])
    return Trial(budget.taken, first.plan, spent, sweep, overfit, descent, first.updates, test)


def _sweep_rates(setup: Setup, anchored: bool) -> Sweep:
    if anchored:
        raise CannotCheck("a loss against a reference falls fastest at rates that ruin the model")
    return sweep_rates(setup)


def _test_labels(
    setup: Setup, rate: float | None, run: DryRun, overfit: Overfit | None, anchored: bool
) -> tuple[Descent, LabelTest]:
    if anchored:
        raise CannotCheck("a preference has no labels apart from its answers")
    if overfit and overfit.is_stuck and not overfit.still_falling:
        raise CannotCheck("a model that cannot fit one batch would learn no labels either")
    return labels.train_and_test(setup, rate, labels.label_field(run))


def _sound_runs(subject: Subject, facts: Facts) -> Sequence[DryRun]:
    subject.require_runnable()
    runs = facts.training_runs
    if not runs:
        raise CannotCheck("no training data: pass data=, or a Trainer with a dataset")
    if not all(run.traced for run in runs):
        raise CannotCheck("the model could not be run")
    if not all(run.trace.sound for run in runs):
        raise CannotCheck("a training step fails as things stand")
    return runs


def _room_for_weights(subject: Subject) -> contextlib.AbstractContextManager[Copies]:
    kept = changed_by_training(subject.models(), subject.optimizers().values())
    on_host = sum(x.nbytes for x in kept if x.requires_grad and x.is_cpu)
    moves_to_gpu = subject.places_model and torch.cuda.is_available()
    return room_for(sum(x.nbytes for x in kept), 0 if moves_to_gpu else _ADDED_PER_WEIGHT * on_host)


def _set_up(subject: Subject, split: Split, evaluated: Split | None, budget: Budget) -> Setup:
    with rehearsal(subject), reporting("reading rows"):
        epoch = first_epoch(split, budget)
        # In training mode, BatchNorm would fail on eval batches that are sorted by class.
        mixed = dataclasses.replace(evaluated, shuffled=True) if evaluated else None
        eval_epoch = first_epoch(mixed, budget) if mixed else None
    with training_loop(subject, epoch) as loop:
        return Setup(subject, subject.models(), epoch, eval_epoch, read_schedule(loop), budget)


def _rates_to_try(setup: Setup, sweep: Sweep | None) -> list[float | None]:
    """Theirs first, unless it is outside the range that works. The fastest comes last."""
    if sweep is None or sweep.best is None:
        return [setup.rate]
    usual = sweep.theirs if sweep.theirs in sweep.working else sweep.suggested
    return list(dict.fromkeys([usual, sweep.best.rate]))
