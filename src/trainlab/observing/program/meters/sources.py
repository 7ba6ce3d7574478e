"""Know a loader again from its iterator, and keep what is needed to read its rows later."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any

import datasets
import torch
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter as LoaderIterator

from trainlab.inspection.fields import fields_of, is_readable
from trainlab.inspection.rows import Workers
from trainlab.probes.contents.rescaling import Alterations, rescaling_between
from trainlab.source import is_users
from trainlab.tracing.loop import places


@dataclass(eq=False)
class Source:
    """A loader that the loop has begun, which may be a library's own."""

    variable: str | None
    rows: Hashable  # the same for two iterators over the same rows
    purpose: Hashable  # the same for a loader that is made anew for each evaluation
    workers: Workers | None
    layout: Hashable  # of its batches
    loader: DataLoader[Any] | None = None  # a copy that has no workers, until it has been read
    is_trained: bool = False
    model: object = None  # a weak reference to the first that had its batch
    altered: Alterations = field(default_factory=dict)  # by the loop itself


def source_of(iterator: LoaderIterator, batch: object) -> Source:
    variable, rows = _variable_of(iterator), _rows_key(iterator)
    purpose = (variable, _length_of(iterator)) if variable else rows
    workers = Workers(iterator._worker_init_fn) if iterator._num_workers else None  # type: ignore[attr-defined]
    layout = tuple((name, x.dtype, x.ndim) for name, x in _tensors(batch).items())
    return Source(variable, rows, purpose, workers, layout)


def _rows_key(iterator: LoaderIterator) -> Hashable:
    """A library copies an Arrow dataset and wraps a stream, for each loader that it makes."""
    dataset: Any = iterator._dataset
    if type(dataset).__module__ == "accelerate.data_loader":
        dataset = dataset.dataset
    order = iterator._index_sampler
    sampler = getattr(order, "sampler", order)
    picker = sampler if is_users(type(sampler)) else getattr(sampler, "indices", None)
    rows = dataset._fingerprint if type(dataset) is datasets.Dataset else id(dataset)
    return rows, id(type(sampler)), id(picker)


def copy_of(iterator: LoaderIterator) -> DataLoader[Any]:
    dataset, collate, order = iterator._dataset, iterator._collate_fn, iterator._index_sampler
    if not iterator._auto_collation:
        return DataLoader(dataset, batch_size=None, collate_fn=collate)
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, batch_size=order.batch_size, collate_fn=collate)
    return DataLoader(dataset, batch_sampler=order, collate_fn=collate)


def alterations(batch: object, passed: object) -> Alterations:
    """The fields whose range is that of no tensor which the model is given, and what was done."""
    given = _tensors(passed).values()
    ranges = set(map(_range_of, given))
    return {
        name: next(filter(None, (rescaling_between(loaded, each) for each in given)), None)
        for name, loaded in _tensors(batch).items()
        if _range_of(loaded) not in ranges
    }


def _tensors(thing: object) -> dict[str, torch.Tensor]:
    parts = fields_of(thing).items()
    return {k: x for k, x in parts if isinstance(x, torch.Tensor) and is_readable(x) and x.numel()}


def _range_of(tensor: torch.Tensor) -> tuple[float, ...]:
    return tuple(round(float(end), 3) for end in tensor.detach().float().aminmax())


def _variable_of(iterator: LoaderIterator) -> str | None:
    for name, thing in places.named_objects():
        if issubclass(type(thing), DataLoader):
            inner = vars(thing).get("base_dataloader", thing)  # within Accelerate's
            if (
                inner.dataset is iterator._dataset
                and inner._index_sampler is iterator._index_sampler
            ):
                return name
    return None


def _length_of(iterator: LoaderIterator) -> int | None:
    sampler = getattr(iterator._index_sampler, "sampler", None)
    source = getattr(sampler, "indices", None), getattr(sampler, "data_source", None)
    # A `__len__` of the user's may run only in the sandbox.
    return next((len(x) for x in source if x is not None and not is_users(type(x))), None)
