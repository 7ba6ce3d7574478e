"""Choose the records that cover the state of each kind of object."""

import array
import collections
import contextvars
import copy
import ctypes
import functools
import gc
import io
import mmap
import numbers
import pathlib
import random
import sys
import threading
import types
import weakref
from collections.abc import Callable, Iterator, MutableSequence, Sequence
from itertools import chain
from multiprocessing.sharedctypes import SynchronizedBase
from typing import Any, NamedTuple

import numpy as np
import tokenizers
import torch

from trainlab.sandbox import bulk_records, records
from trainlab.sandbox.object_graph import names_used
from trainlab.sandbox.records import Record, Variable
from trainlab.source import is_library, is_users, is_users_module, shows_attributes

LRU_CACHE = type(functools.cache(len))
_VALUES = (str, bytes, int, float, complex, np.generic, pathlib.PurePath, range, slice)
_TORCH_VALUES = (torch.dtype, torch.device, torch.Size)
_C_VALUES = (ctypes.Array, ctypes.Structure, ctypes._SimpleCData)
_SHARED = (SynchronizedBase, *_C_VALUES)  # as datasets use to tell their workers the epoch
# The garbage collector changes these at any time, and a dead entry must not come back.
_WEAK = (weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary)
# These refer to other objects, and cannot be made to refer to different ones.
_IMMUTABLE: tuple[type, ...] = (
    *(tuple, frozenset, functools.partial, property, staticmethod, classmethod, LRU_CACHE),
    *(types.MethodType, types.BuiltinMethodType, types.MethodWrapperType, types.MappingProxyType),
    *(type({}.keys()), type({}.values()), type({}.items())),
)
# Objects of these packages stay in sync with threads, displays or servers, so restoring their
# attributes would break them.
_INFRASTRUCTURE = tuple(
    f"{package}."
    for package in """_pytest _thread aiohttp asyncio comm concurrent filelock fsspec httpx
    huggingface_hub.hf_api ipykernel IPython ipywidgets logging matplotlib multiprocessing
    requests rich threading torch._dynamo torch._inductor torch._ops torch.distributed.device_mesh
    traitlets trainlab.crash trainlab.probes trainlab.sandbox trainlab.simulated_gpu
    trainlab.observing trainlab.tracing trainlab.widgets urllib3 zmq""".split()  # noqa: SIM905
)


def comes_from(cls: type, packages: tuple[str, ...]) -> bool:
    """Whether the class or a base is from one of these packages, whose names end in a dot."""
    return any(f"{base.__module__}.".startswith(packages) for base in cls.__mro__)


def needs_no_record(cls: type) -> bool:
    """Whether objects of this class can be left out of a snapshot."""
    if cls in (types.NoneType, object) or issubclass(cls, _VALUES + _TORCH_VALUES + _WEAK):
        return True
    if issubclass(cls, (torch.nn.Module, torch._C.Generator, threading.local, *_SHARED)):
        return False
    if issubclass(cls, threading.Thread):
        return not is_users(cls)
    return issubclass(cls, numbers.Number) or comes_from(cls, _INFRASTRUCTURE)


def records_of(things: Sequence[Any], cls: type) -> Iterator[Record]:
    """Yield the records that cover `things`, which all have exactly the class `cls`."""
    if issubclass(cls, type):
        for owner in filter(is_users, things):
            yield records.Attributes(owner, without={"__del__"} & vars(owner).keys())
            yield Record(owner.__bases__)
        return
    if issubclass(cls, types.ModuleType):
        for module in filter(is_users_module, things):
            yield records.Attributes(module, {x for x in vars(module) if x.startswith("__")})
        return
    if issubclass(cls, SynchronizedBase):
        yield Record(thing.get_obj() for thing in things)
        return
    if issubclass(cls, threading.local):
        yield records.Dicts([thing.__dict__ for thing in things], dict)
        return
    if issubclass(cls, threading.Thread):  # what a subclass adds, and not the thread's own state
        inherited = {*vars(threading.Thread()), "_tstate_lock"}
        yield from (records.Attributes(thing, without=inherited) for thing in things)
        yield Record([cls])
        return
    if comes_from(cls, ("pandas.core.generic.",)):
        yield from _data_frames(things)
        return
    if cls is list:
        things, cheaper = bulk_records.list_records(things)
        yield from cheaper
    elif cls is torch.Tensor:
        things, cheaper = bulk_records.tensor_records(things)
        yield from cheaper
    yield from _built_in_state(things, cls)
    if shows_attributes(cls):
        attributes = [object.__getattribute__(thing, "__dict__") for thing in things]
        yield records.Dicts(attributes, dict)
    if slots := _slots(cls):
        yield records.Variables(Variable.of_descriptor(slot, x) for x in things for slot in slots)
    if is_users(cls) or issubclass(cls, torch.nn.Module | torch.nn.Parameter):
        yield records.Classes(things, cls)


def _built_in_state(things: Sequence[Any], cls: type) -> Iterator[Record]:
    """Yield records for the state that the objects keep outside their attributes."""
    if issubclass(cls, torch.Tensor):
        yield records.Tensors(things)
    elif base := _base_among(cls, collections.OrderedDict, dict):
        yield records.Dicts(things, base)
    elif base := _base_among(cls, list, set, collections.deque):
        yield records.Collections(things, base)
    elif cls is tuple:
        yield records.Tuples(things)
    elif issubclass(cls, _IMMUTABLE):
        yield Record(gc.get_referents(*things))
    elif issubclass(cls, weakref.ref):
        yield Record(map(weakref.ref.__call__, things))
    elif cls is contextvars.ContextVar:
        yield Record(variable.get(None) for variable in things)
    elif issubclass(cls, np.random.Generator):
        yield Record(generator.bit_generator for generator in things)
    elif issubclass(cls, np.ndarray):
        yield Record(chain.from_iterable(x.flat for x in things if x.dtype == object))
    elif cls is types.FunctionType:
        yield from _functions(things)
    elif issubclass(cls, torch.jit.ScriptModule):
        yield from _scripted(things)
    elif access := _state_accessors(cls):
        yield records.States(things, *access)


def _base_among(cls: type, *bases: type) -> type | None:
    return next((base for base in bases if issubclass(cls, base)), None)


def _slots(cls: type) -> list[types.MemberDescriptorType]:
    owners = (x for x in cls.__mro__ if "__slots__" in vars(x) or x is collections.defaultdict)
    members = (member for owner in owners for member in vars(owner).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _functions(functions: Sequence[types.FunctionType]) -> Iterator[Record]:
    contents = vars(types.CellType)["cell_contents"]
    defaults = vars(types.FunctionType)["__defaults__"]
    cells = (cell for function in functions for cell in function.__closure__ or ())
    yield records.Variables(Variable.of_descriptor(contents, cell) for cell in cells)
    for function in functions:
        if is_library(function.__code__.co_filename):
            continue
        used, variables = names_used(function.__code__), function.__globals__
        yield records.Variables(Variable.of_key(variables, name) for name in used.assigned)
        yield records.ReadGlobals(Variable.of_key(variables, name) for name in used.read)
        imported = map(sys.modules.get, used.imported)
        yield records.Variables([Variable.of_descriptor(defaults, function)])
        yield Record([function.__kwdefaults__, *imported])


def _scripted(modules: Sequence[torch.jit.ScriptModule]) -> Iterator[Record]:
    """A scripted module keeps its attributes in C++, `training` among them."""

    def read(module: torch.jit.ScriptModule) -> dict[str, object]:
        return dict(torch._C._jit_debug_module_iterators(module._c)["named_attributes"])  # type: ignore[attr-defined]

    def write(module: torch.jit.ScriptModule, attributes: dict[str, object]) -> None:
        for name, value in attributes.items():
            if not isinstance(value, torch._C.ScriptModule):
                module._c.setattr(name, value)

    compiled = [module for module in modules if "_c" in vars(module)]
    yield records.States(compiled, read, write)
    yield Record(value for module in compiled for value in read(module).values())


class _FrameState(NamedTuple):
    manager: Any  # a shallow copy of pandas' private BlockManager
    ids: list[int]  # of the axes and the arrays
    kept_alive: list[object]  # so that no new object reuses one of those ids


def _data_frames(frames: Sequence[Any]) -> Iterator[Record]:
    """pandas changes a frame's manager in place, so a changed frame gets a saved manager.

    While the shallow copy lives, pandas 3 copies a column before it writes to it.
    """

    def axes_and_arrays(frame: Any) -> list[object]:
        return [*frame._mgr.axes, *(block.values for block in frame._mgr.blocks)]

    def read(frame: Any) -> _FrameState:
        parts = axes_and_arrays(frame)
        return _FrameState(frame._mgr.copy(deep=False), list(map(id, parts)), parts)

    def write(frame: object, saved: _FrameState) -> None:
        if list(map(id, axes_and_arrays(frame))) != saved.ids:
            vars(frame).update(_mgr=saved.manager.copy(deep=False))
            vars(frame).get("_item_cache", {}).clear()

    yield records.States(frames, read, write)
    yield Record(block.values for frame in frames for block in frame._mgr.blocks)


_Accessors = tuple[Callable[[Any], Any], Callable[[Any, Any], object]]  # a getter and a setter


def _state_accessors(cls: type) -> _Accessors | None:
    if issubclass(cls, torch._C.Generator | np.random.RandomState):
        return cls.get_state, cls.set_state
    if issubclass(cls, np.random.BitGenerator):  # its pickled state has the count of its spawns
        return _get_bit_generator, _set_bit_generator
    if issubclass(cls, random.Random) and not issubclass(cls, random.SystemRandom):
        return cls.getstate, cls.setstate
    if issubclass(cls, bytearray | array.array):
        return lambda x: x[:], _set_buffer
    if issubclass(cls, _C_VALUES):
        return bytes, _set_bytes
    if issubclass(cls, mmap.mmap):
        return _get_position, _set_position
    if issubclass(cls, io.StringIO | io.BytesIO):
        return cls.__getstate__, cls.__setstate__  # type: ignore[union-attr]
    if cls is tokenizers.Tokenizer:
        return lambda x: (x.truncation, x.padding), _set_tokenizer
    return None


def _get_bit_generator(generator: np.random.BitGenerator) -> object:
    return copy.deepcopy(generator.__getstate__())


def _set_bit_generator(generator: Any, state: object) -> None:
    generator.__setstate__(copy.deepcopy(state))


def _set_buffer(buffer: MutableSequence[object], saved: MutableSequence[object]) -> None:
    if buffer != saved:
        buffer[:] = saved


def _get_position(memory: mmap.mmap) -> int:
    return 0 if memory.closed else memory.tell()


def _set_position(memory: mmap.mmap, position: int) -> None:
    if not memory.closed:
        memory.seek(position)


def _set_bytes(value: "ctypes._CData", data: bytes) -> None:
    if bytes(value) != data:
        ctypes.memmove(ctypes.addressof(value), data, len(data))


def _set_tokenizer(backend: tokenizers.Tokenizer, state: Sequence[dict[str, Any] | None]) -> None:
    """A fast tokenizer keeps the settings of its last call, and saves them with itself."""
    truncation, padding = state
    if backend.truncation != truncation:
        if truncation:
            backend.enable_truncation(**truncation)
        else:
            backend.no_truncation()
    if backend.padding != padding:
        if padding:
            backend.enable_padding(**padding)
        else:
            backend.no_padding()
