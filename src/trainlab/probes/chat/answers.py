"""Compare a row's answers with what the model must write: they count, and end in a stop token.

Each function returns the differences, or None if this row cannot tell.
"""

from trainlab.facts.chat import Difference
from trainlab.probes.chat.rows import Row
from trainlab.probes.chat.turns import Answer, Format

_SHOWN = 6  # tokens
_MOST_MISCOUNTED = 4  # tokens. In no template, a longer masked stretch may be part of the prompt


def text_end(format_: Format, row: Row, answer: Answer) -> int:
    """The place of the token that closes the answer, or else where the answer breaks off."""
    places = range(answer.start, answer.end)
    return next((x for x in places if row.ids[x] in format_.end_tokens), answer.end)


def written(format_: Format, row: Row) -> list[Answer]:
    """The answers that have some text."""
    return [x for x in format_.answers(row) if text_end(format_, row, x) > x.start]


def in_mask(format_: Format, row: Row) -> list[Difference] | None:
    if format_.form not in ("template", "prompted") or format_.are_blocks or not any(row.counted):
        return None
    if format_.form == "prompted":
        return _in_mask_of_prompted(format_, row)
    if not (answers := written(format_, row)):
        return None
    answer = answers[-1]
    end = text_end(format_, row, answer)
    if not any(row.counted[answer.start : end]):
        if format_.lost_end(row):
            return None
        return [
            Difference("answer masked", row.text(answer.start, min(end, answer.start + _SHOWN)))
        ]
    return _late(row, answer.start) or _early(format_, row, answer)


def in_end(format_: Format, row: Row) -> list[Difference] | None:
    answers = written(format_, row)
    if format_.form == "plain" or format_.stops_on_strings or not answers:
        return None
    template = format_.template if format_.form == "template" else None
    inner_close = format_.speller.encode(template.inner_close) if template else []
    # Some templates close only the last answer with a stop token.
    judged = answers if any(id_ in format_.stops for id_ in inner_close) else answers[-1:]
    if judged[-1].end == len(row) and (format_.lost_end(row) or format_.are_blocks):
        judged = judged[:-1]
    judged = [x for x in judged if any(row.counted[x.start : x.end])]
    if not judged or not format_.end_tokens:
        return None
    found = (_ending(format_, row, answer) for answer in judged)
    return list(filter(None, found))[:1]


def _ending(format_: Format, row: Row, answer: Answer) -> Difference | None:
    places = range(answer.start, answer.end)
    stops = [x for x in places if row.ids[x] in format_.stops]
    if any(row.counted[x] for x in stops):
        return None
    speller, is_inner = format_.speller, answer.end < len(row)
    last = max(
        (x for x in places if row.counted[x] and speller.piece(row.ids[x])), default=answer.start
    )
    place = min(text_end(format_, row, answer), last)
    closes = row.ids[place] in format_.end_tokens or (
        speller.is_marker(row.ids[place]) and not is_inner
    )
    if closes and not stops:
        return Difference("end no stop", row.text(place, place + 1), token=row.ids[place])
    if stops:
        masked = row.text(last + 1, stops[0] + 1)
        return Difference("end masked", masked, token=row.ids[stops[0]], inner=is_inner)
    ending = row.text(max(answer.start, answer.end - 2 * _SHOWN), answer.end)
    return Difference("end missing", ending, inner=is_inner)


def _in_mask_of_prompted(format_: Format, row: Row) -> list[Difference] | None:
    header = format_.announced(row)
    last = max(place for place, counts in enumerate(row.counted) if counts)
    rest = [id_ for id_ in row.ids[last + 1 :] if id_ not in format_.speller.special]
    if all(row.counted[1 : last + 1]) and len(rest) > 1 and (header is None or last <= header.end):
        return [Difference("answer masked", row.text(last + 1, last + 1 + _SHOWN))]
    if header is None:
        return None
    start = row.after_blanks(header.end)
    is_near = any(row.counted[start : start + _MOST_MISCOUNTED + 1])
    late = _late(row, start) if is_near else []
    return [each for each in late if "\n" not in each.trained]


def _late(row: Row, start: int) -> list[Difference]:
    first = list(row.counted).index(True, start)
    masked = row.letters_in(start, first)
    # A block of thoughts, or a label such as `Answer:`, may be given to the model on purpose.
    if not masked or masked.endswith((">", ":")):
        return []
    return [Difference("mask late", row.text(start, first))]


def _early(format_: Format, row: Row, answer: Answer) -> list[Difference]:
    """The answer's own header may count. It is a fault if the count begins within the question."""
    assert format_.template is not None
    masked = [x for x in range(answer.header.start) if not row.counted[x]]
    questions = [x for x in row.find(format_.template.user_header) if x.end <= answer.header.start]
    if not (masked and questions and all(row.counted[answer.header.start : answer.start])):
        return []
    counted = row.letters_in(masked[-1] + 1, answer.header.start)
    is_within = masked[-1] >= row.after_blanks(questions[-1].end)
    if is_within and len(counted) > len(format_.template.user_close):
        return [Difference("mask early", row.text(masked[-1] + 1, answer.header.end))]
    return []
