"""What a traceback says."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

from trainlab.facts.objectives import Groups
from trainlab.facts.trace import Failure
from trainlab.source import Line

# For weights that could not be loaded: each key's shape in the file, then in the model.
Mismatched: TypeAlias = Mapping[str, tuple[tuple[int, ...], tuple[int, ...]]]


@dataclass(frozen=True)
class Join:
    """A list of arrays that could not be made one."""

    function: str  # as the user wrote it: `torch.cat`
    parts: str  # their expression for the list
    count: int
    first: tuple[int, ...]  # the shape of its first item
    odd: tuple[int, ...]  # and of the first that does not fit
    place: int  # of that item
    axis: int | None  # None if the function adds an axis, as `stack` does


@dataclass(frozen=True)
class Crash:
    failure: Failure
    step: int | None = None  # the library's count, when it failed
    callers: tuple[Line, ...] = ()  # the user's lines that led to it, outermost first
    in_worker: bool = False  # of a DataLoader
    cuda_lost: bool = False  # a device-side assert: no CUDA tensor can be read any more
    memory: Mapping[str, int] = field(default_factory=dict)  # bytes by holder, if it ran out
    batch_shape: tuple[int, ...] = ()
    mismatched: Mismatched = field(default_factory=dict)
    join: Join | None = None  # that failed
    scoring: Groups | None = None  # with the one reward function at which it failed
    stopped_for: str | None = None  # the code of the finding for which a watch stopped the run

    @property
    def reason_not_to_run(self) -> str | None:
        """Why the model must not be run again now."""
        if self.cuda_lost:
            return "no CUDA tensor can be read after a device-side assert"
        return "memory has run out" if self.failure.out_of_memory else None
