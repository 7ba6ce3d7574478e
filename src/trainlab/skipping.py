"""A check that was not made."""

from typing import NamedTuple


class Skipped(NamedTuple):
    check: str
    reason: str
    traceback: str = ""  # of a fault in trainlab itself

    def __str__(self) -> str:
        return f"{self.check} ({self.reason})"


class CannotCheck(Exception):
    """A probe lacks what it needs. The message says what, and how to supply it."""
