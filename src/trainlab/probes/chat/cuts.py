"""Measure what a limit on the length costs: on whole Arrow columns, or else on the sample."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from trainlab.facts.chat import Cuts
from trainlab.inspection.blocks import is_plain_arrow
from trainlab.probes.chat import stored
from trainlab.probes.chat.answers import written
from trainlab.probes.chat.rows import Row
from trainlab.probes.chat.template import render
from trainlab.probes.chat.turns import Format

_MOST_EXAMINED = 48
_MOST_MEASURED = 12  # of the rows with the most text


class Lengths(NamedTuple):
    """Of every row in a dataset's table, and for packed rows of every conversation."""

    owners: np.ndarray  # the row of the table that holds each
    tokens: np.ndarray


def stored_lengths(dataset: Any, ids: str, format_: Format) -> Lengths | None:
    """None unless the stored columns give the lengths that the sampled rows have when collated."""
    if not is_plain_arrow(dataset) or ids not in dataset.column_names:
        return None
    table = dataset.data.table
    owners = np.arange(table.num_rows)
    if (packed := format_.preparation.lengths_column) in table.column_names:
        tokens = np.concatenate([x.flatten().to_numpy() for x in table[packed].chunks])
        return Lengths(np.repeat(owners, _lengths(table[packed])), tokens)
    sampled = stored.places_in_table(dataset)[[row.number for row in format_.rows]]
    collated = list(map(len, format_.rows))
    tokens = _lengths(table[ids])
    if tokens[sampled].tolist() != collated and "attention_mask" in table.column_names:
        tokens = np.concatenate([_sums(chunk) for chunk in table["attention_mask"].chunks])
    return Lengths(owners, tokens) if tokens[sampled].tolist() == collated else None


def measure(
    format_: Format,
    dataset: Any,
    lengths: Lengths | None,
    collate: Callable[[list[int]], Sequence[Row]],
) -> Cuts | None:
    """`collate` gives the rows of the dataset that have these numbers."""
    if (limit := format_.limit) is None:
        return None
    if lengths is None:
        cut = _cut_among(format_, format_.rows)
        sizes = [_full_length(format_, row.columns) for row in cut[:_MOST_MEASURED]]
        return _cuts(
            format_,
            limit,
            cut,
            sizes,
            rows=len(format_.rows),
            whole=False,
            cut=len(cut),
            is_exact=True,
            dropped=0,
        )
    places = stored.places_in_table(dataset)
    is_kept, is_full = np.isin(lengths.owners, places), lengths.tokens == limit
    dropped = int((is_full & ~is_kept).sum()) if format_.preparation.drops else 0
    full = np.flatnonzero(np.isin(places, lengths.owners[is_full]))
    chosen = full[np.linspace(0, len(full) - 1, min(len(full), _MOST_EXAMINED), dtype=int)]
    examined = [row for row in collate(chosen.tolist()) if len(row) == limit]
    cut = _cut_among(format_, examined)
    count = round(len(full) * len(cut) / len(examined)) if examined else 0
    table = stored.text_table(dataset)
    candidates = lengths.owners[is_full & (is_kept | bool(dropped))]
    if table.num_columns and (cut or dropped):
        largest = candidates[np.argsort(-stored.text_sizes(table)[candidates])[:_MOST_MEASURED]]
        sizes = [_full_length(format_, x) for x in stored.rows_at(table, largest.tolist())]
    else:
        sizes = []
    rows = int(is_kept.sum()) + dropped
    return _cuts(
        format_,
        limit,
        cut,
        sizes,
        rows=rows,
        whole=True,
        cut=count,
        is_exact=len(chosen) == len(full),
        dropped=dropped,
    )


def _cuts(
    format_: Format, limit: int, examined: Sequence[Row], sizes: Sequence[int], /, **counts: Any
) -> Cuts:
    answered = [row for row in examined if _has_answer(format_, row)]
    longest = max(sizes, default=0)
    return Cuts(
        limit,
        examined=len(examined),
        no_answer=len(examined) - len(answered),
        no_end=sum(not _ends_an_answer(format_, row) for row in answered),
        no_start=sum(map(format_.lost_start, answered)),
        needed=longest if longest > limit else None,
        **counts,
    )


def _cut_among(format_: Format, rows: Sequence[Row]) -> list[Row]:
    return [row for row in rows if format_.lost_end(row) or format_.lost_start(row)]


def _has_answer(format_: Format, row: Row) -> bool:
    if format_.lost_start(row):
        return any(row.counted)
    return any(any(row.counted[x.start : x.end]) for x in written(format_, row))


def _ends_an_answer(format_: Format, row: Row) -> bool:
    """In a row that lost its end, the last answer is the one that is cut."""
    answers = [x for x in format_.answers(row) if x.end < len(row)]
    places = (x for answer in answers for x in range(answer.start, answer.end))
    is_taught = any(row.counted[x] and row.ids[x] in format_.end_tokens for x in places)
    return is_taught or not format_.lost_end(row)


def _full_length(format_: Format, columns: Mapping[str, Any]) -> int:
    """The tokens of a row's stored conversation, or of its texts. 0 if it has neither."""
    speller = format_.speller
    if turns := stored.conversation_in(columns):
        return len(speller.encode(render(speller, turns, **stored.template_options(columns)) or ""))
    texts = {name: x for name, x in stored.texts_in(columns).items() if name in _sources(format_)}
    return _length_of(format_, texts) + _overhead(format_) if texts else 0


def _sources(format_: Format) -> set[str]:
    """The columns whose text the sampled rows begin to spell."""
    return {
        name
        for row in format_.rows[:_MOST_MEASURED]
        for name, text in stored.texts_in(row.columns).items()
        if format_.speller.spell(text[:20]) in row.letters
    }


def _length_of(format_: Format, texts: Mapping[str, str]) -> int:
    """One column may hold the others, formatted."""
    outer = [x for x in set(texts.values()) if not any(x in y != x for y in texts.values())]
    return sum(len(format_.speller.encode(text)) for text in outer)


def _overhead(format_: Format) -> int:
    """The tokens that a whole row has beyond those of its texts: markers, and a start and an end."""
    whole = [row for row in format_.rows if len(row) != format_.limit][:_MOST_MEASURED]
    sources = _sources(format_)
    extra = (
        len(row)
        - _length_of(
            format_,
            {name: row.columns[name] for name in sources & stored.texts_in(row.columns).keys()},
        )
        for row in whole
    )
    return max(extra, default=2)


def _lengths(column: Any) -> np.ndarray:
    return np.concatenate([x.value_lengths().fill_null(0).to_numpy() for x in column.chunks])


def _sums(lists: Any) -> np.ndarray:
    totals = np.append(0, np.cumsum(lists.flatten().to_numpy() != 0))
    return np.diff(totals[np.append(0, np.cumsum(lists.value_lengths().to_numpy()))])
