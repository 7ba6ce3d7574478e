"""Tell the user's code from the libraries', and read the user's lines."""

import functools
import inspect
import itertools
import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import NamedTuple

from trainlab.wording import clipped

_LIBRARY_FOLDERS = (Path(__file__).parent, Path(sysconfig.get_path("stdlib")))
_INSTALLED = frozenset({"site-packages", "dist-packages"})
_WRITTEN_IN_C = 1 << 8  # the flag of a class whose attributes cannot be set


@dataclass(frozen=True)
class Line:
    """A line of the user's code. `file` is a file's name, or a cell's as in `Cell In[7]`."""

    file: str
    number: int
    function: str
    text: str
    last: int = field(default=0, compare=False)  # of an expression that spans several
    path: str = field(default="", compare=False, repr=False)  # as its code object has it
    columns: tuple[int, int] | None = field(default=None, compare=False, repr=False)

    def overlaps(self, other: "Line") -> bool:
        ends = (max(line.number, line.last) for line in (self, other))
        return self.file == other.file and max(self.number, other.number) <= min(ends)

    def __str__(self) -> str:
        place = f"{self.file}, line {self.number}"
        return f"{place}: {self.text}" if self.text else place


class Site(NamedTuple):
    """An instruction in the user's code. Cheap to record; `line` does the reading."""

    code: CodeType
    instruction: int

    @property
    def span(self) -> tuple[int, int]:
        """The first and last line of the expression that this instruction belongs to."""
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        first, last, *_ = next(positions)
        first = first or self.code.co_firstlineno
        return first, last or first

    @property
    def columns(self) -> tuple[int, int] | None:
        """Where that expression starts in its first line, and ends in its last."""
        positions = itertools.islice(self.code.co_positions(), self.instruction // 2, None)
        *_, start, end = next(positions)
        return None if start is None or end is None else (start, end)

    @property
    def line(self) -> Line:
        first, last = self.span
        file = self.code.co_filename
        lines = [text.strip() for text in linecache.getlines(file)[first - 1 : last]]
        if lines and lines[0].endswith(":"):  # a `for` or `with` spans its whole body
            del lines[1:]
        text = " ".join(lines).replace("( ", "(").replace(" )", ")")
        function = self.code.co_qualname.rpartition(".")[2]
        return Line(label_of(file), first, function, clipped(text, 160), last, file, self.columns)


@functools.cache
def is_library(filename: str) -> bool:
    """Whether a file is Python's, trainlab's or an installed package's."""
    path = PurePath(filename)
    return (
        filename.startswith(("<frozen", "<decorator-gen"))
        or not _INSTALLED.isdisjoint(path.parts)
        or any(map(path.is_relative_to, _LIBRARY_FOLDERS))
    )


def is_users_module(module: ModuleType) -> bool:
    variables = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
    file = variables.get("__file__")
    return variables.get("__name__") == "__main__" or (
        isinstance(file, str) and not is_library(file)
    )


def is_users(cls: type) -> bool:
    """Whether the user wrote this class."""
    name = str(cls.__module__)
    if isinstance(module := sys.modules.get(name), ModuleType):
        return is_users_module(module)
    return name.partition(".")[0] not in sys.modules and not cls.__flags__ & _WRITTEN_IN_C


def shows_attributes(cls: type) -> bool:
    """Whether its objects have a `__dict__`. Since Python 3.12, a `TypeVar` hides its own."""
    return bool(cls.__dictoffset__) and any("__dict__" in vars(base) for base in cls.__mro__)


def is_users_function(function: object) -> bool:
    """Whether it is a function or a method that the user wrote."""
    function = function.__func__ if isinstance(function, MethodType) else function
    return isinstance(function, FunctionType) and not is_library(function.__code__.co_filename)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def outward(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers, innermost first, as far as they belong to the user's program."""
    while frame is not None and frame.f_code is not call_program.__code__:
        yield frame
        frame = frame.f_back


def call_program(program: Callable[[], object]) -> None:
    """What called this is trainlab's launcher, and no part of the user's program."""
    program()


def label_of(filename: str) -> str:
    """What the user calls the place that a code object came from."""
    ipython = sys.modules.get("IPython")
    shell = ipython and ipython.get_ipython()
    describe = getattr(getattr(shell, "compile", None), "format_code_name", None)
    if describe and (label := describe(filename)):
        return " ".join(label)
    if cell := re.fullmatch(r"<ipython-input-(\d+)-\w+>", filename):  # IPython 7
        return f"Cell In[{cell[1]}]"
    if shell and filename in getattr(linecache, "_ipython_cache", ()):  # IPython 7 in a kernel
        number = _execution_count(filename, shell.history_manager.input_hist_parsed)
        return "a cell" if number is None else f"Cell In[{number}]"
    return "the timed cell" if filename.startswith("<timed") else Path(filename).name


def _execution_count(filename: str, inputs: Sequence[str]) -> int | None:
    """ipykernel names a cell's file by a hash, so its text is all that leads to its number."""
    lines = "".join(linecache.getlines(filename)).strip().splitlines()
    numbers = reversed(range(1, len(inputs)))
    return next((x for x in numbers if inputs[x].strip().splitlines() == lines), None)


def last_return(function: Callable[..., object]) -> Line | None:
    """The last `return` of a function that the user wrote."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or is_library(code.co_filename):
        return None
    last = max(line for _, _, line in code.co_lines() if line)
    lines = linecache.getlines(code.co_filename)
    for number in range(min(last, len(lines)), code.co_firstlineno, -1):
        if (text := lines[number - 1].strip()).startswith("return"):
            return Line(label_of(code.co_filename), number, code.co_name, clipped(text, 160))
    return None


def definition_of(function: object) -> Line | None:
    """Where a function or a method that the user wrote begins."""
    function = function.__func__ if isinstance(function, MethodType) else function
    inner = inspect.unwrap(function) if isinstance(function, FunctionType) else None
    code = getattr(inner, "__code__", None)
    if code is None or is_library(code.co_filename):
        return None
    file = code.co_filename
    return Line(label_of(file), code.co_firstlineno, code.co_name, "", path=file)


class SourceText(NamedTuple):
    name: str  # a file's path, from the working directory if it lies in there, or a cell's name
    text: str  # with its own line endings


def source_text(filename: str) -> SourceText | None:
    """None if it cannot be read, or if the file has changed since Python read it."""
    cached = "".join(linecache.getlines(filename))
    path, label = Path(filename), label_of(filename)
    if not cached:
        return None
    if label != path.name or not path.is_file():
        return SourceText(label, cached)
    try:
        text = path.read_bytes().decode()
    except (OSError, UnicodeDecodeError):
        return None
    if text.removeprefix("\ufeff").replace("\r\n", "\n").rstrip("\n") != cached.rstrip("\n"):
        return None
    path, here = path.absolute(), Path.cwd()
    return SourceText(
        (path.relative_to(here) if path.is_relative_to(here) else path).as_posix(), text
    )
