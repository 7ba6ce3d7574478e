"""Find, in the dry runs, the batches that have a label for each token."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainlab.facts import Facts
from trainlab.facts.data import IGNORED
from trainlab.facts.trace import DryRun, LossCall
from trainlab.rules.measurements import LOSS

TOKEN_LOSS = LOSS.only(
    lambda facts: facts.tokenizer or any(use.kind == "token" for use in facts.tables)
)


class Sequences(NamedTuple):
    """A batch whose loss has a target for each token."""

    run: DryRun
    call: LossCall | None  # None if the loss is fused, or not one of torch's
    field: str
    labels: np.ndarray
    ids: np.ndarray | None  # the inputs, if they line up with the labels
    mask: np.ndarray | None

    @property
    def counted(self) -> np.ndarray:
        ignored = self.call.ignored if self.call else IGNORED
        return (self.labels != ignored) & (self.labels != IGNORED)


def token_field(run: DryRun) -> str:
    return next((x.field for x in run.trace.lookups if x.kind == "token" and x.field), "input_ids")


def class_losses(run: DryRun) -> list[LossCall]:
    calls = (call for call in run.trace.losses if call.function in ("cross_entropy", "nll_loss"))
    return [call for call in calls if not call.target.is_float and call.target.values is not None]


def sequences_in(facts: Facts) -> Iterator[Sequences]:
    two_sided = bool(facts.model and facts.model.generates and not facts.model.causal)
    for run in facts.dry_runs:
        call = next(iter(class_losses(run)), None)
        field = (call.target_field if call else None) or "labels"
        labels = run.grid(field)
        if labels is None or run.trace.failure or run.trace.loss is None:
            continue
        ids, mask = (
            grid if grid is not None and grid.shape == labels.shape and not two_sided else None
            for grid in (run.grid(token_field(run)), run.grid("attention_mask"))
        )
        yield Sequences(run, call, field, labels, ids, mask)


def has_sequences(facts: Facts) -> bool:
    return next(sequences_in(facts), None) is not None
