"""The Batch view: what the model is really handed, token by token, and what was dropped."""

from collections.abc import Sequence

import numpy as np
from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.facts.data import BatchText, Token
from trainlab.facts.trace import Array
from trainlab.views.templating import fill, hint

_MOST_ROWS = 16
_MOST_FIELDS = 3
_MOST_TOKENS = 2_000  # in one view


def picture(facts: Facts) -> Markup:
    """The dry run's batch. Its text is not among the facts, so this has only its fields."""
    if not facts.dry_runs:
        return hint("Pass trainer=, or model= and data=, to see a batch as the model receives it.")
    run = next((each for each in facts.dry_runs if not each.trace.sound), facts.dry_runs[0])
    uncollated = () if run.batch else tuple(zip(run.rows, run.raw[:_MOST_ROWS], strict=False))
    return (
        _fields(run.split, run.rows, tuple(run.batch.values()))
        + fill("uncollated", rows=uncollated)
        + dropped(facts, run.split)
    )


def collated(batch: BatchText) -> Markup:
    sequences = dict(list(batch.sequences.items())[:_MOST_FIELDS])
    shown = {field: rows[:_MOST_ROWS] for field, rows in sequences.items()}
    room = _MOST_TOKENS // max(1, sum(map(len, shown.values())))
    every = [token for rows in shown.values() for row in rows for token in row]
    return _fields(batch.split, batch.rows, batch.fields) + fill(
        "sequences",
        batch=batch,
        shown={field: [_excerpt(row, room) for row in rows] for field, rows in shown.items()},
        labelled=any(token.label is not None for token in every),
        masked=any(token.attended is not None for token in every),
    )


def dropped(facts: Facts, split: str) -> Markup:
    columns = next((data.dropped for data in facts.data if data.name == split), {})
    return fill("dropped", columns=columns, preview=_preview)


def tokens(row: Sequence[Token], *, with_ids: bool = False, caption: str = "") -> Markup:
    """One row or one text. A long one is cut down to its ends and the first id with no row."""
    return fill("tokens", excerpt=_excerpt(row, 120), with_ids=with_ids, caption=caption)


def _fields(split: str, rows: Sequence[int], fields: Sequence[Array]) -> Markup:
    return fill("fields", split=split, rows=rows, fields=fields, preview=_preview)


def _excerpt(row: Sequence[Token], room: int) -> list[Token | int]:
    """About `room` tokens, with the number left out standing in each gap."""
    if len(row) <= room:
        return list(row)
    # Where a row first goes wrong, or turns to padding, is what the reader came to see.
    turn = next((at for at, token in enumerate(row) if not token.fits), None)
    if turn is None:
        turn = next((at for at, token in enumerate(row) if token.padding != row[0].padding), 0)
    third = max(1, room // 3)
    around = range(max(0, turn - third // 2), min(len(row), turn + third // 2 + 1))
    excerpt: list[Token | int] = []
    following = 0
    for at in sorted({*range(third), *around, *range(len(row) - third, len(row))}):
        if at > following:
            excerpt.append(at - following)
        excerpt.append(row[at])
        following = at + 1
    return excerpt


def _preview(array: Array) -> str:
    if array.values is None:
        return ""
    first = np.asarray(array.values).ravel()[:9].tolist()
    words = [f"{value:.3g}" if isinstance(value, float) else repr(value) for value in first]
    return " ".join(words[:8]) + (" …" if len(words) > 8 else "")
