"""Find a row that holds several texts, change the first, and look at the others."""

import copy
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.subject import Subject
from trainlab.facts.batching import Marking, Packing
from trainlab.facts.trace import DryRun
from trainlab.inspection.fields import fields_of
from trainlab.probes.batching.states import states_of
from trainlab.probes.chat import stored
from trainlab.probes.chat.rows import Speller
from trainlab.probes.chat.template import message, render
from trainlab.probes.survey import Survey
from trainlab.skipping import CannotCheck

_CONTENT = "\ue000"  # of a turn: a character that no template writes


class _Packed(NamedTuple):
    place: int  # in the batch
    starts: np.ndarray  # of its later texts
    marked_by: Marking


def measure_packing(subject: Subject, survey: Survey) -> Packing | None:
    run = survey.runs[0]
    field = next(iter(run.token_tables), "")
    if subject.model is None or (ids := run.grid(field)) is None:
        return None
    packed = (
        _by_positions(run, ids)
        or _by_collator(run, field, ids)
        or _by_template(subject, survey, ids)
    )
    if packed is None:
        return None
    place, end = packed.place, int(packed.starts[0])
    mask = run.grid("attention_mask")
    is_real = np.ones(ids.shape, bool) if mask is None or mask.shape != ids.shape else mask != 0
    first = torch.tensor(np.flatnonzero(is_real[place, :end]))
    later = torch.tensor(end + np.flatnonzero(is_real[place, end:]))

    def with_other_first_text(batch: Any) -> object:
        batch = copy.deepcopy(batch)
        tokens = fields_of(batch)[field][place]
        tokens[first] = tokens[later][torch.arange(len(first)).flip(0) % len(later)]
        return batch

    before = states_of(subject, survey.split, run.rows, lambda batch: batch)
    after = states_of(subject, survey.split, run.rows, with_other_first_text)
    if before.values.shape[:2] != ids.shape:
        raise CannotCheck("the model's output does not line up with its tokens")
    moved = (after.values[place] - before.values[place]).norm(dim=-1)
    leak = float(moved[later].max() / moved[first].max().clamp_min(1e-12))
    return Packing(
        run.rows,
        len(packed.starts) + 1,
        packed.marked_by,
        leak if leak > before.rounding else 0.0,
        has_open_mask=before.has_mask and mask is not None and bool(np.isin(mask, (0, 1)).all()),
        has_cache=before.has_cache,
    )


def _by_positions(run: DryRun, ids: np.ndarray) -> _Packed | None:
    """A text begins where the positions fall back and then go on, as those of padding do not."""
    positions = run.grid("position_ids")
    if positions is None or positions.shape != ids.shape:
        return None
    steps = np.diff(positions)
    has_begun = np.cumsum(steps > 0, axis=1) > 1
    restarts = has_begun[:, :-1] & (steps[:, :-1] < 0) & (steps[:, 1:] > 0)
    if (mask := run.grid("attention_mask")) is not None and mask.shape == ids.shape:
        restarts &= mask[:, 1:-1] != 0
    return _first_of([np.flatnonzero(row) + 1 for row in restarts], "positions")


def _by_collator(run: DryRun, field: str, ids: np.ndarray) -> _Packed | None:
    raw = [row[field].values for row in run.raw if field in row]
    texts = [each.ravel() for each in raw if each is not None]
    if len(ids) >= len(texts) or not np.array_equal(ids[0, : len(texts[0])], texts[0]):
        return None
    ends = np.cumsum([len(text) for text in texts[:-1]])
    starts = [x for x, text in zip(ends, texts[1:], strict=True) if _holds(ids[0, x:], text[:4])]
    return _first_of([np.array(starts)], "collator")


def _by_template(subject: Subject, survey: Survey, ids: np.ndarray) -> _Packed | None:
    if not getattr(subject.tokenizer, "chat_template", None):
        return None
    columns = stored.columns_of(survey.split.original, survey.runs[0].rows)
    if any(map(stored.conversation_in, columns)):
        return None  # each row is one conversation, which may have several system turns
    with rehearsal(subject):
        openings = _openings(Speller(subject.tokenizer))
    for opening in (x for x in openings if len(x) < ids.shape[1]):
        found = (sliding_window_view(ids, len(opening), axis=1) == opening).all(2)
        if packed := _first_of([np.flatnonzero(row)[1:] for row in found], "template"):
            return packed
    return None


def _openings(speller: Speller) -> list[list[int]]:
    """The tokens with which a conversation can begin, and which none of its later turns has."""
    openings = []
    for roles in (("system",), ()):
        turns = [message(role, _CONTENT) for role in (*roles, *("user", "assistant") * 2)]
        opening, _, rest = (render(speller, turns) or "").partition(_CONTENT)
        if opening.strip() and opening.strip() not in rest:
            openings.append(speller.encode(opening.strip()))
    return openings


def _holds(tokens: np.ndarray, beginning: np.ndarray) -> bool:
    return np.array_equal(tokens[: len(beginning)], beginning)


def _first_of(starts_by_row: list[np.ndarray], marked_by: Marking) -> _Packed | None:
    found = (_Packed(row, x, marked_by) for row, x in enumerate(starts_by_row) if len(x))
    return next(found, None)
