"""Statements that make a language model's stored rows, or its stop tokens, agree with serving."""

from trainlab.edits import data as data_edits
from trainlab.edits import tables
from trainlab.edits.edit import Edit
from trainlab.edits.statements import function
from trainlab.facts import Facts
from trainlab.facts.chat import Chat
from trainlab.facts.data import IGNORED

_ADD_END = """
    ids = row[{ids!r}]
    if {is_done}:
        return row
    return {{name: [*row[name], value] for name, value in {values}.items()}}
"""
_COUNT_END = """
    ids, labels = row[{ids!r}], list(row["labels"])
    for place in range(1, len(ids)):
        if ids[place] == {end} and ids[place - 1] != {end} and labels[place - 1] != -100:
            labels[place] = ids[place]
    return {{"labels": labels}}
"""
_DROP_START = """
    first = int(list(row[{ids!r}][:{count}]) == {starts})
    return {{name: row[name][first:] for name in {columns}}}
"""
_ADD_START = """
    if row[{ids!r}][0] == {start}:
        return row
    return {{name: [value, *row[name]] for name, value in {values}.items()}}
"""


def add_end(facts: Facts, chat: Chat, advice: str) -> Edit:
    """A row that is cut gets none: it would teach the model to stop in mid-sentence."""
    values = chat.end and _values_for(chat, chat.end.id, label=chat.end.id)
    if not (chat.end and values):
        return Edit(advice)
    is_done = f"{chat.end.id} in ids[-2:]"
    limits = (chat.limit, facts.model.positions and facts.model.max_positions if facts.model else 0)
    if limit := min(filter(None, limits), default=None):
        is_done += f" or len(ids) >= {limit}"
    body = _ADD_END.format(ids=chat.token_columns[0], is_done=is_done, values=values)
    if not _masks_by_id(facts, chat, chat.end.id):
        return _mapped(facts, chat, "add_end", body, advice)
    advice += " Give padding a token of its own too, or the collator will mask every end."
    return _mapped(facts, chat, "add_end", body, advice, after=tables.give_pad_token(facts))


def count_end(facts: Facts, chat: Chat, end: int, advice: str) -> Edit:
    if _masks_by_id(facts, chat, end):
        return Edit("Give padding a token of its own.", tables.give_pad_token(facts))
    if "labels" not in chat.token_columns[1:]:
        return Edit(advice)
    body = _COUNT_END.format(ids=chat.token_columns[0], end=end)
    return _mapped(facts, chat, "count_end", body, advice)


def drop_start(facts: Facts, chat: Chat, start: int, count: int, advice: str) -> Edit:
    """Drop the first token of each row that begins with `count` start tokens."""
    if not _values_for(chat, start, label=IGNORED):
        return Edit(advice)
    columns = list(chat.token_columns)
    body = _DROP_START.format(ids=columns[0], count=count, starts=[start] * count, columns=columns)
    return _mapped(facts, chat, "drop_start", body, advice)


def add_start(facts: Facts, chat: Chat, start: int, advice: str) -> Edit:
    if not (values := _values_for(chat, start, label=IGNORED)):
        return Edit(advice)
    body = _ADD_START.format(ids=chat.token_columns[0], start=start, values=values)
    return _mapped(facts, chat, "add_start", body, advice, sure=False)


def stop_on(facts: Facts, chat: Chat, token: int, *, sure: bool) -> Edit:
    model = facts.transformer.variable if facts.transformer else facts.names.model
    code = f"{model}.generation_config.eos_token_id = {[token, *chat.stops]}"
    if facts.model and facts.model.adapter:
        advice = "An adapter is saved without generation_config, so set it again after loading."
        return Edit(advice, code, safe=sure)
    return Edit(code=code, safe=sure)


def _values_for(chat: Chat, token: int, label: int) -> dict[str, int]:
    """What each stored column gets for one more token. Empty if that is not known of some."""
    if not chat.token_columns:
        return {}
    counts = int(label != IGNORED)
    known = {"attention_mask": 1, "token_type_ids": 0, "labels": label}
    known |= {"completion_mask": counts, "assistant_masks": counts, chat.token_columns[0]: token}
    is_known = all(name in known for name in chat.token_columns)
    return {name: known[name] for name in chat.token_columns} if is_known else {}


def _masks_by_id(facts: Facts, chat: Chat, token: int) -> bool:
    """Whether the collator makes the labels, and takes this token for padding."""
    is_pad = facts.tokenizer is not None and facts.tokenizer.pad_id == token
    return (
        is_pad
        and facts.split(chat.split).collator == "DataCollatorForLanguageModeling"
        and (chat.preparation is None)
    )


def _mapped(
    facts: Facts, chat: Chat, name: str, body: str, advice: str, after: str = "", sure: bool = True
) -> Edit:
    edit = data_edits.change_each_split(
        facts,
        chat.token_columns[0],
        f"map({name})",
        in_words=advice,
        sure=sure and not after,
        before=function(name, body, "row"),
        after=after,
    )
    if not edit.code:
        return edit
    return Edit(f"{advice} The code does so for the rows in use.", edit.code, safe=edit.safe)
