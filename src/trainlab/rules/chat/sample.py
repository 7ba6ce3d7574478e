"""What the rules of this family share: the sampled rows that differ, and how to count them."""

from collections.abc import Callable, Iterator

from trainlab.facts import Facts
from trainlab.facts.chat import Aspect, Chat, Kind, Tally
from trainlab.finding import Severity

_HARMFUL_SHARE = 0.2  # fewer rows than this are the data's noise, and no fault of the code


def compared(aspect: Aspect) -> Callable[[Facts], object]:
    return lambda facts: facts.chat and facts.chat.compared.get(aspect)


def differing(facts: Facts, *kinds: Kind) -> Iterator[tuple[Chat, Tally]]:
    """The commonest of these differences, if any row has one."""
    if chat := facts.chat:
        found = [chat.differences[kind] for kind in kinds if kind in chat.differences]
        if found:
            yield chat, max(found, key=lambda tally: tally.count)


def severity(tally: Tally) -> Severity:
    return "warning" if tally.share >= _HARMFUL_SHARE else "note"


def in_sample(chat: Chat, tally: Tally) -> str:
    """`That is so in 12 of 48 sampled train rows, such as row 3.`"""
    noun = f"conversations in the {chat.split} rows" if chat.packed else f"{chat.split} rows"
    share = "all" if tally.count == tally.among > 1 else f"{tally.count:,} of"
    rows = f"{share} {tally.among:,} {'' if chat.whole else 'sampled '}{noun}"
    return f"That is so in {rows}, such as row {tally.row:,}."
