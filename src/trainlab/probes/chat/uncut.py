"""Work out how long a row was before it was cut, from the text that the dataset still holds."""

from collections.abc import Mapping, Sequence
from typing import Any

from trainlab.probes.chat import stored
from trainlab.probes.chat.template import render
from trainlab.probes.chat.turns import Format

MOST_MEASURED = 12


def longest(format_: Format, candidates: Sequence[Mapping[str, Any]]) -> int:
    """The most tokens that one of these stored rows needs. 0 if they hold no text."""
    speller, sampled = format_.speller, format_.rows[:MOST_MEASURED]
    if any(map(stored.conversation_in, candidates)):
        pairs = ((stored.conversation_in(x), stored.template_options(x)) for x in candidates)
        texts = (render(speller, turns, **options) or "" for turns, options in pairs)
        return max(len(speller.encode(text)) for text in texts)
    texts_of_rows = ((row, stored.texts_in(row.columns)) for row in sampled)
    sources = {name for row, own in texts_of_rows for name, x in own.items() if row.begins(x)}

    def tokens_of_texts(columns: Mapping[str, Any]) -> int:
        """One column may hold the others, formatted."""
        own = {text for name, text in stored.texts_in(columns).items() if name in sources}
        outer = (text for text in own if not any(text in other for other in own - {text}))
        return sum(len(speller.encode(text)) for text in outer)

    # A whole row shows what is added to the texts: markers, a start token and an end token.
    added = (len(x) - tokens_of_texts(x.columns) for x in sampled if len(x) != format_.limit)
    most = max(map(tokens_of_texts, candidates), default=0)
    return most and most + max(added, default=2)
