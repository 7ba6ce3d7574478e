"""Compare the chosen and the rejected answer of each pair, before and after truncation."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Collection, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from trainlab.adapters.objectives import PairFormat
from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.facts.objectives import Pairs
from trainlab.inspection.blocks import is_plain_arrow
from trainlab.inspection.fields import fields_of, numbers_in
from trainlab.probes.probe import Context
from trainlab.probes.survey import Survey
from trainlab.skipping import CannotCheck
from trainlab.wording import counted

_SIDES = (("chosen", "rejected"), ("_j", "_k"))  # the second is from the summarisation papers
_SCORES = ("score", "rating", "reward")
_ROWS_PER_READ = 1000
_MOST_COLLATED = 2000
_NO_IDS = np.zeros(0, np.int64)


class _Pair(NamedTuple):
    prompt: np.ndarray  # empty if each answer holds it
    chosen: np.ndarray
    rejected: np.ndarray

    @property
    def length(self) -> int:
        return len(self.prompt) + max(len(self.chosen), len(self.rejected))


def read_pairs(context: Context, survey: Survey) -> Pairs | None:
    subject, split = context.subject, survey.split
    deadline = time.monotonic() + context.scan_seconds
    form = subject.pair_format(split.original)
    fields = _paired(survey.runs[0].batch, ("input_ids",))
    if not (form or fields):
        return None
    with rehearsal(subject):
        if form:
            found = _compared(_until(deadline, _stored(split, form)), form)
        else:
            found = _compared_as_cut(list(_until(deadline, _collated(split, *fields))))
    found = dataclasses.replace(found, whole=found.read == split.rows.count)
    if not found.whole:
        context.skip("the rest of the pairs", f"{counted(found.read, 'pair')} were compared")
    if not (found.whole and is_plain_arrow(split.original)):
        return found
    found = _with_scores(found, split.original)
    return _with_dropped(found, split.original, form) if form else found


def _paired(names: Collection[str], words: Iterable[str]) -> tuple[str, ...]:
    """Two names that hold one of these words, and differ only in the side that they are of."""
    for name, (better, worse) in itertools.product(names, _SIDES):
        other = name.replace(better, worse)
        if other != name and other in names and any(word in name for word in words):
            return name, other
    return ()


def _until(deadline: float, pairs: Iterable[_Pair]) -> Iterator[_Pair]:
    for pair in pairs:
        yield pair
        if time.monotonic() > deadline:
            return


def _stored(split: Split, form: PairFormat) -> Iterator[_Pair]:
    names = [name for name in (form.prompt, form.chosen, form.rejected) if name]
    rows: Iterable[Iterable[Any]]
    if is_plain_arrow(split.original):
        tables = split.original.select_columns(names).with_format("arrow").iter(_ROWS_PER_READ)
        rows = (
            x for t in tables for x in zip(*(t[name].to_numpy() for name in names), strict=True)
        )
    else:
        head: Iterable[Any] = itertools.islice(split.rows, _MOST_COLLATED)
        rows = ([row[name] for name in names] for row in head)
    for row in rows:
        parts = [np.asarray(ids, np.int64) for ids in row]
        yield _Pair(*parts) if form.prompt else _Pair(_NO_IDS, *parts)


def _collated(split: Split, chosen: str, rejected: str) -> Iterator[_Pair]:
    """Each row is collated alone, so that no other row decides its padding."""
    for row in itertools.islice(split.rows, _MOST_COLLATED):
        batch = fields_of(split.collate([row]))
        prompt = chosen.replace("chosen", "prompt")
        has_prompt = prompt != chosen and prompt in batch
        prompt_ids = _unpadded(batch, prompt) if has_prompt else _NO_IDS
        yield _Pair(prompt_ids, _unpadded(batch, chosen), _unpadded(batch, rejected))


def _unpadded(batch: Any, name: str) -> np.ndarray:
    ids = numbers_in(batch[name])
    if ids is None:
        raise CannotCheck(f"{name} holds no ids")
    mask = numbers_in(batch.get(name.replace("input_ids", "attention_mask")))
    return ids[mask != 0] if mask is not None and mask.shape == ids.shape else ids.ravel()


def _compared(pairs: Iterable[_Pair], form: PairFormat | None = None) -> Pairs:
    limit, keeps_end = (form.limit, form.keeps_end) if form else (None, False)
    kept = slice(-limit, None) if limit and keeps_end else slice(limit)
    rows: dict[str, Any] = collections.defaultdict(list)
    digests, longest = [], 0
    for row, pair in enumerate(pairs):
        chosen, rejected = (np.concatenate([pair.prompt, answer]) for answer in pair[1:])
        digests.append((hash(chosen.tobytes()), hash(rejected.tobytes())))
        longest = max(longest, pair.length)
        if np.array_equal(chosen, rejected):
            rows["identical"].append(row)
        elif np.array_equal(chosen[kept], rejected[kept]):
            rows["identical_once_cut"].append(row)
        elif limit and keeps_end and pair.length - len(pair.prompt) >= limit:
            rows["promptless"].append(row)
        elif limit and not keeps_end and pair.length > limit:
            rows["cut"].append(row)
    seen = set(digests)
    rows["reversed"] = [row for row, (a, b) in enumerate(digests) if a != b and (b, a) in seen]
    found: dict[str, Any] = {name: tuple(numbers) for name, numbers in rows.items()}
    return Pairs(len(digests), False, limit, form.setting if form else None, longest, **found)


def _compared_as_cut(pairs: list[_Pair]) -> Pairs:
    """The user's code has made any cut already. It shows in several rows of the greatest length."""
    found = _compared(pairs)
    at_limit = {row for row, pair in enumerate(pairs) if pair.length == found.longest}
    if len(at_limit) < 2:
        return found
    return dataclasses.replace(
        found,
        limit=found.longest,
        longest=None,
        identical=tuple(row for row in found.identical if row not in at_limit),
        identical_once_cut=tuple(row for row in found.identical if row in at_limit),
    )


def _with_scores(found: Pairs, dataset: Any) -> Pairs:
    kinds = {name: getattr(kind, "dtype", "") for name, kind in dataset.features.items()}
    numeric = [name for name, kind in kinds.items() if kind.startswith(("int", "float"))]
    if not (names := _paired(numeric, _SCORES)):
        return found
    table = dataset.select_columns(names).with_format("arrow")[:]
    chosen, rejected = (table[name].to_numpy() for name in names)
    outscored = tuple(np.flatnonzero(rejected > chosen).tolist())
    return dataclasses.replace(found, outscored=outscored, score_columns=names)


def _with_dropped(found: Pairs, dataset: Any, form: PairFormat) -> Pairs:
    """`filter` only hides rows. They are the trainer's doing if all of them are too long."""
    if dataset._indices is None or form.limit is None:
        return found
    hidden = np.ones(dataset.data.num_rows, bool)
    hidden[dataset._indices.column(0).to_numpy()] = False

    def lengths(name: str) -> np.ndarray:
        chunks = dataset.data.column(name).chunks
        return np.concatenate([chunk.value_lengths().to_numpy() for chunk in chunks])[hidden]

    answers = np.maximum(lengths(form.chosen), lengths(form.rejected))
    totals = answers + (lengths(form.prompt) if form.prompt else 0)
    if not totals.size or totals.min() <= form.limit:
        return found
    longest = max(found.longest or 0, int(totals.max()))
    return dataclasses.replace(found, dropped=totals.size, longest=longest)
