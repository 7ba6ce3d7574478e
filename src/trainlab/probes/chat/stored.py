"""Read what a dataset keeps beside its tokens: the texts and conversations they were made from."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainlab.inspection.blocks import is_plain_arrow
from trainlab.probes.chat.template import Message

_KEYS = (("role", "content"), ("from", "value"))


def places_in_table(dataset: Any) -> np.ndarray:
    """Where each row lies in the Arrow table, which `filter` and `shuffle` leave as it was."""
    indices = dataset._indices
    return np.arange(len(dataset)) if indices is None else indices.column(0).to_numpy().astype(int)


def text_table(dataset: Any) -> Any:
    """The columns that hold text, however deeply."""
    table = dataset.data.table
    return table.select([x.name for x in table.schema if _holds_text(x.type)])


def rows_at(table: Any, places: Sequence[int]) -> list[Mapping[str, Any]]:
    return [table.slice(x, 1).to_pylist()[0] if table.num_columns else {} for x in places]


def columns_of(dataset: Any, rows: Sequence[int]) -> list[Mapping[str, Any]]:
    if is_plain_arrow(dataset):
        return rows_at(text_table(dataset), places_in_table(dataset)[list(rows)].tolist())
    stored = (dataset[row] if isinstance(dataset, list) else None for row in rows)
    return [row if isinstance(row, Mapping) else {} for row in stored]


def text_sizes(table: Any) -> np.ndarray:
    """The bytes of text in each row."""
    sizes = (np.concatenate([_sizes(chunk) for chunk in x.chunks]) for x in table.columns)
    return sum(sizes, np.zeros(table.num_rows, int))


def texts_in(columns: Mapping[str, Any]) -> dict[str, str]:
    return {name: x for name, x in columns.items() if isinstance(x, str) and x.strip()}


def conversation_in(columns: Mapping[str, Any]) -> list[Message]:
    """A row's messages. They may lie in two columns, of which the second holds the answer."""
    found = list(filter(None, map(_messages, columns.values())))
    if len(found) == 2:
        prompt, answer = sorted(found, key=lambda turns: turns[0]["role"] == "assistant")
        if prompt[-1]["role"] != "assistant" and answer[0]["role"] == "assistant":
            return prompt + answer
    return max(found, key=len, default=[])


def template_options(columns: Mapping[str, Any]) -> dict[str, Any]:
    """The further arguments of `apply_chat_template`, from their customary columns."""
    options, tools = columns.get("chat_template_kwargs"), columns.get("tools")
    try:
        tools = json.loads(tools) if isinstance(tools, str) else tools
    except ValueError:
        tools = None
    return {"tools": tools or None, **(options if isinstance(options, Mapping) else {})}


def _messages(value: object) -> list[Message]:
    if not (isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value)):
        return []
    for role, content in _KEYS:
        if all(isinstance(turn.get(role), str) and content in turn for turn in value):
            return [
                {key: x for key, x in turn.items() if x is not None}
                | {"role": turn[role], "content": turn[content] or ""}
                for turn in value
            ]
    return []


def _is_list(kind: Any) -> bool:
    return pa.types.is_list(kind) or pa.types.is_large_list(kind)


def _holds_text(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        is_file = any(pa.types.is_binary(x.type) for x in kind)
        return not is_file and any(_holds_text(x.type) for x in kind)
    return (
        _holds_text(kind.value_type) if _is_list(kind) else kind in (pa.string(), pa.large_string())
    )


def _sizes(array: Any) -> np.ndarray:
    if not _holds_text(array.type):
        return np.zeros(len(array), int)
    if pa.types.is_struct(array.type):
        return sum(map(_sizes, array.flatten()), np.zeros(len(array), int))
    if _is_list(array.type):
        owners = np.repeat(np.arange(len(array)), array.value_lengths().fill_null(0).to_numpy())
        return np.bincount(owners, _sizes(array.flatten()), len(array)).astype(int)
    return pc.binary_length(array).fill_null(0).to_numpy()
