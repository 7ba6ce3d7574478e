"""Chosen and rejected answers differ when the loss gets them, and are in one order."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import Pairs, Rows
from trainlab.finding import Finding, Severity
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, percent

PAIRS_TRUNCATED = Code("pairs-truncated")
PAIRS_IDENTICAL = Code("pairs-identical")
PAIRS_REVERSED = Code("pairs-reversed")

# Public preference sets have about one pair in a hundred that is tied, and up to one in ten
# that is longer than a usual limit.
_MANY_TIED, _MANY_LOST, _WORTH_A_NOTE = 0.1, 0.2, 0.02


def _pairs(facts: Facts) -> Pairs | None:
    return facts.objective.pairs if facts.objective else None


def _share(rows: Rows, pairs: Pairs) -> str:
    """`3 of 12 pairs (25%)`."""
    among = f"{'' if pairs.whole else 'the first '}{counted(pairs.read, 'pair')}"
    return f"{len(rows):,} of {among} ({percent(len(rows) / pairs.read)})"


def _severity(share: float, many: float) -> Severity | None:
    if share >= many:
        return "error" if share == 1 else "warning"
    return "note" if share >= _WORTH_A_NOTE else None


@rule("chosen and rejected still differ after truncation", needs=_pairs)
def truncation(facts: Facts) -> Iterator[Finding]:
    if (pairs := _pairs(facts)) is None or pairs.limit is None:
        return
    losses = list(_losses(pairs))
    if worst := next((x for x in losses if x[0] != "note"), next(iter(losses), None)):
        severity, effect, reason = worst
        cause = (
            f"max_length={pairs.limit}"
            if pairs.longest
            else f"truncation at {pairs.limit:,} tokens"
        )
        others = (f"It also {other}." for _, other, _ in losses if other != effect)
        fix = _raise_limit(facts, pairs)
        yield finding(severity, PAIRS_TRUNCATED, f"{cause} {effect}", reason, *others, fix=fix)


def _losses(pairs: Pairs) -> Iterator[tuple[Severity, str, str]]:
    """Each thing that the limit does to the pairs, and why that matters."""
    total, tied = pairs.read + pairs.dropped, pairs.identical_once_cut
    if severity := _severity(len(tied) / pairs.read, _MANY_TIED):
        yield (
            severity,
            f"cuts chosen and rejected to identical tokens in {_share(tied, pairs)}",
            f"What differs is truncated, first in row {tied[0]:,}. Such a pair gives no gradient.",
        )
    if severity := _severity(pairs.dropped / total, _MANY_LOST):
        yield (
            severity,
            f"drops {pairs.dropped:,} of {total:,} pairs ({percent(pairs.dropped / total)})",
            "The trainer filtered them out as too long when it was made, so only the short ones "
            "are trained on.",
        )
    if _severity(share := len(pairs.promptless) / pairs.read, _MANY_LOST):
        yield (
            "warning" if share >= _MANY_LOST else "note",
            f"cuts the whole prompt away in {_share(pairs.promptless, pairs)}",
            "With truncation_mode='keep_end', these answers are judged without their question.",
        )
    if len(pairs.cut) / pairs.read >= _MANY_LOST:
        yield (
            "note",
            f"cuts the end off an answer in {_share(pairs.cut, pairs)}",
            "The two still differ, but only their beginnings are compared.",
        )


def _raise_limit(facts: Facts, pairs: Pairs) -> Edit:
    if pairs.longest is None:
        return Edit("Raise max_length where the pairs are tokenized, or drop the longer pairs.")
    advice = f"max_length={pairs.longest} keeps every pair whole."
    positions = facts.model.max_positions if facts.model else None
    if positions and pairs.longest > positions:
        return Edit(f"{advice} The model has {positions:,} positions, so shorten the prompts.")
    if pairs.dropped or pairs.setting is None:
        return Edit(f"{advice} Make the trainer again with it.")
    code = f"{pairs.setting} = {facts.names.trainer}.args.max_length = {pairs.longest}"
    return Edit(f"{advice} Longer rows take more memory.", code)


@rule("chosen and rejected are different answers", needs=_pairs)
def ties(facts: Facts) -> Iterator[Finding]:
    pairs = _pairs(facts)
    if pairs and (severity := _severity(len(pairs.identical) / pairs.read, _MANY_TIED)):
        yield finding(
            severity,
            PAIRS_IDENTICAL,
            f"chosen and rejected are identical in {_share(pairs.identical, pairs)}",
            f"They are the same tokens before any truncation, first in row {pairs.identical[0]:,}. "
            "Such a pair gives no gradient.",
            "Either both are made from one answer, or the chat template leaves the answers out, "
            "as it may for a role that it does not know.",
            fix=Edit("Mend the code that builds the two columns, or filter out the tied pairs."),
        )


@rule("no pair contradicts another, or its own scores", needs=_pairs)
def order(facts: Facts) -> Iterator[Finding]:
    if (pairs := _pairs(facts)) is None:
        return
    if severity := _severity(len(pairs.reversed) / pairs.read, _MANY_LOST):
        yield finding(
            severity,
            PAIRS_REVERSED,
            f"{_share(pairs.reversed, pairs)} also occur with chosen and rejected swapped",
            f"The first is row {pairs.reversed[0]:,}. The two orders contradict each other, so "
            "their gradients cancel.",
            fix=Edit("Keep each pair once, with the preferred answer as chosen."),
        )
    elif len(pairs.outscored) / pairs.read >= 2 * _MANY_LOST:
        chosen, rejected = pairs.score_columns
        yield finding(
            "warning",
            PAIRS_REVERSED,
            f"chosen and rejected may be swapped: {rejected} is above {chosen} in "
            f"{_share(pairs.outscored, pairs)}",
            f"The first is row {pairs.outscored[0]:,}. If a higher score is better, these pairs "
            "teach the model to prefer the worse answer.",
            fix=Edit("Make the answer with the better score the chosen one."),
        )
