"""Tell where the user's code is at this moment, and what it calls its objects there."""

import collections
import functools
import inspect
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any, TypeAlias

from torch import nn

from trainlab.inspection import model_parts
from trainlab.inspection.variables import users_variables
from trainlab.source import Line, Site, is_users, shows_attributes
from trainlab.tracing.provenance import users_places

Place: TypeAlias = tuple[Site, ...]  # the user's instruction, and then those that led to it

_WRAPPED = ("scheduler", "optimizer", "_optimizer")  # by Accelerate and Lightning
_MOST_MEMBERS = 64


def here() -> Place:
    return tuple(site for _, site in users_places())


def lines_of(place: Place) -> tuple[Line, ...]:
    return tuple(_line_at(site, id(site.code)) for site in place)


@functools.lru_cache(maxsize=256)
def _line_at(site: Site, _: int) -> Line:
    """It takes the code's id too, since a cell that is run again compiles to an equal code."""
    return site.line


def line_of(place: Place) -> Line | None:
    return lines_of(place)[0] if place else None


def variables_of(frame: FrameType) -> dict[str, object]:
    """Its locals, and the globals that its code names."""
    own = frame.f_locals
    named = {x: frame.f_globals[x] for x in frame.f_code.co_names if x in frame.f_globals}
    variables = {**named, **own}
    # Before Python 3.13 the frame keeps this copy of its locals, and so their tensors' memory.
    is_copy = type(own) is dict and frame.f_code.co_flags & inspect.CO_OPTIMIZED
    if is_copy and sys.getrefcount(own) == 3:  # with a fourth, the user has called `locals()`
        own.clear()
    return dict(users_variables([variables]))


def namespaces() -> list[Mapping[str, object]]:
    """The user's variables, the innermost first."""
    return [variables_of(frame) for frame, _ in users_places()]


def members_of(variables: Mapping[str, object]) -> Iterator[tuple[str, Any]]:
    """The variables, and then what lies directly in a small container or a user's object."""
    yield from variables.items()
    thing: Any
    for name, thing in variables.items():
        if type(thing) in (dict, collections.defaultdict) and len(thing) <= _MOST_MEMBERS:
            keys = [key for key in thing if type(key) in (str, int)]
            yield from ((f"{name}[{key!r}]", thing[key]) for key in keys)
        elif type(thing) in (list, tuple) and len(thing) <= _MOST_MEMBERS:
            yield from ((f"{name}[{place}]", x) for place, x in enumerate(thing))
        elif (
            is_users(type(thing)) and shows_attributes(type(thing)) and not isinstance(thing, type)
        ):
            attributes = users_variables([object.__getattribute__(thing, "__dict__")])
            yield from ((f"{name}.{key}", value) for key, value in attributes)


def named_objects() -> Iterator[tuple[str, Any]]:
    """The outermost first, since a helper's parameter has one name for many objects."""
    for variables in reversed(namespaces()):
        yield from members_of(variables)


def unwrapped(thing: object) -> Any:
    """The optimizer or the scheduler within a library's wrapper."""
    if type(thing).__module__.startswith(("accelerate.", "lightning.", "pytorch_lightning.")):
        attributes = getattr(thing, "__dict__", {})
        for name in _WRAPPED:
            if name in attributes and "step" in dir(type(thing)):
                return unwrapped(attributes[name])
    return thing


def model_around(module: nn.Module) -> tuple[nn.Module, str | None, str]:
    """The largest model that the user has and that holds this module, its name, and the path."""
    found: list[tuple[int, nn.Module, str, str]] = []
    for name, thing in named_objects():
        if issubclass(type(thing), nn.Module):
            model = model_parts.unwrapped(thing)
            paths = {id(layer): path for path, layer in model.named_modules()}
            if id(module) in paths:
                found.append((len(paths), model, name, paths[id(module)]))
    if not found:
        return module, None, ""
    _, model, name, path = max(found, key=lambda each: (each[0], each[2] != "self"))
    return model, None if name == "self" else name, path
