"""Take one batch's gradient alone, and as a part of an optimizer step."""

import inspect
import math
from collections.abc import Sequence

import torch

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Batch, Split
from trainlab.adapters.subject import Subject
from trainlab.facts.batching import Accumulation
from trainlab.facts.data import IGNORED
from trainlab.inspection import model_parts
from trainlab.inspection.fields import fields_of
from trainlab.probes.dry_run import set_mode
from trainlab.probes.survey import Survey
from trainlab.skipping import CannotCheck
from trainlab.source import is_users_function

_MOST_BATCHES = 64


def measure_accumulation(subject: Subject, survey: Survey) -> Accumulation | None:
    """It runs the training's own batches one at a time, and at most one of two rows besides."""
    split, run = survey.split, survey.runs[0]
    count = min(subject.accumulated_batches, split.batch_count or _MOST_BATCHES, _MOST_BATCHES)
    if count < 2 or subject.model is None or not run.trace.weights:
        return None
    if not any(array.values is not None for array in run.batch.values()):
        return None  # the step makes its own tokens, by generating
    batches = [split.batch(index) for index in range(count)]
    alone, tokens = _gradient_of_first(subject, split, batches, among=1)
    if not alone or not math.isfinite(alone):
        raise CannotCheck("the first batch has no gradient to compare")
    share = _gradient_of_first(subject, split, batches, among=count)[0] / alone
    sums_rows = math.isclose(share, 1, rel_tol=0.05) and _sums_rows(subject, split)
    forwards = (inspect.unwrap(module.forward) for module in subject.model.modules())
    return Accumulation(count, share, tokens, sums_rows, any(map(is_users_function, forwards)))


def _sums_rows(subject: Subject, split: Split) -> bool:
    """A row that is given twice doubles a sum, and leaves a mean as it is."""
    row = split.batch(0)[:1]
    once, twice = (_gradient_of_first(subject, split, [x], among=1)[0] for x in (row, row * 2))
    return twice > 1.3 * once  # the two rows' dropout differs, so their gradients do not quite add


def _gradient_of_first(
    subject: Subject, split: Split, batches: Sequence[Batch], among: int
) -> tuple[float, tuple[int, ...]]:
    """Its norm, and each batch's counted tokens. All are collated, so the random draws agree."""
    model = subject.model
    assert model is not None
    with rehearsal(subject), torch.enable_grad():
        collated = [split.collate(rows) for rows in map(split.rows.fetch, batches) if rows]
        tokens = _counted_tokens(collated, model_parts.predicts_next_token(model))
        set_mode(subject, split, training=True)
        model.zero_grad(set_to_none=True)
        subject.take_accumulated_step(collated[:among])
        gradients = (x.grad for x in model.parameters() if x.grad is not None)
        return math.hypot(*(float(x.norm(dtype=torch.float32)) for x in gradients)), tokens


def _counted_tokens(batches: Sequence[object], skips_first: bool) -> tuple[int, ...]:
    labels = [fields_of(batch).get("labels") for batch in batches]
    grids = [x for x in labels if isinstance(x, torch.Tensor) and x.ndim == 2]
    if len(grids) < len(labels) or grids[0].is_floating_point():
        return ()
    return tuple(int((x[:, int(skips_first) :] != IGNORED).sum()) for x in grids)
