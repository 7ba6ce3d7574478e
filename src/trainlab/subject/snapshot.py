"""Remember the user's objects by reference, so that a change to them can be taken back.

A dry run and a fix's Undo both rest on this. Nothing here copies a tensor.
"""

import collections
import contextlib
import operator
import random
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from types import CellType, FunctionType
from typing import Any, TypeAlias

import numpy as np
import torch

from trainlab.subject.reach import globals_used, holds_state, reach

Undo: TypeAlias = Callable[[], object]
Watcher: TypeAlias = Callable[[], Iterable[Undo]]

_LONGEST_HELD = 100_000
_ABSENT = object()


class Snapshot:
    """The attributes, containers, generators and tensors that can be reached from `roots`."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.modules: dict[str, torch.nn.Module] = {}
        self.optimizers: list[torch.optim.Optimizer] = []
        self._watchers: list[Watcher] = []
        for path, thing in reach(roots):
            if isinstance(thing, torch.Tensor):
                self.tensors[path] = thing
            elif isinstance(thing, torch.nn.Module):
                self.modules[path] = thing
            elif isinstance(thing, torch.optim.Optimizer):
                self.optimizers.append(thing)
            self.add(thing)

    def add(self, thing: object) -> None:
        self._watchers.extend(_watchers(thing))

    def changes(self) -> Callable[[], None]:
        """A function that takes back what has changed so far, and no later change elsewhere."""
        undos = [undo for watcher in self._watchers for undo in watcher()]

        def take_back() -> None:
            for undo in undos:
                undo()

        return take_back

    def restore(self) -> None:
        self.changes()()


def storage_key(tensor: torch.Tensor) -> int:
    """Equal for a tensor and its views."""
    try:
        return int(tensor.untyped_storage()._cdata)
    except (RuntimeError, NotImplementedError, ValueError):  # sparse, lazy and wrapper tensors
        return id(tensor)


@contextlib.contextmanager
def random_state_kept() -> Iterator[None]:
    """Leave the global generators of Python, NumPy and torch where they were."""
    restores: list[Undo] = [
        partial(random.setstate, random.getstate()),
        partial(np.random.set_state, np.random.get_state()),
        partial(torch.set_rng_state, torch.get_rng_state()),
    ]
    if torch.cuda.is_initialized():
        with contextlib.suppress(RuntimeError):  # after a device-side assert
            restores.append(partial(torch.cuda.set_rng_state_all, torch.cuda.get_rng_state_all()))
    if torch.backends.mps.is_available():
        restores.append(partial(torch.mps.set_rng_state, torch.mps.get_rng_state()))
    try:
        yield
    finally:
        for restore in restores:
            restore()


def _watchers(thing: Any) -> Iterator[Watcher]:
    if isinstance(thing, torch.Tensor):
        if thing.is_leaf and not torch.nn.parameter.is_lazy(thing):
            yield _tensor(thing)
    elif isinstance(thing, dict):
        if len(thing) <= _LONGEST_HELD:
            yield _entries(thing)
    elif isinstance(thing, list | set | collections.deque):
        if len(thing) <= _LONGEST_HELD:
            yield _items(thing)
    elif isinstance(thing, FunctionType):
        yield _entries(thing.__globals__, globals_used(thing))
        yield from map(_cell, thing.__closure__ or ())
    elif isinstance(thing, torch.Generator | np.random.RandomState):
        state: Any = thing.get_state()
        yield _always(partial(thing.set_state, state))
    elif isinstance(thing, np.random.Generator):
        yield _always(partial(setattr, thing.bit_generator, "state", thing.bit_generator.state))
    elif type(thing) is random.Random:
        yield _always(partial(thing.setstate, thing.getstate()))
    if holds_state(thing):
        yield _entries(vars(thing))


def _always(undo: Undo) -> Watcher:
    return lambda: [undo]


def _entries(live: dict[Any, Any], keys: list[str] | None = None) -> Watcher:
    was = dict(live) if keys is None else {key: live[key] for key in keys if key in live}

    def changed() -> Iterator[Undo]:
        for key in {**was, **live} if keys is None else keys:
            if key not in was:
                if key in live:
                    yield partial(live.pop, key, None)
            elif live.get(key, _ABSENT) is not was[key]:
                yield partial(operator.setitem, live, key, was[key])

    return changed


def _items(live: Any) -> Watcher:
    was = list(live)

    def refill() -> None:
        live.clear()
        (live.update if isinstance(live, set) else live.extend)(was)

    return lambda: [] if len(live) == len(was) and all(map(operator.is_, live, was)) else [refill]


def _cell(cell: CellType) -> Watcher:
    try:
        was = cell.cell_contents
    except ValueError:  # the variable has no value yet
        return list
    return lambda: (
        [] if cell.cell_contents is was else [partial(setattr, cell, "cell_contents", was)]
    )


def _tensor(live: torch.Tensor) -> Watcher:
    data, grad, trainable = live.data, live.grad, live.requires_grad

    def put_back() -> None:
        live.grad = None
        live.data = data
        live.requires_grad = trainable
        live.grad = grad

    def changed() -> list[Undo]:
        if not live.is_leaf:  # a running total took in a loss, and with it the whole graph
            return [live.detach_]
        same_data = storage_key(live) == storage_key(data) and live.shape == data.shape
        unchanged = same_data and live.grad is grad and live.requires_grad == trainable
        return [] if unchanged else [put_back]

    return changed
