"""One row as it is trained, beside the same row as it is served."""

import difflib
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from markupsafe import Markup

from trainlab.facts.chat import ServedRow
from trainlab.facts.data import Token
from trainlab.views.templating import fill

_CONTEXT = 24  # tokens that are shown at each end of a long stretch


class Shown(NamedTuple):
    """A token, or else a gap of `skipped` tokens."""

    token: Token | None
    differs: bool = False  # the other side lacks it
    skipped: int = 0


def render(row: ServedRow) -> Markup:
    trained_ids, served_ids = ([token.id for token in side] for side in (row.trained, row.served))
    stretches = difflib.SequenceMatcher(None, trained_ids, served_ids, autojunk=False).get_opcodes()
    trained: list[Shown] = []
    served: list[Shown] = []
    only_trained = only_served = uncounted = 0
    for kind, start, end, served_start, served_end in stretches:
        left, right = row.trained[start:end], row.served[served_start:served_end]
        # A template may put a line break after the token on which generation stops.
        is_past_end = served_start == len(row.served) and all(x.text.isspace() for x in left)
        differs = kind != "equal" and not is_past_end
        if kind == "equal":
            uncounted += sum(y.counted and not x.counted for x, y in zip(left, right, strict=True))
        elif differs:
            only_trained, only_served = only_trained + len(left), only_served + len(right)
        trained += _shortened(left, differs)
        served += _shortened(right, differs)
    counts = {"only_trained": only_trained, "only_served": only_served, "uncounted": uncounted}
    return fill("served", row=row, trained=trained, served=served, **counts)


def _shortened(tokens: Sequence[Token], differs: bool) -> Iterator[Shown]:
    """The ends of a stretch are kept, and so is each place where counting begins or ends."""
    edges = [x for x in range(1, len(tokens)) if tokens[x].counted != tokens[x - 1].counted]
    for start, end in itertools.pairwise([0, *edges, len(tokens)]):
        shown = [Shown(token, differs) for token in tokens[start:end]]
        if len(shown) > 3 * _CONTEXT:
            shown[_CONTEXT:-_CONTEXT] = [Shown(None, skipped=len(shown) - 2 * _CONTEXT)]
        yield from shown
