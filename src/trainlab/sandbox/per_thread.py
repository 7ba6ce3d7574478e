"""Patch the whole process for the sake of one thread."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from types import ModuleType
from typing import Generic, TypeVar

T = TypeVar("T")


class PerThread(Generic[T]):
    """A value for each thread, and the patches that read it.

    The patches are in place while any thread holds a value. They must leave a thread alone whose
    value is None.
    """

    def __init__(
        self, install: Callable[[], contextlib.AbstractContextManager[object]] | None = None
    ) -> None:
        self._install = install or contextlib.nullcontext
        self._local = threading.local()
        self._lock = threading.Lock()
        self._holders = 0
        self._installed = contextlib.ExitStack()

    @property
    def value(self) -> T | None:
        return getattr(self._local, "value", None)

    @contextlib.contextmanager
    def holding(self, value: T | None) -> Iterator[None]:
        with self._lock:
            if not self._holders:
                self._installed.enter_context(self._install())
            self._holders += 1
        before, self._local.value = self.value, value
        try:
            yield
        finally:
            self._local.value = before
            with self._lock:
                self._holders -= 1
                if not self._holders:
                    self._installed.close()


@contextlib.contextmanager
def replaced_everywhere(pairs: list[tuple[object, object]]) -> Iterator[None]:
    """Replace each function by its partner in every module, so that `from os import remove` too."""
    try:
        _rebind({id(original): replacement for original, replacement in pairs})
        yield
    finally:
        _rebind({id(replacement): original for original, replacement in pairs})


def _rebind(replacements: Mapping[int, object]) -> None:
    ids = set(replacements)
    for name, module in list(sys.modules.items()):
        # The import system calls the built-in modules directly, and writes only its own files.
        spared = name in ("posix", "nt", "_io") or name.startswith(str(__package__))
        if spared or not issubclass(type(module), ModuleType):
            continue
        variables = object.__getattribute__(module, "__dict__")  # a lazy module stays unloaded
        if not ids.isdisjoint(map(id, variables.values())):
            found = [(key, value) for key, value in list(variables.items()) if id(value) in ids]
            variables.update((key, replacements[id(value)]) for key, value in found)
