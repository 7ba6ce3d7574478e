"""Learn a chat template's markers, by rendering it around placeholders."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from trainlab.probes.chat.rows import Row, Speller, shared_length

Message: TypeAlias = Mapping[str, Any]

_PLACEHOLDER = "Zqxj"
_OTHER_PLACEHOLDER = "Wvkq"
_LONGEST_ROLE = 12  # tokens


@dataclass(frozen=True)
class Template:
    """The markers are spelt as in `Row.letters`."""

    speller: Speller
    prompt: Row  # for one question, as `generate` gets it
    opening: str  # before the first user's header and after the start token: a default system turn
    system_header: str
    system_close: str
    user_header: str
    user_close: str
    answer_header: str
    answer_leads: tuple[str, ...]  # what it may write before an answer, such as empty thoughts
    close: str  # the text after the last answer
    inner_close: str  # the text between an answer and the next question

    def keeps(self, role: str) -> bool:
        """Whether it writes a turn with this role, as the first or after a question."""
        turn = message(role, _OTHER_PLACEHOLDER)
        orders = ([turn, message("user")], [message("user"), turn])
        texts = [text for order in orders if (text := render(self.speller, order)) is not None]
        return not texts or any(_OTHER_PLACEHOLDER in text for text in texts)


def message(role: str, content: str = _PLACEHOLDER) -> Message:
    return {"role": role, "content": content}


def render(
    speller: Speller, messages: Sequence[Message], *, prompt: bool = False, **options: Any
) -> str | None:
    """None if the template refuses this conversation."""
    try:
        return speller.tokenizer.apply_chat_template(
            list(messages), tokenize=False, add_generation_prompt=prompt, **options
        )
    except Exception:  # noqa: BLE001  A template is the user's code, and raises what it likes.
        return None


def learn(speller: Speller) -> Template | None:
    """None if it writes no conversation, or nothing that tells an answer from a question."""

    def around(*roles: str, prompt: bool = False) -> list[str]:
        text = render(speller, list(map(message, roles)), prompt=prompt) or ""
        parts = text.split(_PLACEHOLDER)
        return parts if len(parts) == len(roles) + 1 else []

    asked, alone = around("user", prompt=True), around("user")
    dialogue = around("user", "assistant", "user", "assistant")
    if not (asked and alone and dialogue):
        return None
    first, to_inner, to_user, to_last, close = map(speller.pieces, dialogue)
    to_answer = to_inner[: shared_length(to_inner, to_last)]
    user_close = to_answer[: shared_length(to_answer, speller.pieces(alone[1]))]
    if user_close == to_answer:  # as in `[/INST]`, the question's end is the answer's header
        user_close = []
    header = "".join(to_answer[len(user_close) :])
    # The generation prompt may part from it after the role, to open a block of thoughts.
    prompted = shared_length(to_answer, speller.pieces(asked[1]))
    if (shared := "".join(to_answer[len(user_close) : prompted])) not in "".join(to_user):
        header = shared
    if header in "".join(to_user):
        return None
    start = speller.tokenizer.bos_token or ""
    start = "" if start in header else start  # in some vocabularies it opens every turn
    later = to_user[shared_length(to_user, close) :]
    user_header = "".join(later[-shared_length(first[::-1], later[::-1]) :]).removeprefix(start)
    system = [speller.spell(x) for x in around("system", "user")[:2]] or ["", ""]
    leads = ("".join(each).partition(header)[2] for each in (to_last, to_inner))
    return Template(
        speller,
        prompt=Row(speller, speller.encode(_PLACEHOLDER.join(asked))),
        opening="".join(first).removeprefix(start).rpartition(user_header or " ")[0],
        system_header=system[0].removeprefix(start),
        system_close=system[1].removesuffix(user_header),
        user_header=user_header,
        user_close="".join(user_close),
        answer_header=header,
        answer_leads=tuple(filter(None, leads)),
        close=dialogue[-1],
        inner_close=dialogue[2],
    )


def role_names(template: Template, row: Row) -> list[str]:
    """The roles of a row's turns, if the template writes each role's name into its header."""
    stem, name, suffix = template.user_header.partition("user")
    if not (stem and name and template.answer_header.startswith(stem)):
        return []
    stems = (span for span in row.find(stem) if row.letters_in(*span).endswith(stem))
    pattern = r" ?(\w+)" + (re.escape(suffix) or r"\n")
    words = (re.match(pattern, row.text(x.end, x.end + _LONGEST_ROLE)) for x in stems)
    return [word[1] for word in words if word]
