"""Name each object that the user's objects refer to, with an expression such as `model.lm_head`.

This walk only finds names, so it skips long containers and most libraries' objects. `snapshot`
has the complete walk.
"""

import argparse
import collections
import contextlib
import dis
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType, NoneType, SimpleNamespace
from typing import Any, NamedTuple, TypeAlias

import torch

from trainlab.source import is_library, is_users, shows_attributes

Named: TypeAlias = tuple[str, Any]

# Longer containers are data. Walking them would cost more than the rest of a check.
_LONGEST_WALKED = 256
_LEAVES = (str, bytes, int, float, type(None), torch.dtype, torch.device)
_SEQUENCES = (list, tuple, collections.deque)

# These library objects may have a tensor, a model or a tokenizer among their attributes.
_WALKED_CLASSES = (torch.nn.Module, collections.UserDict, SimpleNamespace, argparse.Namespace)
_WALKED_PACKAGES = (
    "accelerate.accelerator",
    "accelerate.optimizer",
    "accelerate.scheduler",
    "accelerate.state",
    "peft.config",
    "torch.amp",
    "torch.optim",
    "torch.utils.data.dataloader",
    "torch.utils.data.dataset",
    "torch.utils.data.sampler",
    "transformers.configuration_utils",
    "transformers.data",
    "transformers.generation.configuration_utils",
    "transformers.trainer",
    "transformers.training_args",
    "trl.trainer",
)


def reachable(roots: Mapping[str, object], avoid: type = NoneType) -> Iterator[Named]:
    """Yield each object once, with the shortest expression that leads to it."""
    seen: dict[int, object] = {}
    queue = collections.deque(roots.items())
    while queue:
        path, thing = queue.popleft()
        if not isinstance(thing, (*_LEAVES, avoid)) and id(thing) not in seen:
            seen[id(thing)] = thing
            yield path, thing
            queue.extend(_children(path, thing))


@functools.lru_cache(maxsize=1024)
def _walks_attributes_of(cls: type) -> bool:
    if issubclass(cls, type | torch.Tensor) or not shows_attributes(cls):
        return False
    if issubclass(cls, _WALKED_CLASSES) or is_users(cls):
        return True
    # A `datasets` stream derives from torch's IterableDataset, and holds nothing to name.
    if cls.__module__.startswith("datasets."):
        return False
    return any(base.__module__.startswith(_WALKED_PACKAGES) for base in cls.__mro__)


class Globals(NamedTuple):
    """The names that a function uses outside itself."""

    read: tuple[str, ...] = ()  # and never assigned
    assigned: tuple[str, ...] = ()
    imported: tuple[str, ...] = ()  # modules


@functools.lru_cache(maxsize=1024)
def names_used(code: CodeType) -> Globals:
    def instructions(code: CodeType) -> Iterator[dis.Instruction]:
        yield from dis.get_instructions(code)
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from instructions(constant)

    names: dict[str, list[str]] = collections.defaultdict(list)
    for instruction in instructions(code):
        names[instruction.opname].append(instruction.argval)
    assigned = dict.fromkeys(names["STORE_GLOBAL"] + names["DELETE_GLOBAL"])
    read = dict.fromkeys(names["LOAD_GLOBAL"] + names["LOAD_NAME"])
    only_read = (name for name in read if name not in assigned)
    return Globals(tuple(only_read), tuple(assigned), tuple(names["IMPORT_NAME"]))


class ReachableTensors:
    """The tensors and modules that can be reached from `roots`, by the user's expression."""

    def __init__(self, roots: Mapping[str, object]) -> None:
        named = list(reachable(roots))
        self.tensors = {path: x for path, x in named if isinstance(x, torch.Tensor)}
        self.modules = {path: x for path, x in named if isinstance(x, torch.nn.Module)}
        self.optimizers = [x for _, x in named if isinstance(x, torch.optim.Optimizer)]


def _children(path: str, thing: Any) -> Iterator[Named]:
    # A subclass's own `__len__` and `__iter__` are the user's code, and must not run here.
    base: Any = next((cls for cls in (dict, *_SEQUENCES) if isinstance(thing, cls)), None)
    if base is not None and issubclass(type(thing), base) and _worth_walking(thing, base):
        entries = base.items(thing) if base is dict else enumerate(base.__iter__(thing))
        for key, value in list(entries):
            yield f"{path}[{_key(key)}]", value
    elif isinstance(thing, FunctionType):
        yield from _variables_of(thing)
    elif isinstance(thing, MethodType):
        yield f"{path}.__self__", thing.__self__
        yield path, thing.__func__
    elif isinstance(thing, functools.partial):
        yield path, thing.func
        yield f"{path}.args", thing.args
        yield from list(thing.keywords.items())
    cls: type = type(thing)
    if _walks_attributes_of(cls):
        yield from _attributes(path, thing)


def _attributes(path: str, thing: object) -> Iterator[Named]:
    if isinstance(thing, torch.nn.Module):
        for members in (thing._modules, thing._parameters, thing._buffers):
            for name, member in list(members.items()):
                yield f"{path}[{name}]" if name.isdigit() else f"{path}.{name}", member
    yield from ((f"{path}.{name}", value) for name, value in list(vars(thing).items()))
    for cls in filter(is_users, type(thing).__mro__):
        for name, value in vars(cls).items():
            if not name.startswith("__") or isinstance(value, FunctionType):
                yield f"{path}.{name}", value


def _variables_of(function: FunctionType) -> Iterator[Named]:
    if wrapped := getattr(function, "__wrapped__", None):
        yield function.__name__, wrapped
    if is_library(function.__code__.co_filename):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # the variable has no value yet
            yield name, cell.cell_contents
    used = names_used(function.__code__)
    yield from ((name, function.__globals__.get(name)) for name in used.read + used.assigned)
    yield f"{function.__name__}.__defaults__", function.__defaults__


def _worth_walking(container: object, base: Any) -> bool:
    if base.__len__(container) <= _LONGEST_WALKED:
        return True
    first = next(base.__iter__(container), None)
    return isinstance(first, torch.nn.Module | torch.nn.Parameter)


def _key(key: object) -> str:
    return repr(key) if isinstance(key, _LEAVES) else "..."
