"""Write a row a second time, as it will be served."""

import dataclasses
import itertools
from collections.abc import Collection, Sequence

from trainlab.facts.chat import ServedRow
from trainlab.facts.data import Token
from trainlab.probes import text
from trainlab.probes.chat import stored
from trainlab.probes.chat.answers import text_end, written
from trainlab.probes.chat.rows import Row, shared_length
from trainlab.probes.chat.template import Message, Template, message, render
from trainlab.probes.chat.turns import Format

_EXAMPLES = 3


def served_rows(format_: Format, split: str, differing: Collection[int]) -> tuple[ServedRow, ...]:
    """A few. The rows with these numbers come first, and then those that are cut."""
    rows = sorted(format_.rows, key=lambda x: (x.number not in differing, not format_.is_cut(x)))
    found = (_served_row(format_, split, row, not differing) for row in rows)
    return tuple(itertools.islice(filter(None, found), _EXAMPLES))


def _served_row(format_: Format, split: str, row: Row, agrees: bool) -> ServedRow | None:
    """None if the row has no answer that can be told from its prompt."""
    if (parts := _through_template(format_, row, agrees) or _as_text(format_, row)) is None:
        return None
    prompt, answer = parts
    answer = [*answer, *([] if format_.end is None else [format_.end])]
    served = _tokens(format_, [*prompt, *answer], [False] * len(prompt) + [True] * len(answer))
    counted = [format_.is_target and row.counted[0], *row.counted[1:]]
    return ServedRow(split, row.number, _tokens(format_, row.ids, counted), served)


def _tokens(format_: Format, ids: Sequence[int], counted: Sequence[bool]) -> tuple[Token, ...]:
    return tuple(
        dataclasses.replace(token, padding=False, counted=counts)
        for token, counts in zip(text.tokens(format_.speller.tokenizer, ids), counted, strict=True)
    )


def _through_template(
    format_: Format, row: Row, agrees: bool
) -> tuple[list[int], list[int]] | None:
    template, speller = format_.template, format_.speller
    if template is None or format_.is_target:
        return None
    turns = stored.conversation_in(row.columns)
    if not turns or turns[-1]["role"] != "assistant":
        if agrees and (answers := written(format_, row)):
            # Its markers are the template's, and its system turn may be more than can be recovered.
            start, end = answers[-1].start, text_end(format_, row, answers[-1])
            return list(row.ids[:start]), list(row.ids[start:end])
        turns = _recovered(format_, template, row)
    options = stored.template_options(row.columns)
    prompt = render(speller, turns[:-1], prompt=True, **options) if len(turns) > 1 else None
    if prompt is None:
        return None
    ids, whole = speller.encode(prompt), speller.encode(render(speller, turns, **options) or "")
    if shared_length(ids, whole) < len(ids):
        return ids, speller.encode(str(turns[-1]["content"]))
    ends = (x for x in range(len(ids), len(whole)) if whole[x] in format_.end_tokens)
    return ids, whole[len(ids) : next(ends, None)]


def _as_text(format_: Format, row: Row) -> tuple[list[int], list[int]] | None:
    if not (answers := written(format_, row)):
        return None
    speller, answer = format_.speller, answers[-1]
    start = speller.tokenizer.bos_token_id
    own = row.ids[answer.start : text_end(format_, row, answer)]
    if format_.is_target:
        return [], list(own)
    opening = [x for x in speller.encode("a", framed=True)[:1] if x == start]
    prompt = [x for x in row.ids[: answer.start] if x != start or x in format_.end_tokens]
    return opening + prompt, [x for x in own if x != start]


def _recovered(format_: Format, template: Template, row: Row) -> list[Message]:
    """The conversation that the row's tokens spell."""
    users = row.find(template.user_header)
    turns = _system_turn(format_, template, row, users[0].start) if users else []
    place = 0
    for answer in written(format_, row):
        start = max([place, *(x.end for x in users if x.end <= answer.header.start)])
        closes = (x.start for x in row.find(template.user_close) if start <= x.start)
        question = _words(format_, row, start, min(next(closes, len(row)), answer.header.start))
        place = text_end(format_, row, answer)
        turns += [
            message("user", question),
            message("assistant", _words(format_, row, answer.start, place)),
        ]
    return turns


def _system_turn(format_: Format, template: Template, row: Row, end: int) -> list[Message]:
    """What stands before the first question, within the template's markers for it."""
    if row.letters_in(0, end).endswith(template.opening or " "):
        return []
    opened = [x.end for x in row.find(template.system_header) if x.end <= end]
    closed = [x.start for x in row.find(template.system_close) if x.end <= end]
    words = _words(format_, row, min(opened, default=0), max(closed, default=end))
    return [message("system", words)] if words else []


def _words(format_: Format, row: Row, start: int, end: int) -> str:
    """Without the start token, and without the markers of a format that was written by hand."""
    framing = {*format_.end_tokens, format_.speller.tokenizer.bos_token_id}
    words = format_.speller.decode(x for x in row.ids[start:end] if x not in framing)
    for marker in format_.markers if format_.form == "prompted" else ():
        words = words.replace(marker, "")
    return words.strip()
