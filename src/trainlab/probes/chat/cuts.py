"""Measure what a limit on the length costs: on whole Arrow columns, or else on the sample."""

import collections
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from trainlab.facts.chat import Cuts, Loss
from trainlab.inspection.blocks import is_plain_arrow
from trainlab.probes.chat import stored, uncut
from trainlab.probes.chat.answers import written
from trainlab.probes.chat.rows import Row
from trainlab.probes.chat.turns import Format

Collate: TypeAlias = Callable[[list[int]], Sequence[Row]]  # the dataset's rows with these numbers

_MOST_EXAMINED = 48


class _Lengths(NamedTuple):
    """Of every row in a dataset's table, and for packed rows of every conversation."""

    owners: np.ndarray  # the row of the table that holds each
    tokens: np.ndarray


def measure(format_: Format, dataset: Any, ids: str, collate: Collate) -> Cuts | None:
    """None if no limit is known."""
    if (limit := format_.limit) is None:
        return None
    if (lengths := _stored_lengths(format_, dataset, ids)) is None:
        cut = [row for row in format_.rows if format_.is_cut(row)]
        needed = _needed(format_, limit, [row.columns for row in cut[: uncut.MOST_MEASURED]])
        return Cuts(limit, len(format_.rows), len(cut), _losses(format_, cut), needed)
    if lengths.tokens.max() > limit:
        return None
    places = stored.places_in_table(dataset)
    is_kept, is_full = np.isin(lengths.owners, places), lengths.tokens == limit
    if not format_.preparation.drops:  # what is left out, the user has filtered
        is_full &= is_kept
    dropped = int((is_full & ~is_kept).sum())
    # A row may be as long as the limit and still be whole, so some are collated to tell.
    full = np.flatnonzero(np.isin(places, lengths.owners[is_full]))
    chosen = full[np.linspace(0, len(full) - 1, min(len(full), _MOST_EXAMINED), dtype=int)]
    examined = [row for row in collate(chosen.tolist()) if len(row) == limit]
    cut = [row for row in examined if format_.is_cut(row)]
    count = round(len(full) * len(cut) / len(examined)) if examined else 0
    rows = int(is_kept.sum()) + dropped
    cuts = Cuts(limit, rows, count, _losses(format_, cut), None, dropped, whole=True)
    largest = stored.largest_rows(dataset, lengths.owners[is_full], uncut.MOST_MEASURED)
    needed = _needed(format_, limit, largest)
    return dataclasses.replace(cuts, needed=needed, estimated=len(chosen) < len(full))


def _needed(format_: Format, limit: int, candidates: Sequence[Mapping[str, Any]]) -> int | None:
    longest = uncut.longest(format_, candidates) if candidates else 0
    return longest if longest > limit else None


def _losses(format_: Format, rows: Sequence[Row]) -> Mapping[Loss, int]:
    return dict(collections.Counter(_loss_of(format_, row) for row in rows).most_common())


def _loss_of(format_: Format, row: Row) -> Loss:
    if format_.lost_start(row):
        return "start"
    answers = [x for x in written(format_, row) if any(row.counted[x.start : x.end])]
    if not answers:
        return "answer"
    whole = (
        x for answer in answers if answer.end < len(row) for x in range(answer.start, answer.end)
    )
    if any(row.counted[x] and row.ids[x] in format_.end_tokens for x in whole):
        return "later turns"
    return "last words" if row.ids[-1] in format_.end_tokens else "ending"


def _stored_lengths(format_: Format, dataset: Any, ids: str) -> _Lengths | None:
    """None unless the stored columns give the lengths that the sampled rows have when collated."""
    if not is_plain_arrow(dataset) or ids not in dataset.column_names or not len(dataset.data):
        return None
    table = dataset.data.table
    owners = np.arange(table.num_rows)
    if (packed := format_.preparation.lengths_column) in table.column_names:
        tokens = np.concatenate([x.flatten().to_numpy() for x in table[packed].chunks])
        return _Lengths(np.repeat(owners, stored.list_lengths(table[packed])), tokens)
    if not stored.is_list(table[ids].type):
        return None
    sampled = stored.places_in_table(dataset)[[row.number for row in format_.rows]]
    collated = list(map(len, format_.rows))
    tokens = stored.list_lengths(table[ids])
    if tokens[sampled].tolist() != collated and "attention_mask" in table.column_names:
        tokens = stored.list_sums(table["attention_mask"])
    return _Lengths(owners, tokens) if tokens[sampled].tolist() == collated else None
