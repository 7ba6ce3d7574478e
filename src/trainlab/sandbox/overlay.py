"""A private layer over the file system, which takes one run's writes, moves and deletions.

The run reads back what it wrote. The user's files are only ever read.
"""

import errno
import functools
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

from trainlab.sandbox.refusal import refuse

_MOST_COPIED_BYTES = 256e6


class Overlay:
    """Its methods call the real file functions, so the caller must not redirect them."""

    def __init__(self) -> None:
        self._removed: set[Path] = set()

    @functools.cached_property
    def folder(self) -> Path:
        """trainlab's own, where anything may be written."""
        return Path(tempfile.mkdtemp(prefix="trainlab-")).resolve()

    @property
    def is_empty(self) -> bool:
        return "folder" not in vars(self)

    def owns(self, path: Any) -> bool:
        return not self.is_empty and Path(os.fsdecode(path)).is_relative_to(self.folder)

    def discard(self) -> None:
        if not self.is_empty:
            shutil.rmtree(self.folder, ignore_errors=True)

    def to_read(self, path: Any) -> Any:
        """Where a file or folder is now."""
        real, copy = self._both(path)
        hidden = self._is_removed(real) or (copy.exists() and not (real.is_dir() and copy.is_dir()))
        return str(copy) if hidden else path

    def to_write(self, path: Any) -> str:
        """Where to make a file or folder. As on disk, its parent has to exist."""
        real, copy = self._both(path)
        if not Path(self.to_read(real.parent)).is_dir():
            raise _error(errno.ENOENT, path)
        copy.parent.mkdir(parents=True, exist_ok=True)
        return str(copy)

    def to_update(self, path: Any) -> str:
        """Where to change a file that keeps its contents."""
        source, copy = Path(self.to_read(path)), Path(self.to_write(path))
        if source.is_file() and not copy.exists():
            _copy(source, copy)
        return str(copy)

    def to_create(self, path: Any) -> str:
        """Where to make something that must not exist yet."""
        if os.path.lexists(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        return self.to_write(path)

    def remove(self, path: Any) -> None:
        """A file, or a folder with all that it holds."""
        if not os.path.lexists(self.to_read(path)):
            raise _error(errno.ENOENT, path)
        real, copy = self._both(path)
        if copy.is_dir() and not copy.is_symlink():
            shutil.rmtree(copy)
        else:
            copy.unlink(missing_ok=True)
        self._removed.add(real)

    def move(self, source: Any, target: Any) -> None:
        if self._both(source) == self._both(target):
            return
        now, (_, copy) = Path(self.to_read(source)), self._both(source)
        if not os.path.lexists(now):
            raise _error(errno.ENOENT, source)
        if os.path.lexists(self.to_read(target)):
            self.remove(target)
        destination = Path(self.to_write(target))
        if now == copy:
            now.rename(destination)
            self._removed.add(self._both(source)[0])
            return
        if now.is_dir():
            destination.mkdir()
            for entry in self.entries(source):
                self.move(Path(source, entry.name), Path(target, entry.name))
        else:
            _copy(now, destination)
        self.remove(source)

    def entries(self, folder: Any) -> list[os.DirEntry[str]]:
        real, copy = self._both(folder)
        with os.scandir(self.to_read(folder)) as listing:
            found = {entry.name: entry for entry in listing}
        found = {name: x for name, x in found.items() if real / name not in self._removed}
        if copy.is_dir():
            with os.scandir(copy) as listing:
                found |= {x.name: x for x in listing if not (x.is_dir() and x.name in found)}
        return list(found.values())

    def _both(self, path: Any) -> tuple[Path, Path]:
        """A path's one spelling, and its place in the overlay."""
        absolute = Path(os.path.abspath(os.fsdecode(path)))  # noqa: PTH100  It also drops "..".
        real = absolute.parent.resolve() / absolute.name
        if real.is_relative_to(self.folder):
            return real, real
        drive = real.drive.replace(":", "").lstrip("\\")
        return real, self.folder.joinpath("files", drive, *real.parts[1:])

    def _is_removed(self, real: Path) -> bool:
        return real in self._removed or not self._removed.isdisjoint(real.parents)


def _copy(source: Path, target: Path) -> None:
    if source.stat().st_size > _MOST_COPIED_BYTES:
        refuse(f"it would change the file {source}, which is too large to work on a copy of")
    shutil.copyfile(source, target)


def _error(number: int, path: Any) -> OSError:
    return OSError(number, os.strerror(number), os.fspath(path))
