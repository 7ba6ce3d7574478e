"""Listen to torch without being seen by the model, by `torch.compile` or by a pickle.

A hook on a module is copied and saved with it, and a `TorchFunctionMode` is traced into every
compiled graph and turns off torch's fused paths. So this module wraps functions instead.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch
from torch._C._dynamo.eval_frame import get_eval_frame_callback
from torch._dynamo import eval_frame
from torch._dynamo.eval_frame import skip_code
from torch.jit._builtins import _get_builtin_table

from trainlab.finding import TrainingStopped
from trainlab.patching import Patch

T = TypeVar("T")
Listener: TypeAlias = Callable[..., None]
End: TypeAlias = Callable[[Any], None]  # takes a call's result, or the error that it raised
Begin: TypeAlias = Callable[..., End | None]


def hidden_from_compile(listen: Callable[..., T]) -> Callable[..., T | None]:
    """Wrap `listen`, so that `torch.compile` adds no graph and no graph break for it."""
    eagerly = torch.compiler.disable(listen)

    def listener(*args: object, **kwargs: object) -> T | None:
        __tracebackhide__ = True  # to IPython and pytest
        if torch.compiler.is_compiling():
            return None
        try:  # the wrapper that turns compiling off costs more than most listeners do
            return (listen if get_eval_frame_callback() is None else eagerly)(*args, **kwargs)
        except TrainingStopped as stopped:
            raise stopped.with_traceback(None)  # noqa: B904  Hide trainlab's frames.

    skip_code(listener.__code__)
    return listener


def before(
    owner: object,
    name: str,
    listen: Listener,
    can_wait: Callable[[tuple[Any, ...]], bool] | None = None,
) -> Patch:
    """Call `listen` with the same arguments before each call of `owner.name`.

    Where `can_wait` accepts the positional arguments, call it only if that call raises.
    """
    original = getattr(owner, name)
    listener, waits = hidden_from_compile(listen), can_wait and hidden_from_compile(can_wait)

    def wrapper(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if not (waits and waits(args)):
            listener(*args, **kwargs)
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        except (IndexError, RuntimeError):
            listener(*args, **kwargs)
            raise

    return Patch(owner, name, _in_place_of(original, wrapper))


def around(
    owner: object, name: str, begin: Begin, listens: Callable[[tuple[Any, ...]], bool]
) -> Patch:
    """Call `begin` with the arguments of each call, and what it returns with the outcome.

    `listens` is asked first, with the positional arguments. It must be quick, since every layer's
    call may pass here.
    """
    original = getattr(owner, name)
    begin_eagerly, end_eagerly = hidden_from_compile(begin), hidden_from_compile(_call)
    is_traced, listens_eagerly = torch.compiler.is_dynamo_compiling, torch.compiler.disable(listens)

    def wrapper(*args: object, **kwargs: object) -> object:
        __tracebackhide__ = True
        if is_traced():
            return original(*args, **kwargs)
        is_heard = (listens if get_eval_frame_callback() is None else listens_eagerly)(args)
        if not is_heard or not (end := begin_eagerly(*args, **kwargs)):
            return original(*args, **kwargs)
        try:
            result = original(*args, **kwargs)
        except BaseException as error:
            end_eagerly(end, error)
            raise
        end_eagerly(end, result)
        return result

    return Patch(owner, name, _in_place_of(original, wrapper))


def before_compiled_code(listen: Callable[[], None]) -> Patch:
    """Call `listen` when a function or a module that `torch.compile` made is about to run."""
    set_eval_frame = eval_frame._maybe_set_eval_frame

    def switch(callback: Any) -> Any:
        if callback is not None:
            listen()
        return set_eval_frame(callback)

    skip_code(switch.__code__)
    return Patch(eval_frame, "_maybe_set_eval_frame", switch)


def _in_place_of(original: Callable[..., object], wrapper: Callable[..., object]) -> object:
    skip_code(wrapper.__code__)
    builtins = _get_builtin_table()
    if operator := builtins.get(id(original)):  # TorchScript knows a native function by its id
        builtins[id(wrapper)] = operator
        weakref.finalize(wrapper, builtins.pop, id(wrapper), None)
    return functools.wraps(original)(wrapper)


def _call(end: End, outcome: object) -> None:
    end(outcome)
