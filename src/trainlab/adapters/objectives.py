"""What an adapter tells of an objective that compares answers."""

import contextlib
import inspect
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from torch import nn

from trainlab.facts.objectives import Completion, LossKind, ReferenceKind, Sampling
from trainlab.wording import counted


class PairFormat(NamedTuple):
    """How a library stores pairs as ids, and what it does with those that are too long."""

    prompt: str | None  # the column, unless each answer's holds the prompt too
    chosen: str
    rejected: str
    limit: int | None
    setting: str | None  # the expression for the limit, if the collator applies it
    keeps_end: bool


class ReferenceModel(NamedTuple):
    kind: ReferenceKind
    variable: str
    model: nn.Module  # the policy itself, unless the kind is "model"
    has_trained: bool  # the policy has, and so has left its starting point
    beta: float | None = None
    is_guess: bool = False  # only its name says that it is a reference
    # Within `active` the model is the reference. Both models run within `precision`.
    active: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    precision: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    # From a batch: one row's ids, which of them count, and their stored log-probability.
    stored: Callable[[Any], tuple[Any, Any, float]] | None = None


class Reward(NamedTuple):
    name: str
    weight: float
    function: Callable[..., object]  # takes keywords, and returns what the user's does
    original: object


def missing_arguments(function: Any, keywords: Container[str]) -> tuple[str, ...]:
    """Those that it needs, and that are not among the keywords."""
    parameters = inspect.signature(function).parameters.values()
    named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return tuple(x.name for x in named if x.default is x.empty and x.name not in keywords)


def wrong_count(rewards: int, completions: int) -> str:
    return f"{counted(rewards, 'reward')} for {counted(completions, 'completion')}"


class Generated(NamedTuple):
    completions: list[Completion]
    keywords: Mapping[str, Any]  # that each reward function gets
    interrupted: bool  # before the trainer's own limit


class Generator(Protocol):
    """A trainer that learns from completions which it generates and scores."""

    def sampling(self) -> Sampling: ...

    def rewards(self) -> list[Reward]: ...

    def generate(self, batch: Sequence[object], seconds: float, limit: int | None) -> Generated:
        """Complete each row's prompt, and score nothing. Call it inside a rehearsal."""


class EmbeddingLoss(NamedTuple):
    name: str
    kind: LossKind
    symmetric: bool
    label_columns: tuple[str, ...]  # the first of these that a row has is its label
    own_columns: tuple[str, ...]  # that the library adds. Any other is an input
