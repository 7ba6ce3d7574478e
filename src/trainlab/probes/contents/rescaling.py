"""Work out, from one batch, how a loop scales and shifts a field on its way to the model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from trainlab.inspection.fields import numbers_in

_MOST_VALUES = 250_000  # that are fitted, unless one row has more
_LEAST_VALUES = 8  # for each scale: fewer may lie on a line by chance
_TOLERANCE = 0.01  # of the range, which allows for half precision


@dataclass(frozen=True, eq=False)
class Rescaling:
    """One scale and shift for all of a row, for each channel or for each column."""

    scale: np.ndarray
    shift: np.ndarray

    def __call__(self, row: np.ndarray) -> np.ndarray:
        return (row * self.scale + self.shift).astype(np.float32)


# The fields that are changed before the model gets them. None if it is not known how.
Alterations: TypeAlias = Mapping[str, Rescaling | None]


def rescaling_between(loaded: torch.Tensor, given: torch.Tensor) -> Rescaling | None:
    """None unless `given` is `loaded`, rescaled, and at most reshaped or with channels first."""
    is_alike = loaded.shape[:1] == given.shape[:1] and loaded.numel() == given.numel() > 1
    if not (is_alike and given.is_floating_point() and given.grad_fn is None):
        return None
    rows = max(1, _MOST_VALUES * len(loaded) // loaded.numel())
    before, after = numbers_in(loaded.detach()[:rows]), numbers_in(given.detach()[:rows])
    if before is None or after is None or not all(np.isfinite(x).all() for x in (before, after)):
        return None
    layouts = [after, np.moveaxis(after, 1, -1)] if after.ndim == 4 else [after]
    axes = range(before.ndim)
    fits = (
        _fit(before.astype(float), layout.reshape(before.shape).astype(float), shared)
        for shared in dict.fromkeys([(*axes,), (0, *axes[2:]), (*axes[:-1],) or (0,)])
        for layout in layouts
    )
    return next(filter(None, fits), None)


def _fit(before: np.ndarray, after: np.ndarray, shared: tuple[int, ...]) -> Rescaling | None:
    """By least squares, with one scale and one shift along the `shared` axes."""
    centre, new_centre = before.mean(shared, keepdims=True), after.mean(shared, keepdims=True)
    centred, widths = before - centre, np.ptp(after, shared, keepdims=True)
    if before.size < _LEAST_VALUES * centre.size or not widths.any():
        return None
    power = np.maximum((centred**2).mean(shared, keepdims=True), 1e-300)
    scale = (centred * (after - new_centre)).mean(shared, keepdims=True) / power
    fits = (abs(centred * scale + new_centre - after) <= _TOLERANCE * widths + 1e-12).all()
    # A batch that is centred on its own mean says nothing about the next one.
    is_self_centred = (abs(new_centre) <= 1e-5 * widths).all()
    if not fits or is_self_centred:
        return None
    return Rescaling(scale[0], (new_centre - scale * centre)[0])
