"""Read a dataset's numbers in blocks: Arrow data and tensors in place, others row by row."""

import abc
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import datasets
import numpy as np
import pyarrow as pa
import torch

from trainlab.inspection.fields import fields_of, is_readable, numbers_in

# Gathering a row through the indices costs about as much as scanning this many in place.
_GATHER_COST = 40
_ROWS_PER_BLOCK = 4096
_VALUES_PER_BLOCK = 1 << 18
_ARRAY_OVERHEAD = 64  # in values: an array takes memory, however few it holds
_MISSING = np.array([np.nan])


class Block(NamedTuple):
    """One column of some stored rows. Row `i` holds `values[offsets[i] : offsets[i + 1]]`."""

    column: str
    values: np.ndarray
    offsets: np.ndarray
    stored: Sequence[int]  # each row's place in storage
    shown: np.ndarray | None = None  # how often `select` or `filter` left each row; None: once


class Pick(NamedTuple):
    """Ids within a column: the values at one place of each row, or all, as whole numbers."""

    column: str
    place: int | None

    def __str__(self) -> str:
        return f"{self.column}[:, {':' if self.place is None else self.place}]"

    def of(self, block: Block) -> Block:
        values, offsets = block.values, block.offsets
        if self.place is not None:
            long_enough = np.diff(offsets) > self.place
            values = values[offsets[:-1][long_enough] + self.place]
            offsets = np.concatenate([[0], np.cumsum(long_enough)])
        ids = np.nan_to_num(values, posinf=0, neginf=0).astype(np.int64)
        return block._replace(column=str(self), values=ids, offsets=offsets)


def is_plain_arrow(dataset: object) -> bool:
    """Whether its rows are what its buffers hold, with no transform in between."""
    return isinstance(dataset, datasets.Dataset) and dataset.format["type"] != "custom"


def is_filtered_out(dataset: Any) -> bool:
    """Whether it has no rows, and its table still holds those that a filter left out."""
    return is_plain_arrow(dataset) and len(dataset) == 0 < len(dataset.data)


def stored_blocks(dataset: object) -> "StoredBlocks | None":
    """Return a scanner for the dataset's storage, or None if it must be read row by row."""
    if is_plain_arrow(dataset):
        return ArrowBlocks(dataset)
    indices = None
    while type(dataset) is torch.utils.data.Subset:
        whole: Any = dataset.dataset
        if type(whole) not in (torch.utils.data.Subset, torch.utils.data.TensorDataset):
            return None
        picked = np.asarray(dataset.indices, np.int64) % len(whole)
        indices = picked if indices is None else picked[indices]
        dataset = whole
    if type(dataset) is torch.utils.data.TensorDataset and all(map(is_readable, dataset.tensors)):
        return TensorBlocks(dataset.tensors, indices)
    return None


class StoredBlocks(abc.ABC):
    _indices: np.ndarray | None = None  # each row's place in storage, if they differ

    @abc.abstractmethod
    def blocks(self, only: str | None = None) -> Iterator[Block]: ...

    def rows_at(self, stored: np.ndarray) -> np.ndarray:
        """Convert positions in storage to the row numbers that the user indexes with."""
        if self._indices is None:
            return stored
        if len(stored) == 1:
            return np.flatnonzero(self._indices == stored[0])
        return np.flatnonzero(np.isin(self._indices, stored))

    def in_row_order(self, by_place: np.ndarray) -> np.ndarray:
        """Reorder a value for each stored row into one for each of the user's rows."""
        return by_place if self._indices is None else by_place[self._indices]

    def _times_selected(self, stored_rows: int) -> np.ndarray | None:
        if self._indices is None:
            return None
        shown = np.zeros(stored_rows, np.uint16)
        np.add.at(shown, self._indices, np.uint16(1))
        return shown


class TensorBlocks(StoredBlocks):
    def __init__(self, tensors: Sequence[torch.Tensor], indices: np.ndarray | None) -> None:
        self._tensors, self._indices = tensors, indices

    def blocks(self, only: str | None = None) -> Iterator[Block]:
        shown = self._times_selected(len(self._tensors[0]))
        for place, tensor in enumerate(self._tensors):
            width = tensor[0].numel()
            if only not in (None, f"[{place}]"):
                continue
            step = max(1, _VALUES_PER_BLOCK // max(1, width))
            for start in range(0, len(tensor), step):
                if (values := numbers_in(tensor[start : start + step])) is not None:
                    rows = range(start, start + len(values))
                    times = None if shown is None else shown[rows.start : rows.stop]
                    offsets = np.arange(len(rows) + 1) * width
                    yield Block(f"[{place}]", values.ravel(), offsets, rows, times)


class ArrowBlocks(StoredBlocks):
    """`shuffle`, `filter` and splits leave the buffers as they are and add a table of indices."""

    def __init__(self, dataset: datasets.Dataset) -> None:
        self._dataset = dataset
        if dataset._indices is not None and len(dataset) * _GATHER_COST >= len(dataset.data):
            self._indices = dataset._indices.column(0).to_numpy().view(np.int64)

    def blocks(self, only: str | None = None) -> Iterator[Block]:
        dataset, shown = self._dataset, self._times_selected(len(self._dataset.data))
        columns = dataset.format["columns"] or dataset.column_names
        columns = [column for column in columns if only in (None, column)]
        if dataset._indices is None or shown is not None:
            tables = [dataset.data.table]
        else:
            tables = dataset.with_format("arrow", columns=columns).iter(_ROWS_PER_BLOCK)
        start = 0
        for table in tables:
            for column in columns:
                yield from _arrow_blocks(column, table.column(column), start, shown)
            start += len(table)


def _arrow_blocks(
    column: str, chunks: pa.ChunkedArray, start: int, shown: np.ndarray | None
) -> Iterator[Block]:
    if not _is_numeric(chunks.type):
        return
    for chunk in chunks.iterchunks():
        for first in range(0, len(chunk), _ROWS_PER_BLOCK):
            piece = chunk if len(chunk) <= _ROWS_PER_BLOCK else chunk.slice(first, _ROWS_PER_BLOCK)
            end = start + len(piece)
            times = None if shown is None else shown[start:end]
            yield Block(column, *_flattened(piece), range(start, end), times)
            start = end


def _is_numeric(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return _is_numeric(kind.value_type)
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind))


def _flattened(array: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Return the innermost values and each row's offset. Only nulls force a copy."""
    array = getattr(array, "storage", array)
    offsets = np.arange(len(array) + 1)
    while pa.types.is_nested(array.type):
        if isinstance(array, pa.FixedSizeListArray):
            offsets = (offsets + array.offset) * array.type.list_size
        else:
            offsets = array.offsets.to_numpy()[offsets]
        array = array.values
    first, last = int(offsets[0]), int(offsets[-1])
    return array.slice(first, last - first).to_numpy(zero_copy_only=False), offsets - first


def row_blocks(rows: Iterable[tuple[int, object]], only: str | None = None) -> Iterator[Block]:
    """Build blocks from numbered rows. A missing value reads as NaN, as it does in Arrow."""
    pending: dict[tuple[str, str], dict[int, np.ndarray]] = defaultdict(dict)
    pending_size = 0
    for index, row in rows:
        for column, part in fields_of(row).items():
            if only not in (None, column):
                continue
            values = _MISSING if part is None else numbers_in(part)
            if values is not None:
                kind = values.dtype.kind if values.size else "empty"
                pending[column, kind][index] = values.ravel()
                pending_size += values.size + _ARRAY_OVERHEAD
        if pending_size >= _VALUES_PER_BLOCK:
            yield from _concatenated(pending)
            pending.clear()
            pending_size = 0
    yield from _concatenated(pending)


def _concatenated(pending: dict[tuple[str, str], dict[int, np.ndarray]]) -> Iterator[Block]:
    for (column, _), rows in pending.items():
        offsets = np.cumsum([0, *map(len, rows.values())])
        yield Block(column, np.concatenate(list(rows.values())), offsets, list(rows))


def first_values(dataset: object, count: int, omit: Sequence[str]) -> dict[str, list[Any]] | None:
    """Return each column's first stored values, undecoded. Return None if it is not Arrow."""
    if not isinstance(dataset, datasets.Dataset):
        return None
    table = dataset.data.table.slice(0, count)
    return {
        name: [{}] if pa.types.is_struct(column.type) else column.to_pylist()
        for name, column in zip(table.column_names, table.columns, strict=True)
        if name not in omit
    }
