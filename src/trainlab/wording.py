"""How numbers, lists and the user's own text are written, in findings and views alike."""

import keyword
import reprlib
import textwrap
from collections.abc import Iterable

_SHORT = reprlib.Repr()
_SHORT.maxstring = 60


def counted(count: int, noun: str, plural: str | None = None) -> str:
    """`1 row`, `2,000 rows`."""
    if count != 1:
        noun = plural or f"{noun}s"
    return f"{count:,} {noun}"


def listed(items: Iterable[object], most: int = 4) -> str:
    """`a`, `a and b`, `a, b, c, d and 7 more`."""
    words = [str(item) for item in items]
    if len(words) > most:
        words[most:] = [f"{len(words) - most:,} more"]
    parts = [", ".join(words[:-1]), *words[-1:]]
    return " and ".join(part for part in parts if part)


def layer(path: str) -> str:
    """`encoder.norm`; but `layer 2` for a member of a Sequential, which would read as a number."""
    return f"layer {path}" if path.isdigit() else path


def field(name: str) -> str:
    """A batch's field as it is written in code: the first of a tuple is `batch[0]`."""
    return f"batch{name}" if name.startswith("[") else name


def size(nbytes: float) -> str:
    """`512 B`, `1.5 MB`, `50.3 GB`, in decimal units."""
    for unit, scale in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            amount = nbytes / scale
            return f"{amount:,.0f} {unit}" if amount >= 100 else f"{amount:.1f} {unit}"
    return f"{nbytes:.0f} B"


def duration(seconds: float) -> str:
    """`12 ms`, `4.1 s`, `13 min`, `2.5 h`, `3.0 days`."""
    for unit, scale, least in (("days", 86400, 2), ("h", 3600, 2), ("min", 60, 2), ("s", 1, 1)):
        if (amount := seconds / scale) >= least:
            return f"{amount:,.0f} {unit}" if amount >= 10 else f"{amount:.1f} {unit}"
    return f"{seconds * 1e3:.0f} ms" if seconds >= 0.01 else f"{seconds * 1e3:.1f} ms"


def percent(share: float) -> str:
    """`265%`, `12%`; with decimals where it would read as none or as all: `0.031%`, `99.6%`."""
    if 0 < share < 0.01:
        return f"{100 * share:.2g}%"
    return f"{share:.1%}" if 0.99 < share < 1 else f"{share:,.0%}"


def rate(value: float) -> str:
    """A learning rate as people type it: `3e-5`, `0.01`, `1`."""
    if value >= 0.01 or not value:
        return f"{float(f'{value:.3g}'):g}"
    digits, exponent = f"{value:.2e}".split("e")
    return f"{float(digits):g}e{int(exponent)}"


def quoted(text: str) -> str:
    """The user's text on one line, in quotes, cut in the middle if it is long."""
    return _SHORT.repr(text)


def clipped(text: str, width: int = 300) -> str:
    """A message or a line of code on one line of at most `width` characters."""
    text = " ".join(text.split())
    return text if len(text) <= width else text[: width - 1] + "…"


def error_text(error: BaseException, width: int = 100) -> str:
    """`ValueError: its message`, on one line."""
    return f"{type(error).__name__}: {clipped(str(error), width)}"


def encodable(text: str) -> str:
    """A file's name that is not UTF-8 holds surrogates, which no output takes."""
    return text.encode("utf-8", "backslashreplace").decode()


def snippet(code: str) -> str:
    """Suggested code, from an indented triple-quoted string."""
    return textwrap.dedent(code).strip()


def submodule(model: str, path: str) -> str:
    """The expression for a module, from its path as `named_modules` gives it."""
    if all(name.isidentifier() and not keyword.iskeyword(name) for name in path.split(".")):
        return f"{model}.{path}"
    return f"{model}.get_submodule({path!r})" if path else model


def attribute(model: str, path: str) -> str:
    """The expression for what a model holds, from a path such as `blocks[0].mask` or `[2].mask`."""
    return f"{model}{path}" if not path or path.startswith("[") else f"{model}.{path}"
