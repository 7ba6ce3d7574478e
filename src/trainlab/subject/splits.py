"""A split: its rows, its collator, and the batches that can really be formed from it."""

import contextlib
import functools
import multiprocessing
import operator
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch.utils import data as torch_data

from trainlab.subject import Subject, trainer
from trainlab.subject.fields import BARE, fields_of, map_tensors, numbers_in
from trainlab.subject.rows import EmptyData, Stream, Table, Workers, rows_of

Batch = tuple[int, ...]  # row numbers

_ASSUMED_BATCH_SIZE = 4  # with a `collate_fn` and no loader
# A sampler of the user's own may be endless, or slow.
_MOST_SAMPLED_ROWS, _MOST_SAMPLED_EPOCHS, _SAMPLING_SECONDS = 1_000_000, 20, 2.0
_FREE_SAMPLERS = (
    torch_data.RandomSampler,
    torch_data.WeightedRandomSampler,
    torch_data.DistributedSampler,
)
_VALIDATION = ("val", "dev", "eval")


@dataclass(frozen=True, eq=False)
class Split:
    name: str
    training: bool
    variable: str  # an expression for `original`
    original: Any  # the dataset, before Trainer drops columns
    rows: Table | Stream
    collate: Callable[[list[Any]], Any]
    collator: Any = None  # the user's own, inside whatever wraps it; None if batching is unknown
    batch_size: int = 1
    size_known: bool = False
    shuffled: bool = False  # any rows can meet in a batch
    drop_last: bool = False
    sampled: tuple[Batch, ...] = field(default=(), repr=False)  # by a sampler of the user's own
    sampled_all: bool = True  # that sampler came to its end
    loader: Any = None  # the user's DataLoader
    kept_columns: list[str] | None = None  # None unless Trainer drops the others

    @property
    def improvised(self) -> bool:
        """Whether trainlab makes a batch of each row, for want of the user's own batching."""
        return self.collator is None and not self.size_known

    @property
    def batch_count(self) -> int | None:
        if self.sampled or self.rows.count is None:
            return len(self.sampled) or None
        whole, rest = divmod(self.rows.count, self.batch_size)
        return whole + bool(rest and not self.drop_last)

    def batch(self, index: int) -> Batch:
        if self.sampled:
            return self.sampled[index]
        start = index * self.batch_size
        end = start + self.batch_size
        return tuple(range(start, end if self.rows.count is None else min(end, self.rows.count)))

    def batches_with(self, rows: Iterable[int]) -> list[Batch]:
        """Few batches, of the kind that training would form, that hold these rows."""
        rows = list(dict.fromkeys(rows))
        if self.sampled:
            homes = (next((batch for batch in self.sampled if row in batch), ()) for row in rows)
        elif self.shuffled:
            groups = (
                rows[at : at + self.batch_size] for at in range(0, len(rows), self.batch_size)
            )
            homes = (tuple(dict.fromkeys([*g, *self.batch(0)]))[: self.batch_size] for g in groups)
        else:
            indices = (row // self.batch_size for row in rows)
            homes = (self.batch(i) for i in indices if i < (self.batch_count or i + 1))
        return list(dict.fromkeys(filter(None, homes)))


def datasets_of(subject: Subject) -> Iterator[tuple[str, bool | None, str, Any]]:
    """Each split's name, whether it is for training (None: it is not used), variable and data."""
    data, names = subject.data, subject.names
    if isinstance(data, Mapping):
        train = "train" if "train" in data else next(iter(data))
        held_out = [name for name in data if str(name).startswith(_VALIDATION)] or ["test"]
        for name in sorted(data, key=lambda name: name != train):
            evaluated = name in held_out and subject.eval_data is None
            role = True if name == train else False if evaluated else None
            yield str(name), role, f"{names.data}[{name!r}]", data[name]
    elif data is not None:
        yield "train", True, names.data, data
    if isinstance(subject.eval_data, Mapping):
        for name, dataset in subject.eval_data.items():
            yield f"eval_{name}", False, f"{names.eval_data}[{name!r}]", dataset
    elif subject.eval_data is not None:
        yield "eval", False, names.eval_data, subject.eval_data


def split_of(subject: Subject, name: str, training: bool, variable: str, data: Any) -> Split:
    """Call this inside a rehearsal: it runs the user's samplers and `get_train_dataloader`."""
    split = _split_of(subject, name, training, variable, data)
    if split.rows.count == 0 and subject.asked:
        raise EmptyData(variable)
    return split


def _split_of(subject: Subject, name: str, training: bool, variable: str, data: Any) -> Split:
    split = functools.partial(Split, name, training)
    if isinstance(data, torch_data.DataLoader):
        workers = Workers(data.worker_init_fn) if data.num_workers else None
        return split(f"{variable}.dataset", data.dataset, loader=data, **_batching(data, workers))
    if subject.batched and (subject.trainer is None or training):
        return split(variable, data, rows_of(data), operator.itemgetter(0), size_known=True)
    if subject.trainer is not None:
        make_loader = trainer.train_loader if training else trainer.eval_loader
        try:
            workers = Workers() if trainer.has_workers(subject.trainer) else None
            batching = _batching(make_loader(subject.trainer, data), workers)
        except Exception as error:  # noqa: BLE001  The dry run raises it again, and reports it.
            collate = functools.partial(_raise, error)
            batching = {"rows": rows_of(data), "collate": collate, "collator": subject.collate_fn}
        return split(variable, data, kept_columns=trainer.kept_columns(subject.trainer), **batching)
    if (own := subject.collate_fn) is not None:
        return split(variable, data, rows_of(data), own, own, _ASSUMED_BATCH_SIZE, shuffled=True)
    return split(variable, data, rows_of(data), batch_of_one)


def cpu_only_for(subject: Subject, split: Split) -> str | None:
    """The setting with which the loader cannot hand over batches that are on a GPU."""
    if split.loader is not None and not hasattr(split.loader, "device"):
        prefix, settings = "", vars(split.loader)
    elif subject.trainer is not None and not subject.batched:
        prefix, settings = "dataloader_", vars(subject.trainer.args)
    else:
        return None
    start = multiprocessing.get_start_method(True) or multiprocessing.get_all_start_methods()[0]
    forks = start == "fork" and not any("context" in k and v for k, v in settings.items())
    names = [f"{prefix}pin_memory", *[f"{prefix}num_workers"] * forks]
    return next((name for name in names if settings.get(name)), None)


def _raise(error: Exception, _: object) -> NoReturn:
    raise error


def _batching(loader: Any, workers: Workers | None) -> dict[str, Any]:
    def collate(rows: list[Any]) -> Any:
        batch = loader.collate_fn(rows if batches is not None else rows[0])
        if device := getattr(loader, "device", None):  # of a loader that accelerate prepared
            with contextlib.suppress(RuntimeError):  # after a device-side assert, nothing moves
                return map_tensors(lambda part: part.to(device), batch)
        return batch

    batches = getattr(loader.batch_sampler, "batch_sampler", loader.batch_sampler)
    rows = rows_of(loader.dataset, workers)
    settings = {
        "rows": rows,
        "collate": collate,
        "collator": trainer.users_collator(loader.collate_fn),
        "size_known": True,
    }
    if batches is None:  # each row is a batch already
        return settings
    if type(batches) is torch_data.BatchSampler:
        settings |= {"batch_size": batches.batch_size, "drop_last": batches.drop_last}
        if isinstance(rows, Stream) or type(batches.sampler) is torch_data.SequentialSampler:
            return settings
        if isinstance(batches.sampler, _FREE_SAMPLERS):
            return settings | {"shuffled": True}
    sampled, sampled_all = _sample(batches, rows.count)
    size = max(map(len, sampled), default=1)
    return settings | {"sampled": sampled, "sampled_all": sampled_all, "batch_size": size}


def _sample(batches: Iterable[Iterable[int]], rows: int | None) -> tuple[tuple[Batch, ...], bool]:
    """A sampler's first batches, and whether they are all that it has."""
    room = min(_MOST_SAMPLED_ROWS, _MOST_SAMPLED_EPOCHS * max(rows or 0, 500))
    deadline = time.monotonic() + _SAMPLING_SECONDS
    sampled: list[Batch] = []
    for batch in batches:
        if sampled and (room <= 0 or time.monotonic() > deadline):
            return tuple(sampled), False
        sampled.append(tuple(map(int, batch)))
        room -= len(sampled[-1]) or 1
    return tuple(sampled), True


def batch_of_one(rows: list[Any], *, add_axis: bool | None = None) -> Any:
    """One row as tensors, with a batch axis added unless it seems to have one."""
    (row,) = rows
    if add_axis is None:
        add_axis = not has_batch_axis(row)

    def convert(part: Any, outermost: bool = False) -> Any:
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


def has_batch_axis(row: Any) -> bool:
    """Ids with two axes, or floats with four, and the same first axis throughout."""
    arrays = [array for array in map(numbers_in, fields_of(row).values()) if array is not None]
    if len({array.shape[:1] for array in arrays}) != 1:
        return False
    return arrays[0].ndim >= (4 if arrays[0].dtype.kind == "f" else 2)
