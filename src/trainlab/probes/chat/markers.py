"""Find the markers of a format that was written by hand, such as `### Response:`."""

import collections
import re
from collections.abc import Iterable, Sequence

NEARLY_ALL = 0.9
FEWEST_TEXTS = 4

# `Answer:`, `### Response`, `[/INST]`, `<|bot|>`, `=>`
_MARKER = re.compile(
    r"(?:#+ ?)?\b[^\W\d]{1,30} ?:(?!\S)|#{2,} ?\w+|\[/?[A-Z_]+\]|<[^<>\s/]{1,30}>|[=-]>"
)


def shared_markers(texts: Iterable[str]) -> tuple[str, ...]:
    """Those that nearly every text has, in order, if the last follows a prompt of its own.

    Prose and code have such words too. A format's markers stand once in a text, or in a dialogue
    as often as another of them.
    """
    distinct = list(dict.fromkeys(texts))
    if len(distinct) < FEWEST_TEXTS:
        return ()
    counts = [collections.Counter(_MARKER.findall(text)) for text in distinct]
    seen = dict.fromkeys(marker for each in counts for marker in each)
    common = [x for x in seen if nearly_all([x in each for each in counts])]

    def is_regular(marker: str) -> bool:
        partners = (other for other in common if other != marker)
        is_paired = any(nearly_all([x[marker] == x[other] for x in counts]) for other in partners)
        return is_paired or nearly_all([x[marker] == 1 for x in counts])

    markers = tuple(filter(is_regular, common))
    prompts = {text.rpartition(markers[-1])[0] for text in distinct if markers}
    return markers if len(prompts) > 1 else ()


def nearly_all(truths: Sequence[bool]) -> bool:
    return sum(truths) >= NEARLY_ALL * len(truths)
