"""Refuse one thread's use of the network."""

import contextlib
import functools
import socket
import ssl
from collections.abc import Callable, Iterator

from trainlab.patching import Patch, applied
from trainlab.sandbox.per_thread import PerThread
from trainlab.sandbox.refusal import refusals_reported, refuse

# A connection that is open already, as the Hub's client keeps one, only sends.
_CALLS = ((socket, "getaddrinfo"), (socket.socket, "connect"), (ssl.SSLSocket, "send"))


@contextlib.contextmanager
def offline() -> Iterator[None]:
    """Raise `CannotCheck` if the block is about to use the network."""
    with refusals_reported(), _is_offline.holding(True):
        yield


def _guarded(real: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(real)
    def call(*args: object, **kwargs: object) -> object:
        if _is_offline.value:
            refuse("it would use the network")
        return real(*args, **kwargs)

    return call


_is_offline: PerThread[bool] = PerThread(
    lambda: applied([Patch(owner, name, _guarded(getattr(owner, name))) for owner, name in _CALLS])
)
