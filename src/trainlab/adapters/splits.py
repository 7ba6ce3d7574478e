"""A split: its rows, its collator, and the batches that can really be formed from it."""

import contextlib
import dataclasses
import multiprocessing
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch.utils import data as torch_data

from trainlab.facts.setup import Names
from trainlab.inspection.fields import BARE, fields_of, map_tensors, numbers_in
from trainlab.inspection.rows import Stream, Table, Workers, rows_of

Batch: TypeAlias = tuple[int, ...]  # row numbers
Collate: TypeAlias = Callable[[list[object]], Any]  # makes the user's batch from rows

_ASSUMED_BATCH_SIZE = 4  # with a `collate_fn` and no loader
# A sampler of the user's own may be endless, or slow.
_MOST_SAMPLED_ROWS, _MOST_SAMPLED_EPOCHS, _SAMPLING_SECONDS = 1_000_000, 20, 2.0
_SHUFFLING_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
_VALIDATION = ("val", "dev", "eval")


class Source(NamedTuple):
    """The user's dataset or loader for one split."""

    name: str
    training: bool | None  # None if it is neither trained on nor evaluated
    variable: str  # an expression for `data`
    data: Any


class LoaderSettings(NamedTuple):
    num_workers: int
    pin_memory: bool
    multiprocessing_context: object


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    training: bool
    variable: str  # an expression for `original`
    original: Any  # the dataset, before a library drops columns
    rows: Table | Stream
    collate: Collate
    collator: Any = None  # the user's own, inside whatever wraps it; None if batching is unknown
    batch_size: int = 1
    size_known: bool = False
    shuffled: bool = False  # any rows can meet in a batch
    drop_last: bool = False
    sampled: tuple[Batch, ...] = field(default=(), repr=False)  # by a sampler of the user's own
    sampled_all: bool = True  # that sampler came to its end
    weights: np.ndarray | None = field(default=None, repr=False)  # by which the rows are drawn
    loader: torch_data.DataLoader[object] | None = None  # the user's own
    kept_columns: list[str] | None = None  # None unless a library drops the others
    cpu_only_for: str | None = None  # a loader's setting that cannot take batches on a GPU

    @property
    def has_default_batching(self) -> bool:
        """Whether trainlab makes a batch of each row, since the user gave no batching."""
        return self.collator is None and not self.size_known

    @property
    def batch_count(self) -> int | None:
        if self.sampled or self.rows.count is None:
            return len(self.sampled) or None
        full_batches, rest = divmod(self.rows.count, self.batch_size)
        return full_batches + 1 if rest and not self.drop_last else full_batches

    def frequencies(self, rows: np.ndarray) -> np.ndarray | None:
        """How often each of these rows is drawn, in proportion. None if all are drawn alike."""
        if self.sampled:
            drawn, counts = np.unique(np.concatenate(self.sampled), return_counts=True)
            return counts[np.searchsorted(drawn, rows)]
        if self.weights is None or len(self.weights) != self.rows.count:
            return None
        return self.weights[rows]

    def batch(self, index: int) -> Batch:
        if self.sampled:
            return self.sampled[index]
        start = index * self.batch_size
        end = start + self.batch_size
        return tuple(range(start, end if self.rows.count is None else min(end, self.rows.count)))

    def batches_with(self, rows: Iterable[int]) -> list[Batch]:
        """Return a few batches that hold these rows, and that training could really form."""
        rows = list(dict.fromkeys(rows))
        batches: list[Batch] = []
        if self.sampled:
            for row in rows:
                batches.append(next((batch for batch in self.sampled if row in batch), ()))
        elif self.shuffled:
            for start in range(0, len(rows), self.batch_size):
                group = rows[start : start + self.batch_size]
                filled = tuple(dict.fromkeys([*group, *self.batch(0)]))  # the first rows fill it up
                batches.append(filled[: self.batch_size])
        else:
            count = self.batch_count
            for row in rows:
                index = row // self.batch_size
                if not count or index < count:
                    batches.append(self.batch(index))
        return list(dict.fromkeys(batch for batch in batches if batch))


def sources_in(data: object, eval_data: object, names: Names) -> Iterator[Source]:
    """Yield a source for each split. `data` and `eval_data` may each be a dict of splits."""
    if isinstance(data, Mapping):
        train = "train" if "train" in data else next(iter(data))
        held_out = [name for name in data if str(name).startswith(_VALIDATION)] or ["test"]
        yield Source(str(train), True, f"{names.data}[{train!r}]", data[train])
        for name in data:
            if name != train:
                is_evaluated = name in held_out and eval_data is None
                training = False if is_evaluated else None
                yield Source(str(name), training, f"{names.data}[{name!r}]", data[name])
    elif data is not None:
        yield Source("train", True, names.data, data)
    if isinstance(eval_data, Mapping):
        for name, dataset in eval_data.items():
            yield Source(f"eval_{name}", False, f"{names.eval_data}[{name!r}]", dataset)
    elif eval_data is not None:
        yield Source("eval", False, names.eval_data, eval_data)


def of_rows(
    source: Source,
    collate: Collate,
    collator: object = None,
    *,
    size_known: bool = False,
) -> Split:
    name, training, variable, data = source
    rows = rows_of(data)
    return Split(name, bool(training), variable, data, rows, collate, collator, 1, size_known)


def of_collator(source: Source, collate: Collate) -> Split:
    split = of_rows(source, collate, collate)
    return dataclasses.replace(split, batch_size=_ASSUMED_BATCH_SIZE, shuffled=True)


def of_loader(source: Source) -> Split:
    """Make the split for the user's own DataLoader."""
    loader = source.data
    workers = Workers(loader.worker_init_fn) if loader.num_workers else None
    dataset = source._replace(variable=f"{source.variable}.dataset", data=loader.dataset)
    settings = LoaderSettings(loader.num_workers, loader.pin_memory, loader.multiprocessing_context)
    # A loader that accelerate prepared has a device, and moves the batches itself.
    cpu_only = None if hasattr(loader, "device") else cpu_only_for(settings)
    split = batched_by(loader, dataset, workers)
    return dataclasses.replace(split, loader=loader, cpu_only_for=cpu_only)


def batched_by(loader: Any, source: Source, workers: Workers | None) -> Split:
    """Make the split as this loader batches it. That may run a sampler of the user's."""
    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)

    def collate(rows: list[object]) -> object:
        batch = loader.collate_fn(rows if batches is not None else rows[0])
        if device := getattr(loader, "device", None):
            with contextlib.suppress(RuntimeError):  # after a device-side assert, nothing moves
                return map_tensors(lambda part: part.to(device), batch)
        return batch

    name, training, variable, data = source
    rows = rows_of(loader.dataset, workers)
    split = Split(name, bool(training), variable, data, rows, collate, loader.collate_fn, 1, True)
    if batches is None:  # each row is a batch already
        return split
    if type(batches) is torch_data.BatchSampler:
        size, drop_last = batches.batch_size, batches.drop_last
        split = dataclasses.replace(split, batch_size=size, drop_last=drop_last)
        if isinstance(rows, Stream) or type(batches.sampler) is torch_data.SequentialSampler:
            return split
        if isinstance(batches.sampler, _SHUFFLING_SAMPLERS):
            return dataclasses.replace(split, shuffled=True, weights=_weights_of(batches.sampler))
    sampled, sampled_all = _sample(batches, rows.count)
    size = max(map(len, sampled), default=1)
    return dataclasses.replace(split, sampled=sampled, sampled_all=sampled_all, batch_size=size)


def _weights_of(sampler: object) -> np.ndarray | None:
    """Weights only set the order, if each row is drawn once."""
    if not isinstance(sampler, torch_data.WeightedRandomSampler):
        return None
    draws_each_once = not sampler.replacement and sampler.num_samples == len(sampler.weights)
    return None if draws_each_once else numbers_in(sampler.weights)


def cpu_only_for(settings: LoaderSettings, prefix: str = "") -> str | None:
    """Name the setting that keeps a loader from returning batches that are on a GPU, if any."""
    if settings.pin_memory:
        return f"{prefix}pin_memory"
    start = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    forks = start == "fork" and not settings.multiprocessing_context
    return f"{prefix}num_workers" if settings.num_workers and forks else None


def _sample(batches: Iterable[Iterable[int]], rows: int | None) -> tuple[tuple[Batch, ...], bool]:
    """Return a sampler's first batches, and whether they are all that it has."""
    rows_left = min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_EPOCHS * max(rows or 0, 500))
    deadline = time.monotonic() + _SAMPLING_SECONDS
    sampled: list[Batch] = []
    for batch in batches:
        if sampled and (rows_left <= 0 or time.monotonic() > deadline):
            return tuple(sampled), False
        sampled.append(tuple(map(int, batch)))
        rows_left -= len(sampled[-1]) or 1
    return tuple(sampled), True


def batch_of_one(rows: list[object], *, add_axis: bool | None = None) -> Any:
    """Convert one row to tensors, and add a batch axis unless it seems to have one."""
    (row,) = rows
    if add_axis is None:
        add_axis = not has_batch_axis(row)

    def convert(part: object, outermost: bool = False) -> object:
        if isinstance(part, Mapping):
            return {key: convert(value) for key, value in part.items()}
        if outermost and isinstance(part, list | tuple) and BARE not in fields_of(part):
            return tuple(map(convert, part))
        if not isinstance(part, torch.Tensor):
            if numbers_in(part) is None:
                return [part] if add_axis else part
            part = torch.as_tensor(part)
        return part.unsqueeze(0) if add_axis else part

    return convert(row, outermost=True)


def has_batch_axis(row: object) -> bool:
    """Whether the row has ids with two axes or floats with four, and one common first axis."""
    arrays = [array for array in map(numbers_in, fields_of(row).values()) if array is not None]
    if len({array.shape[:1] for array in arrays}) != 1:
        return False
    return arrays[0].ndim >= (4 if arrays[0].dtype.kind == "f" else 2)
