"""Send one thread's file calls to an overlay, and stop it from starting what would escape it."""

import contextlib
import functools
import importlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

import torch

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
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT
Handler = Callable[..., Any]  # takes the overlay, the real function, and that one's arguments


class _Argument(NamedTuple):
    """The argument that holds a function's path."""

    place: int
    keyword: str

    def get(self, args: Any, kwargs: dict[str, Any], default: Any = None) -> Any:
        return args[self.place] if self.place < len(args) else kwargs.get(self.keyword, default)

    def set(self, args: Any, kwargs: dict[str, Any], value: Any) -> tuple[Any, dict[str, Any]]:
        if self.place < len(args):
            return (*args[: self.place], value, *args[self.place + 1 :]), kwargs
        return args, kwargs | {self.keyword: value}


def _is_path(thing: object) -> bool:
    return isinstance(thing, str | bytes | os.PathLike) and "://" not in os.fsdecode(thing)


def _path(access: str | Callable[..., str], place: int = 0, keyword: str = "path") -> Handler:
    """For a function of one path. `access` is the overlay's method, or picks it from the call."""
    argument = _Argument(place, keyword)

    def handle(overlay: Overlay, real: Any, *args: Any, **kwargs: Any) -> Any:
        method = access if isinstance(access, str) else access(args, kwargs)
        path = argument.get(args, kwargs)
        if _is_path(path) and not (method == "to_read" and overlay.is_empty):
            if method != "to_read":
                _require_whole_path(kwargs)
            if kwargs.get("dir_fd") is None:
                args, kwargs = argument.set(args, kwargs, getattr(overlay, method)(path))
        return real(*args, **kwargs)

    return handle


def _require_whole_path(kwargs: dict[str, Any]) -> None:
    if any(key.endswith("dir_fd") and value is not None for key, value in kwargs.items()):
        refuse("it would change a file through an open folder")


def _by_mode(args: Any, kwargs: dict[str, Any]) -> str:
    mode = str(_Argument(1, "mode").get(args, kwargs, "r"))
    if "x" in mode or "w" in mode:
        return "to_create" if "x" in mode else "to_write"
    return "to_update" if "a" in mode or "+" in mode else "to_read"


def _by_flags(args: Any, kwargs: dict[str, Any]) -> str:
    flags = _Argument(1, "flags").get(args, kwargs, 0)
    if flags & os.O_EXCL and flags & os.O_CREAT:
        return "to_create"
    if flags & os.O_TRUNC and flags & os.O_CREAT:
        return "to_write"
    return "to_update" if flags & _WRITING else "to_read"


def _remove(
    overlay: Overlay, _: Any, path: Any, ignore_errors: bool = False, *__: Any, **kwargs: Any
) -> None:
    _require_whole_path(kwargs)
    with contextlib.suppress(*[OSError] * bool(ignore_errors)):
        overlay.remove(path)


def _move(overlay: Overlay, _: Any, src: Any, dst: Any, **kwargs: Any) -> None:
    _require_whole_path(kwargs)
    overlay.move(src, dst)


def _link(overlay: Overlay, _: Any, src: Any, dst: Any, **__: Any) -> None:
    """A copy serves, and cannot be written through."""
    shutil.copyfile(overlay.to_update(src), overlay.to_create(dst))


def _symlink(overlay: Overlay, real: Any, src: Any, dst: Any, *_: Any, **__: Any) -> None:
    target = os.path.join(os.path.dirname(dst), src)  # noqa: PTH118, PTH120  These may be bytes.
    real(overlay.to_update(target), overlay.to_create(dst))


def _set_attributes(overlay: Overlay, real: Any, path: Any, *args: Any, **kwargs: Any) -> None:
    """Of the overlay's own files. Nothing that follows depends on those of the others."""
    if not _is_path(path):
        real(path, *args, **kwargs)
    elif (now := overlay.to_read(path)) is not path:
        real(now, *args, **kwargs)


class _Listing:
    """What `os.scandir` returns."""

    def __init__(self, entries: list[os.DirEntry[str]]) -> None:
        self._entries = iter(entries)

    def __next__(self) -> os.DirEntry[str]:
        return next(self._entries)

    def __iter__(self) -> "_Listing":
        return self

    def close(self, *_: object) -> None:
        self._entries = iter(())

    __enter__, __exit__ = __iter__, close


def _listing(result: Callable[[list[os.DirEntry[str]]], Any]) -> Handler:
    def handle(overlay: Overlay, real: Any, path: Any = ".") -> Any:
        untouched = overlay.is_empty or not isinstance(path, str | os.PathLike)
        return real(path) if untouched else result(overlay.entries(path))

    return handle


def _temporary_folder(overlay: Overlay, real: Any) -> Any:
    """New temporary files are real, so that programs and native code can open them."""
    callers = (module_of(frame) for frame in outward(sys._getframe()))
    caller = next(name for name in callers if name != __name__)
    return str(overlay.folder) if caller == "tempfile" else real()


def _shell(_: Overlay, __: Any, command: Any) -> None:
    refuse(f"it would run the command {command!r}")


_HANDLERS: dict[str, Handler] = {
    "io:open": _path(_by_mode, keyword="file"),
    "io:FileIO": _path(_by_mode, keyword="file"),
    "os:open": _path(_by_flags),
    **dict.fromkeys(["os:stat", "os:lstat", "os:access", "os:readlink"], _path("to_read")),
    **dict.fromkeys(["os:listxattr", "os:getxattr"], _path("to_read")),
    "os:mkdir": _path("to_create"),
    "os:truncate": _path("to_update"),
    "os:listdir": _listing(lambda entries: [entry.name for entry in entries]),
    "os:scandir": _listing(_Listing),
    **dict.fromkeys(["os:remove", "os:unlink", "os:rmdir", "shutil:rmtree"], _remove),
    **dict.fromkeys(["os:rename", "os:replace"], _move),
    **dict.fromkeys(["os:chmod", "os:chown", "os:utime", "os:setxattr"], _set_attributes),
    "os:link": _link,
    "os:symlink": _symlink,
    "os:system": _shell,
    "tempfile:gettempdir": _temporary_folder,
    "numpy.lib._datasource:open": _path(_by_mode),  # which keeps `open` in a table of its own
    # The rest open their files in native code.
    "torch.serialization:_open_zipfile_writer": _path("to_write"),
    "torch.jit:save": _path("to_write", 1, "f"),
    "torch.jit:load": _path("to_read", 0, "f"),
    "safetensors:serialize_file": _path("to_write", 1, "filename"),
    "safetensors:safe_open": _path("to_read", keyword="filename"),
    "pyarrow:OSFile": _path(_by_mode),
    "pyarrow:memory_map": _path(_by_mode),
    "pyarrow:output_stream": _path("to_write", keyword="source"),
    "pyarrow.parquet:ParquetWriter": _path("to_write", keyword="where"),
    "pyarrow.parquet:read_table": _path("to_read", keyword="source"),
    "pyarrow.feather:write_feather": _path("to_write", 1, "dest"),
    "pyarrow.ipc:new_file": _path("to_write", keyword="sink"),
    "pyarrow.ipc:new_stream": _path("to_write", keyword="sink"),
    "pyarrow.csv:write_csv": _path("to_write", 1, "output_file"),
    "pyarrow.dataset:write_dataset": _path("to_write", 1, "base_dir"),
    "sqlite3:connect": _path(
        lambda args, _: "to_read" if ":memory:" in args else "to_update", 0, "database"
    ),
    "h5py:File": _path(_by_mode, keyword="name"),
    "cv2:imwrite": _path("to_write", keyword="filename"),
}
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
        if not is_library(frame.f_code.co_filename) or module_of(frame) == "trainlab.api":
            return False
        if f"{module_of(frame)}.".startswith(_KEEP_CACHES):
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
    save = _Redirected(vars(owner)["save"], _path("to_write", 1, "f"))
    return Patch(owner, "save", lambda *args, **kwargs: save(*args, **kwargs))


def _audit(event: str, arguments: tuple[Any, ...]) -> None:
    """Refuse a change that got past the redirection, through a reference that a library keeps."""
    if event not in _CHANGES or (overlay := overlays.value) is None:
        return
    if not _is_path(path := arguments[0]) or (event == "open" and not arguments[2] & _WRITING):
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
    for target, handle in _HANDLERS.items():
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
