"""The Batch view: what the model is really handed, token by token, and what was dropped."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.facts.data import BatchText, Token
from trainlab.facts.trace import Array, DryRun
from trainlab.views.templating import fill, hint

_MOST_ROWS = 16
_MOST_FIELDS = 3
_MOST_TOKENS = 2_000  # in one view
_LONGEST_REPEAT = 3  # that is written out


class _Stretch(NamedTuple):
    """A token and how often it stands in a row or, with no token, how many are left out."""

    token: Token | None
    length: int


def picture(facts: Facts) -> Markup:
    """The dry run's batch. Its text is not among the facts, so this has only its fields."""
    if not facts.dry_runs:
        return hint("Pass trainer=, or model= and data=, to see a batch as the model receives it.")
    run = telling(facts.dry_runs)
    fields = _fields(run.split, run.rows, tuple(run.batch.values()))
    return fields + uncollated(run) + dropped(facts, run.split)


def telling(runs: Sequence[DryRun]) -> DryRun:
    """The first batch that went wrong, or else the first."""
    return next((run for run in runs if not run.trace.sound), runs[0])


def uncollated(run: DryRun) -> Markup:
    """Rows that could not be made into a batch, those of one shape taken together."""
    alike: dict[tuple[str, ...], list[int]] = {}
    for place, row in enumerate(() if run.batch else run.raw):
        alike.setdefault(tuple(map(str, row.values())), []).append(place)
    commonest = sorted(alike.values(), key=len, reverse=True)
    groups = [([run.rows[at] for at in each], run.raw[each[0]]) for each in commonest]
    return fill("uncollated", split=run.split, groups=groups[:_MOST_ROWS])


def collated(batch: BatchText) -> Markup:
    sequences = dict(list(batch.sequences.items())[:_MOST_FIELDS])
    shown = {field: rows[:_MOST_ROWS] for field, rows in sequences.items()}
    room = _MOST_TOKENS // max(1, sum(map(len, shown.values())))
    return _fields(batch.split, batch.rows, batch.fields) + fill(
        "sequences",
        batch=batch,
        shown={field: [_excerpt(row, room) for row in rows] for field, rows in shown.items()},
        marks=_marks({token for rows in shown.values() for row in rows for token in row}),
        per_row=[
            (field.name, list(map(_word, np.ravel(field.values).tolist())))
            for field in batch.fields
            if field.shape == (len(batch.rows),) and field.values is not None
        ][:2],
    )


def dropped(facts: Facts, split: str) -> Markup:
    columns = next((data.dropped for data in facts.data if data.name == split), {})
    return fill("dropped", columns=columns, preview=_preview)


def tokens(row: Sequence[Token], *, with_ids: bool = False, caption: str = "") -> Markup:
    """One row or one text. A long one is cut down to its ends and the first id with no row."""
    return fill("tokens", excerpt=_excerpt(row, 60), with_ids=with_ids, caption=caption)


def _fields(split: str, rows: Sequence[int], fields: Sequence[Array]) -> Markup:
    return fill("fields", split=split, rows=rows, fields=fields, preview=_preview)


def _marks(every: set[Token]) -> dict[str, bool]:
    """Which marks occur, so that the legend explains no other."""
    return {
        "counted": any(token.counted for token in every),
        "relabelled": any(token.counted and token.label != token.id for token in every),
        "uncounted": any(token.label is not None and not token.counted for token in every),
        "padding": any(token.padding for token in every),
        "masked": any(token.attended is False for token in every),
        "unfit": any(not token.fits for token in every),
    }


def _excerpt(row: Sequence[Token], room: int) -> list[_Stretch]:
    """About `room` stretches: the row's ends, and where it first goes wrong or turns to padding."""
    whole: list[_Stretch] = []
    for token, repeats in itertools.groupby(row):
        times = len(list(repeats))
        whole += (
            [_Stretch(token, times)] if times > _LONGEST_REPEAT else [_Stretch(token, 1)] * times
        )
    if len(whole) <= room:
        return whole
    firsts = [each.token for each in whole if each.token]
    turn = next((at for at, token in enumerate(firsts) if not token.fits), None)
    if turn is None:
        turn = next((at for at, token in enumerate(firsts) if token.padding != row[0].padding), 0)
    third = max(1, room // 3)
    around = range(max(0, turn - third // 2), min(len(whole), turn + third // 2 + 1))
    excerpt, following = [], 0
    for at in sorted({*range(third), *around, *range(len(whole) - third, len(whole))}):
        if at > following:
            excerpt.append(_Stretch(None, sum(each.length for each in whole[following:at])))
        excerpt.append(whole[at])
        following = at + 1
    return excerpt


def _preview(array: Array) -> str:
    if array.values is None:
        return ""
    words = [_word(value) for value in np.ravel(array.values)[:9].tolist()]
    return " ".join(words[:8]) + (" …" if len(words) > 8 else "")


def _word(value: object) -> str:
    """A float keeps its point: that labels are 1.0 and not 1 may be the fault."""
    return repr(float(f"{value:.3g}") if isinstance(value, float) else value)
