"""Train on the user's data, and see whether the model can tell their labels from shuffled ones.

It is a permutation test on rows that were kept out of training. If the labels have nothing to do
with the inputs, theirs are one shuffle among others, however well the other rows were memorised.
"""

import contextlib
import functools
import math
import statistics
from collections.abc import Sequence
from typing import Any

import torch

from trainlab import wording
from trainlab.facts.data import IGNORED
from trainlab.facts.trace import DryRun
from trainlab.facts.trial import CLEAR, Comparison, Descent, LabelTest
from trainlab.inspection.fields import fields_of, map_tensors
from trainlab.probes.contents.roles import roles_in
from trainlab.skipping import CannotCheck
from trainlab.trials.experiment import Experiment, Setup, experiment

_STAGES = (30, 120, 480, 1200)  # steps of training, after each of which it is tested
_FEWEST_STEPS = 10
_MOST_HELD_OUT, _MOST_EVAL_BATCHES = 12, 4  # batches
_FEWEST_SHUFFLES = 12  # over all the batches of one test


def label_field(run: DryRun) -> str:
    """The field of the batch that the loss compares with. Raises `CannotCheck` without one."""
    trace = run.trace
    if trace.loss is None and not trace.losses and len(run.batch) == 2:  # the loss was assumed
        return list(run.batch)[1]
    known = (call.target_field for call in trace.losses if call.target_field)
    field = next(known, None) or _read_by_loss_alone(run)
    if field is None or not trace.read - {field}:
        raise CannotCheck("no one field of the batch was seen to serve as the labels alone")
    return field


def _read_by_loss_alone(run: DryRun) -> str | None:
    """For a loss that is written by hand: the one field that the step reads and no layer gets."""
    trace, roles = run.trace, roles_in(run, None)
    indices = {x.field for x in trace.lookups if x.field}  # as in `scores[rows, labels]`
    embedded = {x.field for x in trace.lookups if x.embedding and x.kind != "label"}
    fed = embedded | {layer.field for layer in trace.first_layers}
    left = (trace.read | indices) - fed
    if roles.target in left:
        return roles.target
    left &= {*roles.inputs, *indices}  # and so no attention mask
    return min(left) if len(left) == 1 and fed else None


def train_briefly(setup: Setup, rate: float | None) -> Descent:
    """For a set-up whose labels cannot be tested."""
    setup.budget.require(_FEWEST_STEPS)
    with experiment(setup, rate) as run:
        steps = min(_STAGES[0], int(0.9 * setup.budget.left))
        run.train(run.accumulated(setup.epoch.batches), steps, warm_up=steps // 4)
        return run.descent


def train_and_test(setup: Setup, rate: float | None, field: str) -> tuple[Descent, LabelTest]:
    budget, batches = setup.budget, setup.epoch.batches
    if len(batches) < 2:
        raise CannotCheck("one batch is too few to keep any rows out of training")
    fewest = min(2, len(batches) // 2)
    count = max(fewest, min(len(batches) // 4, budget.left // 16, _MOST_HELD_OUT))
    every = len(batches) // count  # spread out, since the rows may be in some order
    held_out = batches[every - 1 :: every][:count]
    seen = {row for batch in held_out for row in batch}
    trained = [batch for batch in batches if seen.isdisjoint(batch)]
    if not trained:
        raise CannotCheck("the sampler repeats its rows, so none can be kept out of training")
    cost = count * (1 + _shuffles(count))
    budget.require(cost + _FEWEST_STEPS)
    tests: list[Comparison] = []
    result = functools.partial(LabelTest, field, other_rate=None if rate == setup.rate else rate)
    with experiment(setup, rate) as run:
        in_turn = run.accumulated(trained)
        for stage in _STAGES:
            steps = min(stage - len(run.losses), int(0.9 * (budget.left - cost)))
            if tests and steps < max(_FEWEST_STEPS, len(run.losses) // 2):
                break
            run.train(in_turn, steps, warm_up=steps // 4)
            tests.append(_compare(run, run.load(held_out), field))
            if tests[-1].strength >= CLEAR:
                on_eval = _on_eval_data(setup, run, field)
                return run.descent, result(tuple(tests), evaluation=on_eval)
        reached = len(run.losses) * run.loop.accumulation
        familiar = trained[: min(reached, _MOST_HELD_OUT)]
        affordable = budget.left > 2 * max(cost, 3 * len(familiar))
        on_trained = _compare(run, run.load(familiar), field) if affordable else None
        saw_all = setup.epoch.whole and reached >= len(trained)
        return run.descent, result(tuple(tests), on_trained, saw_all=saw_all)


def _shuffles(batches: int) -> int:
    return max(2, math.ceil(_FEWEST_SHUFFLES / batches))


def _on_eval_data(setup: Setup, run: Experiment, field: str) -> Comparison | None:
    """None if there is none, if a training step cannot take it, or if no steps are left."""
    if (epoch := setup.eval_epoch) is None or not epoch.batches:
        return None
    with contextlib.suppress(CannotCheck):
        batches = run.load(epoch.batches[:_MOST_EVAL_BATCHES], epoch)
        setup.budget.require(len(batches) * (1 + _shuffles(len(batches))))
        return _compare(run, batches, field)
    return None


def _compare(run: Experiment, batches: Sequence[object], field: str) -> Comparison:
    times = _shuffles(len(batches))
    labels = [fields_of(batch).get(field) for batch in batches]
    generator = torch.Generator().manual_seed(len(run.losses))
    shuffles = [_shuffled(labels, generator) for _ in range(times)]
    real, shuffled, weights = [], [], run.sample_weights()
    for place, (batch, own) in enumerate(zip(batches, labels, strict=True)):
        versions = [*(shuffle[place] for shuffle in shuffles), own]
        *others, loss = (run.loss_on(_with_labels(batch, own, each)) for each in versions)
        real.append(loss)
        shuffled.append(others)
    if not all(map(math.isfinite, (*real, *map(sum, shuffled)))):
        raise CannotCheck(f"the loss is not finite after {len(run.losses):,} steps")
    if run.has_moved_from(weights):
        raise CannotCheck("the step trains even at a rate of zero, so no rows can be kept out")
    if all(set(others) == {loss} for loss, others in zip(real, shuffled, strict=True)):
        raise CannotCheck(f"the loss is the same however {wording.field(field)} is shuffled")
    variance = statistics.fmean(map(statistics.variance, shuffled)) * (1 + 1 / times)
    means = statistics.fmean(real), statistics.fmean(map(statistics.fmean, shuffled))
    return Comparison(len(run.losses), len(batches), *means, math.sqrt(variance / len(batches)))


def _with_labels(batch: object, own: object, labels: Any) -> object:
    return map_tensors(lambda part: (labels if part is own else part).clone(), batch)


def _shuffled(labels: Sequence[object], generator: torch.Generator) -> list[torch.Tensor]:
    """Across the batches. Class numbers move one by one, and other targets a row at a time."""
    tensors = [each for each in labels if isinstance(each, torch.Tensor) and each.ndim]
    if len(tensors) < len(labels):
        raise CannotCheck("the labels are no tensor with a row for each example")
    by_row = tensors[0].is_floating_point() and len({x.shape[1:] for x in tensors}) == 1
    places = [slice(None) if by_row else each != IGNORED for each in tensors]
    parts = [each[place] for each, place in zip(tensors, places, strict=True)]
    pool = torch.cat(parts)
    if not (pool != pool[:1]).any():
        raise CannotCheck("the labels are all the same, so shuffling changes nothing")
    order = torch.randperm(len(pool), generator=generator, device="cpu")
    drawn = pool[order].split([len(part) for part in parts])
    shuffled = [each.clone() for each in tensors]
    for each, place, values in zip(shuffled, places, drawn, strict=True):
        each[place] = values
    return shuffled
