"""What a reader is told about an answer."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ParamSpec

from trainlab.wording import clipped

Answer = ParamSpec("Answer")


@dataclass(frozen=True)
class Verdict:
    solved: bool
    remark: str

    def __repr__(self) -> str:
        return f"{'✓ Solved.' if self.solved else '✗ Not yet.'} {self.remark}"


def exercise(
    praise: str,
) -> Callable[[Callable[Answer, Iterator[str]]], Callable[Answer, Verdict]]:
    """Make a checker of a function that yields objections. Only the first is worked out."""

    def decorate(objections: Callable[Answer, Iterator[str]]) -> Callable[Answer, Verdict]:
        @functools.wraps(objections)
        def judge(*args: Answer.args, **kwargs: Answer.kwargs) -> Verdict:
            try:
                objection = next(objections(*args, **kwargs), None)
            except Exception as error:  # noqa: BLE001 - this runs the reader's code
                objection = f"It raises {type(error).__name__}: {clipped(str(error), 160)}"
            return Verdict(objection is None, objection or praise)

        return judge

    return decorate
