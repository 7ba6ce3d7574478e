"""Collect a run's losses and metrics, without making each step wait for the GPU."""

import collections
import dataclasses
import math
from array import array
from typing import NamedTuple

import numpy as np
import torch

from trainlab.facts.checkpoints import Best, Curve
from trainlab.facts.metric_names import is_held_out
from trainlab.observing.series import Series

_STEPS_LATE = 16  # numbers on a GPU are read together, once in so many steps
_MOST_UNREAD = 512


class _Unread(NamedTuple):
    name: str | None  # None for the loss of a backward pass
    step: int
    value: torch.Tensor | float


class NonFinite(NamedTuple):
    step: int
    value: float


class History:
    """`step` counts the optimizer steps that are complete."""

    def __init__(self, step: int = 0) -> None:
        self.step = step
        self.non_finite: NonFinite | None = None  # the first such loss
        self.other_losses: set[str] = set()  # the names of those curves among the metrics
        self._loss = Series()
        self._logged: collections.defaultdict[str, Series] = collections.defaultdict(Series)
        self._unread: list[_Unread] = []

    def add_loss(self, loss: torch.Tensor) -> None:
        """The losses of one step add up, as their gradients do."""
        self._add(None, self.step + 1, loss)

    def add_metric(self, name: str, value: torch.Tensor | float) -> None:
        self._add(name, self.step, value)

    def hand_over(self, name: str) -> None:
        """The losses since the last step were for another optimizer, which has its own curve."""
        pending = (None, self.step + 1)
        self._unread = [
            x._replace(name=name, step=self.step) if (x.name, x.step) == pending else x
            for x in self._unread
        ]
        self.other_losses.add(name)
        if self._loss.steps and self._loss.steps[-1] > self.step:
            self._loss.steps.pop()
            self._logged[name].append(self.step, self._loss.values.pop())

    def read(self, *, wait: bool) -> None:
        """Without `wait`, numbers on a GPU are left until several steps have gone by."""
        if not self._unread:
            return
        tensors = [x.value for x in self._unread if isinstance(x.value, torch.Tensor)]
        if tensors and not wait and len(tensors) < _MOST_UNREAD and self._lag() < _STEPS_LATE:
            return
        unread, self._unread = self._unread, []
        stacked = torch.stack([x.to(tensors[0].device) for x in tensors]) if tensors else None
        numbers = iter([] if stacked is None else stacked.tolist())
        for name, step, value in unread:
            self._keep(name, step, next(numbers) if isinstance(value, torch.Tensor) else value)

    def restart_counting(self) -> None:
        """Merge the steps so far into one, since they turned out to be gradient accumulation."""
        self.read(wait=True)
        total = sum(self._loss.values)
        self._loss, self.step = Series(), 0
        self._loss.append(1, total)
        if self.non_finite is not None:
            self.non_finite = self.non_finite._replace(step=1)
        for series in self._logged.values():
            series.steps = array(series.steps.typecode, [0] * len(series.steps))

    def loss(self) -> Curve | None:
        """Without a last step whose gradients are still being accumulated."""
        curve = self._loss.curve("loss")
        shown = (curve.steps <= self.step) | ~np.isfinite(curve.values)
        complete = dataclasses.replace(curve, steps=curve.steps[shown], values=curve.values[shown])
        return complete if shown.any() else None

    def metrics(self) -> dict[str, Curve]:
        return {name: series.curve(name) for name, series in self._logged.items()}

    def _lag(self) -> int:
        return self.step + 1 - self._unread[0].step

    def _add(self, name: str | None, step: int, value: torch.Tensor | float) -> None:
        if isinstance(value, torch.Tensor):
            # `sum` makes a copy, which the loop cannot go on to change in place.
            value = value.item() if value.is_cpu else value.detach().float().sum()
        self._unread.append(_Unread(name, step, value))

    def _keep(self, name: str | None, step: int, value: float) -> None:
        if name is not None:
            self._logged[name].append(step, value)
            if name not in self.other_losses:
                return
        elif self._loss.steps and self._loss.steps[-1] == step:
            self._loss.values[-1] += value
        else:
            self._loss.append(step, value)
        if self.non_finite is None and not math.isfinite(value):
            self.non_finite = NonFinite(step, value)


def best_among(metrics: dict[str, Curve]) -> Best | None:
    """Find the best step of the first metric with a known direction, held-out metrics first."""
    for curve in sorted(metrics.values(), key=lambda curve: not is_held_out(curve.name)):
        greater = curve.greater_is_better
        if greater is not None and (step := curve.best_step(greater)) is not None:
            return Best(step, curve.at(step), curve.name, greater, inferred=True, recorded=False)
    return None
