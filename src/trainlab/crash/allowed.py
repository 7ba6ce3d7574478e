"""What may be called when the user has not asked for anything to run.

It is what a training library itself calls to make a batch or a loss, and torch's own functions.
"""

import dataclasses
import types
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch
import transformers

from trainlab.source import is_library, is_users
from trainlab.subject import given

_TORCH = tuple(
    f"torch.{part}."
    for part in """_C _tensor amp autograd cuda.amp distributions fft functional linalg nn optim
    special utils.checkpoint utils.data""".split()  # noqa: SIM905
)
_PURE = (
    *(abs, all, any, bool, dict, enumerate, float, int, isinstance, len, list, max, min, range),
    *(round, slice, sum, tuple, zip, np.array, np.asarray, np.concatenate, np.stack),
    *(torch.Tensor, torch.Size, torch.device, torch.as_tensor, torch.tensor),
)
_OF_A_MODULE = frozenset({"forward", "generate", "compute_loss", "training_step"})
_OF_A_TOKENIZER = frozenset({"encode", "decode", "batch_decode", "pad", "apply_chat_template"})
_OF_AN_ARRAY = frozenset({"astype", "reshape", "squeeze", "transpose", "tolist", "argmax", "copy"})
_OF_A_CONTAINER = frozenset(
    {"append", "copy", "get", "items", "keys", "pop", "to", "update", "values"}
)
_OF_AN_ACCELERATOR = frozenset({"autocast", "backward"})
_CONTAINERS = (dict, list, transformers.BatchEncoding, transformers.BatchFeature)


def may_call(function: Any) -> bool:
    if isinstance(function, torch.nn.Module) or any(function is each for each in _PURE):
        return True
    if given.recognise(function) in ("tokenizer", "collate_fn"):
        return True
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, types.ModuleType | type):
        return _is_torchs(function)
    name = function.__name__
    if isinstance(owner, torch.nn.Module) and name in _OF_A_MODULE:
        return True
    if is_users_function(function):
        return False
    return (
        isinstance(owner, torch.Tensor)
        or _is_torchs(function)
        or (isinstance(owner, _CONTAINERS) and name in _OF_A_CONTAINER)
        or (isinstance(owner, np.ndarray) and name in _OF_AN_ARRAY)
        or (given.recognise(owner) == "tokenizer" and name in _OF_A_TOKENIZER)
        or (type(owner).__name__ == "Accelerator" and name in _OF_AN_ACCELERATOR)
    )


def may_pass(arguments: Iterable[Any]) -> bool:
    """A function among the arguments would be called in its turn."""
    functions = (x for x in arguments if callable(x) and not isinstance(x, type))
    return all(map(may_call, functions))


def may_operate_on(thing: object) -> bool:
    """Whether `+`, `[]` or a loop over it runs no method of the user's, a dataset's aside."""
    plain = (torch.Tensor, torch.nn.Module, torch.utils.data.Dataset, Mapping, tuple, list)
    return isinstance(thing, plain) or dataclasses.is_dataclass(thing) or not is_users(type(thing))


def is_users_function(function: Any) -> bool:
    function = function.__func__ if isinstance(function, types.MethodType) else function
    return isinstance(function, types.FunctionType) and not is_library(
        function.__code__.co_filename
    )


def _is_torchs(function: Any) -> bool:
    home = str(getattr(function, "__module__", None))
    if home == "torch":  # its operators and tensor types, and not `torch.save` or `torch.compile`
        return isinstance(function, types.BuiltinFunctionType | type)
    return f"{home}.".startswith(_TORCH) and not is_users_function(function)
