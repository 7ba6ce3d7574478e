"""Send one thread's file calls to an overlay, and stop it from starting what would escape it."""

import contextlib
import functools
import importlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from trainlab.sandbox.file_handlers import HANDLERS, SAVE_SCRIPT, WRITING, Handler, is_path
from trainlab.sandbox.overlay import Overlay
from trainlab.sandbox.per_thread import Everywhere, PerThread
from trainlab.sandbox.refusal import refuse
from trainlab.simulated_gpu.stand_ins.patch import Patch, applied
from trainlab.source import is_library, module_of, outward

# These write their own caches, and read them back in ways that no overlay would see.
_KEEP_CACHES = (
    *("importlib.", "multiprocessing.", "filelock.", "huggingface_hub.file_download."),
    *("evaluate.", "datasets.fingerprint.", "triton.", "numba.", "torch._inductor."),
    "torch.utils.cpp_extension.",
)
_CHANGES = frozenset(
    """open os.chmod os.chown os.link os.mkdir os.remove os.rename os.rmdir os.symlink os.truncate
    os.utime""".split()  # noqa: SIM905
)
# The others are redirected if the user has imported them.
_IMPORTED_FIRST = ("safetensors", "pyarrow", "sqlite3")


class _Redirected:
    """Takes the place of a function or a class. It is the real one to a thread with no overlay."""

    def __init__(self, real: Any, handle: Handler) -> None:
        self.__wrapped__, self._handle = real, handle

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (overlay := overlays.value) is None or _is_keeping_a_cache():
            return self.__wrapped__(*args, **kwargs)
        with overlays.holding(None):
            return self._handle(overlay, self._with(overlay), *args, **kwargs)

    def _with(self, overlay: Overlay) -> Any:
        """The real function, which may call the user's code: an `opener`, for one."""

        def real(*args: Any, **kwargs: Any) -> Any:
            with overlays.holding(overlay if "opener" in kwargs else None):
                return self.__wrapped__(*args, **kwargs)

        return real

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __eq__(self, other: object) -> bool:  # as in `os.stat in os.supports_dir_fd`
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __instancecheck__(self, thing: object) -> bool:
        return isinstance(thing, self.__wrapped__)

    def __mro_entries__(self, _: object) -> tuple[type]:
        return (self.__wrapped__,)


def redirected(function: Any) -> Any:
    """What takes the place of a file function, for a reference to it that no module holds."""
    return _replacements.get(id(function))


_replacements: dict[int, _Redirected] = {}  # by the id of the real function


def _is_keeping_a_cache() -> bool:
    for frame in outward(sys._getframe(2)):
        module = f"{module_of(frame)}."
        if not is_library(frame.f_code.co_filename) or module.startswith("trainlab.probes."):
            return False
        if module.startswith(_KEEP_CACHES):
            return True
    return False


def _refusing(owner: type, method: str, what: str) -> Patch:
    """A thread or a process is outside the sandbox. Libraries may start them for their own ends."""
    real = getattr(owner, method)

    @functools.wraps(real)
    def start(*args: Any, **kwargs: Any) -> Any:
        if overlays.value is not None:
            callers = outward(sys._getframe(1))
            caller = next(
                x for x in callers if module_of(x).split(".")[0] not in sys.stdlib_module_names
            )
            if not is_library(caller.f_code.co_filename):
                refuse(f"{caller.f_code.co_name} would start {what}, whose work cannot be put back")
        return real(*args, **kwargs)

    return Patch(owner, method, start)


def _saving_scripts(owner: type) -> Patch:
    save = _Redirected(vars(owner)["save"], SAVE_SCRIPT)
    return Patch(owner, "save", lambda *args, **kwargs: save(*args, **kwargs))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse a change that got past the redirection, through a reference that a library keeps."""
    if event not in _CHANGES or (overlay := overlays.value) is None:
        return
    if not is_path(path := arguments[0]) or (event == "open" and not arguments[2] & WRITING):
        return
    if not (overlay.owns(path) or _is_keeping_a_cache()):
        refuse(f"it would change {os.fsdecode(path)} in a way that cannot be redirected")


@functools.cache
def _start_auditing() -> None:
    """Python cannot remove an audit hook. Outside a sandbox this one returns at once."""
    sys.addaudithook(_audit)


@contextlib.contextmanager
def _installed() -> Iterator[None]:
    _start_auditing()
    for target, handle in HANDLERS.items():
        module, _, name = target.partition(":")
        if module.startswith(_IMPORTED_FIRST):
            with contextlib.suppress(ImportError):  # a part that this build was made without
                importlib.import_module(module)
        if (real := getattr(sys.modules.get(module), name, None)) is not None:
            _replacements.setdefault(id(real), _Redirected(real, handle))
    patches = [
        _refusing(threading.Thread, "start", "a thread"),
        _refusing(BaseProcess, "start", "a process"),
        _refusing(subprocess.Popen, "__init__", "a program"),
        _saving_scripts(torch.jit._script.RecursiveScriptModule),
    ]
    with (
        _everywhere.replaced([(x.__wrapped__, x) for x in _replacements.values()]),
        applied(patches),
    ):
        yield


_everywhere = Everywhere()
overlays: PerThread[Overlay] = PerThread(_installed)
