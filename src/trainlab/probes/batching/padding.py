"""Run a row that is padded on the left with its padding, and without."""

import functools
from typing import Any

import torch

from trainlab.adapters.subject import Subject
from trainlab.facts.batching import LeftPadding
from trainlab.inspection.fields import fields_of, map_tensors
from trainlab.probes.batching.states import states_of
from trainlab.probes.survey import Survey

_MOST_TOKENS = 64  # of the row itself
# Positions that rotate are only compared with each other, but each is rounded where it lies.
_ROUNDINGS = 4


def measure_left_padding(subject: Subject, survey: Survey) -> LeftPadding | None:
    """On the right, a mask or the order of reading hides it, and other rules see to those."""
    for run in (x for x in survey.runs if x.trace.sound and subject.model is not None):
        if (mask := run.grid("attention_mask")) is None or not mask.size:
            continue
        padding = (mask != 0).argmax(1)
        place, pads = int(padding.argmax()), int(padding.max())
        if not pads:
            continue
        cut = functools.partial(_cut, shape=mask.shape, place=place, end=pads + _MOST_TOKENS)
        run_on = functools.partial(states_of, subject, survey.split, run.rows, dropout=False)
        padded = run_on(functools.partial(cut, start=0))
        bare = run_on(functools.partial(cut, start=pads))
        tokens = min(_MOST_TOKENS, mask.shape[1] - pads)
        with_pads, without = padded.values[0, -tokens:], bare.values[0, -tokens:]
        change = float(((with_pads - without).norm(dim=-1) / without.norm(dim=-1)).mean())
        stored = [row["attention_mask"].values for row in run.raw if "attention_mask" in row]
        is_stored = any(x is not None and not x.all() for x in stored)
        return LeftPadding(pads, change if change > _ROUNDINGS * bare.rounding else 0.0, is_stored)
    return None


def _cut(batch: Any, shape: tuple[int, ...], place: int, start: int, end: int) -> object:
    """One row of the batch. With its padding cut off, it counts its positions from 0."""
    positions = fields_of(batch).get("position_ids")

    def cut(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:2] != shape:
            return tensor[place : place + 1] if tensor.shape[:1] == shape[:1] else tensor
        part = tensor[place : place + 1, start:end]
        return part - part[:, :1] if start and tensor is positions else part

    return map_tensors(cut, batch)
