"""Recognise, by their results, two computations that mix the examples of a batch on purpose."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from trainlab.facts.dependence import Operation

_ROUNDING = 0.02  # in half precision


def standardises(reduced: torch.Tensor, channels: int, results: Sequence[torch.Tensor]) -> bool:
    """Whether the results hold each channel's mean, and its variance too, as a BatchNorm's do."""
    values = reduced.float()
    statistics = [x.flatten().float() for x in results if x.numel() == channels]

    def is_computed(wanted: torch.Tensor) -> bool:
        most = _ROUNDING * wanted.norm()
        return any((each - wanted.flatten()).norm() < most for each in statistics)

    for axes in _axes_that_leave(channels, values.shape):
        variances = [values.var(axes, correction=correction) for correction in (0, 1)]
        spreads = (*variances, *map(torch.sqrt, variances))
        if is_computed(values.mean(axes)) and any(map(is_computed, spreads)):
            return True
    return False


def _axes_that_leave(channels: int, shape: torch.Size) -> Iterator[tuple[int, ...]]:
    for count in range(1, len(shape)):
        for axes in itertools.combinations(range(len(shape)), count):
            if 1 < math.prod(shape[axis] for axis in axes) == shape.numel() / channels:
                yield axes


def compares_scores(cause: Operation, outputs: Sequence[torch.Tensor], examples: int) -> bool:
    """One score for each example goes in and one comes out, as for the items of a ranked list."""
    has_one_each = {math.prod(cause.shape), *(x.numel() for x in outputs)} == {examples}
    return has_one_each and cause.kind in ("softmax", "reduction")
