"""Describe one split from its reading."""

import collections
from collections.abc import Sequence

import numpy as np

from trainlab.adapters.splits import Split
from trainlab.facts.contents import Classes, Repeats, SplitContents, Text, Values
from trainlab.facts.setup import Tokenizer
from trainlab.probes.contents.leaks import leak_in, tables_beside_target
from trainlab.probes.contents.reading import Reading
from trainlab.probes.contents.rescaling import Alterations
from trainlab.probes.contents.roles import Roles, is_picture, list_holding

MOST_LISTED = 1000  # rows

_WIDEST_TABLE = 512
_PLACES_FOR_BITS = 64
_LINES_FOR_QUARTILES = 4096


def summarise(
    split: Split, reading: Reading, roles: Roles, tokenizer: Tokenizer | None, altered: Alterations
) -> SplitContents:
    def column(name: str | None) -> list[np.ndarray]:
        return [row[name] for row in reading.sample if name and name in row]

    def as_given(name: str) -> list[np.ndarray]:
        if rescale := altered.get(name):
            return [rescale(row) for row in column(name)]
        return [] if name in (*altered, *map(list_holding, altered)) else column(name)

    measured = (_values(x, as_given(x)) for x in roles.inputs if x not in roles.texts)
    target = column(roles.target)
    tables = tables_beside_target(reading.sample, roles)
    is_in_order = split.size_known and not (split.shuffled or split.sampled)
    return SplitContents(
        split.name,
        split.training,
        split.variable,
        reading.total if split.sampled_all else None,
        reading.rows,
        len(reading.sample),
        roles.inputs,
        _repeats(reading, roles),
        sum(_bits(column(name)) for name in roles.inputs),
        values=tuple(filter(None, measured)),
        texts=tuple(_text(x, column(x), reading.lengths[x], tokenizer) for x in roles.texts),
        classes=_classes(split, reading, target, roles) if roles.task == "classes" else None,
        target=_values(str(roles.target), target) if roles.task == "regression" else None,
        leak=leak_in(tables, reading.sample, roles),
        is_searched_for_leak=bool(tables),
        batch_size=split.batch_size if is_in_order else None,
    )


def _values(name: str, rows: Sequence[np.ndarray]) -> Values | None:
    if not rows or not all(row.size and np.isfinite(row).all() for row in rows):
        return None
    shape = rows[0].shape
    if is_picture(shape) and all(row.ndim == 3 and len(row) == shape[0] for row in rows):
        tables = [row.reshape(shape[0], -1).T for row in rows]
    elif 0 < len(shape) <= 2 and all(row.shape[-1:] == shape[-1:] for row in rows):
        tables = [row.reshape(-1, shape[-1] if shape[-1] <= _WIDEST_TABLE else 1) for row in rows]
    else:
        tables = [row.reshape(-1, 1) for row in rows]
    table = np.concatenate(tables)
    lows, highs = table.min(0).astype(float), table.max(0).astype(float)
    means, spreads = table.mean(0, dtype=float), table.std(0, dtype=float)
    drifts = _drifts(np.array([each.mean(0, dtype=float) for each in tables]))
    low, high = float(lows.min()), float(highs.max())
    lines = np.random.default_rng(0).choice(
        len(table), min(len(table), _LINES_FOR_QUARTILES), False
    )
    quartiles = np.quantile(table[lines].astype(float), (0.25, 0.5, 0.75), axis=0)
    widths = highs - lows
    return Values(
        name, shape, low, high, means, spreads, widths, quartiles, is_picture(shape), drifts
    )


def _drifts(means: np.ndarray) -> bool:
    """Whether, in most columns, a row's mean is correlated with the next row's."""
    centred = means - means.mean(0)
    together, alone = (centred[1:] * centred[:-1]).sum(0), (centred**2).sum(0)
    return bool((together > 0.5 * alone).mean() >= 0.5)


def _text(
    name: str, rows: Sequence[np.ndarray], lengths: np.ndarray, tokenizer: Tokenizer | None
) -> Text:
    if tokenizer is None:  # an id that is repeated to a row's end is taken for padding
        rows = [row[: 1 + np.flatnonzero(row != row[-1:]).max(initial=-1)] for row in rows]
    ids = np.concatenate(rows)
    uses = collections.Counter(ids.tolist())
    commonest, count = uses.most_common(1)[0] if uses else (0, 0)
    has_unknown = tokenizer and tokenizer.unknown_id not in (None, tokenizer.eos_id)
    unknown = uses[tokenizer.unknown_id] if tokenizer and has_unknown else None
    firsts = {int(row[0]) for row in rows if len(row)}
    first = firsts.pop() if len(firsts) == 1 else None
    return Text(name, lengths, len(ids), commonest, count, unknown, first)


def _classes(
    split: Split, reading: Reading, sampled: Sequence[np.ndarray], roles: Roles
) -> Classes | None:
    if reading.labels is not None:
        labels, rows = reading.labels, len(reading.labels)
    elif sampled and sampled[0].dtype.kind in "iu":
        labels, rows = np.concatenate([row.ravel() for row in sampled]), len(sampled)
    else:
        return None
    classes, counts = np.unique(labels[labels != roles.ignored], return_counts=True)
    if roles.choices is None and len(classes) > rows / 4:  # rather counts or the rows' own numbers
        return None
    if roles.choices is None and sampled[0].dtype.kind == "f" and classes.max(initial=0) > 1:
        return None  # counts, of which the traced batch had only zeros and ones
    by_class = dict(zip(classes.tolist(), counts.tolist(), strict=True))
    drawn = _shares_drawn(split, reading, roles)
    return Classes(str(roles.target), by_class, rows, reading.labels, roles.choices, drawn)


def _shares_drawn(split: Split, reading: Reading, roles: Roles) -> dict[int, float] | None:
    if reading.labels is None or (frequencies := split.frequencies(reading.rows)) is None:
        return None
    counted = reading.labels != roles.ignored
    classes, places = np.unique(reading.labels[counted], return_inverse=True)
    sums = np.bincount(places, frequencies[counted])
    return dict(zip(classes.tolist(), (sums / (sums.sum() or 1)).tolist(), strict=True))


def _repeats(reading: Reading, roles: Roles) -> Repeats:
    digests = np.sort(reading.digests)
    again = digests[1:][digests[1:] == digests[:-1]]
    distinct, uniform = len(digests) - len(again), reading.has_uniform_batches
    repeated = len(again) + len(np.unique(again))
    if reading.labels is None or uniform or not repeated:
        return Repeats(distinct, repeated, uniform)
    places = np.flatnonzero(np.isin(reading.digests, again) & (reading.labels != roles.ignored))
    places = places[np.lexsort((reading.labels[places], reading.digests[places]))]
    digests, labels = reading.digests[places], reading.labels[places]
    is_clash = (digests[1:] == digests[:-1]) & (labels[1:] != labels[:-1])
    clashes = np.flatnonzero(is_clash)[: MOST_LISTED // 2]
    pairs = reading.rows[places[np.stack([clashes, clashes + 1], 1)]]
    count = int(np.isin(digests, digests[1:][is_clash]).sum())
    return Repeats(distinct, repeated, uniform, tuple(pairs.ravel().tolist()), count)


def _bits(rows: Sequence[np.ndarray]) -> float:
    """The entropies of some places of a row, added up as if they were independent."""
    width = int(np.median([row.size for row in rows]))
    bits = 0.0
    for place in np.unique(np.linspace(0, width - 1, min(width, _PLACES_FOR_BITS), dtype=int)):
        values = [row.flat[place] for row in rows if row.size > place]
        shares = np.unique(values, return_counts=True)[1] / len(values)
        bits -= float(shares @ np.log2(shares))
    return bits
