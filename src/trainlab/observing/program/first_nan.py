"""Trace a run's first NaN loss to its operation and row, before the step spoils the weights."""

import dataclasses
from collections.abc import Sequence

import torch

from trainlab.facts import Facts
from trainlab.inspection.fields import is_readable
from trainlab.observing import torch_hooks
from trainlab.observing.history import History
from trainlab.observing.program import replay


class FirstNan:
    """A loss on a GPU is copied to the host during the backward pass, and nothing waits for it."""

    def __init__(self, history: History) -> None:
        self._history, self._is_found = history, False
        self._copy: tuple[torch.Tensor, torch.cuda.Event] | None = None

    def before_backward(self, loss: object) -> None:
        self._copy = None
        if self._is_found or not isinstance(loss, torch.Tensor) or not loss.is_cuda:
            return
        if loss.numel() == 1 and is_readable(loss) and not torch_hooks.is_capturing(loss):
            copy, arrival = loss.detach().to("cpu", non_blocking=True), torch.cuda.Event()
            arrival.record(torch.cuda.current_stream(loss.device))
            self._copy = copy, arrival

    def is_news(self) -> bool:
        """Call this after each backward pass. It is true once, when such a loss is first seen."""
        if self._is_found:
            return False
        self._history.read(wait=self._has_bad_copy())
        self._is_found = self._history.non_finite is not None
        return self._is_found

    def traced(self, rows: Sequence[object] | None) -> Facts | None:
        """Rehearse the batch of these rows. None if the loss was seen only in a later step."""
        first, step = self._history.non_finite, self._history.step + 1
        if first is None or first.step < step or (facts := replay.trace_this_batch()) is None:
            return None
        runs = tuple(replay.on_rows(run, rows, step) for run in facts.dry_runs)
        # With nothing known of its columns, the rule names the operation and the row.
        data = tuple(dataclasses.replace(each, columns={}) for each in facts.data)
        return dataclasses.replace(facts, dry_runs=runs, data=data)

    def _has_bad_copy(self) -> bool:
        if self._copy is None:
            return False
        (copy, arrival), self._copy = self._copy, None
        return arrival.query() and not copy.isfinite()
