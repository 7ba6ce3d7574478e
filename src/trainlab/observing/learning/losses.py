"""Follow one of torch's losses through a run's steps and evaluations."""

import collections

import numpy as np

from trainlab.facts.checkpoints import Curve
from trainlab.facts.learning import Predictions
from trainlab.observing.series import Series
from trainlab.tracing.learning.predictions import Rows, joined, predictions_in

_MOST_UNREAD = 512  # batches
_LATEST_STEPS = 60
_ROWS_IN_A_STEP, _ROWS_IN_AN_EVALUATION = 256, 2048  # no batch is added to that many
_LEAST_EVALUATED = 32
_MOST_EVALUATIONS = 200
_IN_PROPORTION = 0.35  # how far a step's ratio of two losses may lie from the usual one


class LossLog:
    """It follows the first kind of loss that is trained on, and passes over any other."""

    def __init__(self) -> None:
        self.kind: tuple[str, int] | None = None
        self.first: Predictions | None = None
        self._unread: dict[tuple[int, bool], list[Rows]] = {}  # by step, and whether it trains
        self._means = Series()
        self._latest: collections.deque[tuple[int, Rows]] = collections.deque(maxlen=_LATEST_STEPS)
        self._evaluations: list[Predictions] = []

    def wants(self, step: int, trains: bool) -> bool:
        rows = sum(len(each.targets) for each in self._unread.get((step, trains), ()))
        if trains:
            return rows < _ROWS_IN_A_STEP
        return self.kind is not None and rows < _ROWS_IN_AN_EVALUATION

    def add(self, step: int, trains: bool, rows: Rows) -> None:
        self.kind = self.kind or (rows.function, rows.width)
        if self.kind == (rows.function, rows.width):
            if sum(map(len, self._unread.values())) >= _MOST_UNREAD:
                self.read(finished=False)
            self._unread.setdefault((step, trains), []).append(rows)

    def read(self, *, finished: bool) -> None:
        """Until the run has finished, more rows may join the latest. On a GPU this waits."""
        for step, trains in list(self._unread)[: None if finished else -1]:
            batches = [each.to_host() for each in self._unread.pop((step, trains))]
            rows = joined(batches if trains else _once(batches))
            if trains and len(rows.targets):
                self.first = self.first or predictions_in(rows, step)
                self._means.forget_after(step - 1)
                self._means.append(step, rows.mean_loss())
                self._latest.append((step, rows))
            elif len(rows.targets) >= _LEAST_EVALUATED:
                self._add_evaluation(predictions_in(rows, step))

    def forget_after(self, step: int) -> None:
        self.read(finished=True)
        self._means.forget_after(step)
        while self._latest and self._latest[-1][0] > step:
            self._latest.pop()

    @property
    def evaluations(self) -> tuple[Predictions, ...]:
        return tuple(self._evaluations)

    def latest(self) -> Predictions | None:
        if not (self._latest and self.first):
            return None
        last = self._latest[-1][0]
        since = last - (last - self.first.step) / 3
        return predictions_in(joined([x for step, x in self._latest if step >= since]), last)

    def curve(self) -> Curve:
        return self._means.curve("loss")

    def factor_in(self, total: Curve) -> float | None:
        """What this loss is multiplied by to give the one that `backward` gets, if it is that."""
        own = self.curve()
        _, here, there = np.intersect1d(own.steps, total.steps, return_indices=True)
        with np.errstate(all="ignore"):
            ratios = total.values[there] / own.values[here]
        ratios = ratios[np.isfinite(ratios)]
        if not ratios.size or not (usual := float(np.median(ratios))):
            return None
        return usual if np.mean(np.abs(ratios / usual - 1) < _IN_PROPORTION) > 0.8 else None

    def _add_evaluation(self, predictions: Predictions | None) -> None:
        if len(self._evaluations) == _MOST_EVALUATIONS:
            del self._evaluations[1::2]
        if predictions is not None:
            self._evaluations.append(predictions)


def _once(batches: list[Rows]) -> list[Rows]:
    """An evaluation that is repeated at the same step is no further evidence."""
    for length in range(1, len(batches) // 2 + 1):
        pairs = zip(batches, batches[length:], strict=False)
        if all(one.targets.equal(other.targets) for one, other in pairs):
            return batches[:length]
    return batches
