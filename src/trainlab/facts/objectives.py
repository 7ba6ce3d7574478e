"""What an objective that compares answers is given: pairs, a reference, rewards, negatives."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlab.facts.trace import Failure
from trainlab.source import Line

Rows: TypeAlias = tuple[int, ...]
# Another way to call a reward function, which its author may have expected.
CallForm: TypeAlias = Literal["strings", "messages", "special tokens", "all columns"]
ReferenceKind: TypeAlias = Literal["model", "adapter off", "adapter copy", "stored"]
# What a loss over sentence embeddings makes of a row.
LossKind: TypeAlias = Literal[
    "in-batch", "triplet", "by class", "cosine", "binary", "probability", "ranked", "other"
]


@dataclass(frozen=True)
class Pairs:
    """The chosen and rejected answers of the training data."""

    read: int  # without those that the trainer has dropped
    whole: bool
    limit: int | None  # on a prompt and an answer together
    setting: str | None  # the collator's attribute that holds the limit, as an expression
    longest: int | None  # before the cut, if that is known
    identical: Rows = ()  # before any cut
    identical_once_cut: Rows = ()
    cut: Rows = ()  # an answer loses its end, and the two still differ
    promptless: Rows = ()  # cut from the left, past the whole prompt
    reversed: Rows = ()  # another row has the same two answers, the other way round
    outscored: Rows = ()  # the dataset's own scores prefer the rejected answer
    score_columns: tuple[str, ...] = ()
    dropped: int = 0


@dataclass(frozen=True)
class Reference:
    """The model that a policy is kept close to. A gap is in log-probability per token."""

    kind: ReferenceKind
    variable: str  # the expression for it, if it is a model of its own
    checkpoint: str = ""
    beta: float | None = None  # None unless the loss is nothing without it
    shared: tuple[str, ...] = ()  # the policy's trainable weights that it holds too
    gap: float | None = None  # from the policy, before training
    dropout_gap: float | None = None  # of the policy from itself, in training mode
    rounding: float = 0.0  # the largest gap that precision alone explains


@dataclass(frozen=True)
class Scoring:
    """Where the loss reads the rows of one batch, of a model that reads one token of each."""

    rows: int
    padded: int
    at_padding: int
    early: int  # at a real token, after which a decoder has more to read
    pad_id: int | None  # that the batch is padded with
    pads_left: bool


@dataclass(frozen=True)
class Sampling:
    """How a trainer generates the completions that it learns from."""

    group_size: int
    limit: int | None  # of a completion's tokens
    masks_unfinished: bool
    greedy_by: str | None  # the setting that leaves one choice of token, as `top_k=1`


@dataclass(frozen=True)
class Completion:
    text: str
    tokens: int
    finished: bool
    passed_end: str | None = None  # the end of its turn, at which generation did not stop


@dataclass(frozen=True)
class RewardFunction:
    name: str
    weight: float
    defined_at: Line | None = None
    values: tuple[float | None, ...] = ()  # one for each completion
    failure: Failure | None = None
    malformed: str | None = None  # what it returned, if that is not one number for each
    lacks: tuple[str, ...] = ()  # the arguments that it needs, and is not given
    declined: int = 0  # the rows that it was tried on, if it gave none of them a number
    expects: CallForm | None = None  # called so, it stops failing or being constant

    @property
    def numbers(self) -> list[float]:
        return [x for x in self.values if x is not None and not math.isnan(x)]

    @property
    def is_constant(self) -> bool:
        return len(set(self.numbers)) == 1


@dataclass(frozen=True)
class Groups:
    """Completions that the policy really wrote, with those of one prompt side by side."""

    size: int
    completions: tuple[Completion, ...] = ()
    functions: tuple[RewardFunction, ...] = ()
    as_messages: bool = False
    columns: tuple[str, ...] = ()  # of the dataset, that the reward functions get
    dropped_columns: tuple[str, ...] = ()
    has_every_prompt: bool = False
    with_more_room: "Groups | None" = None  # for the first prompts, under a higher limit
    failure: Failure | None = None  # of generation

    @property
    def count(self) -> int:
        return len(self.completions) // self.size

    @property
    def is_scored(self) -> bool:
        wanted = len(self.completions)
        return wanted > 0 and all(len(each.values) == wanted for each in self.functions)

    @property
    def rewards(self) -> list[list[float | None]]:
        """Each group's weighted sums. None is for a completion that no function scores."""
        totals: list[float | None] = []
        for values in zip(*(each.values for each in self.functions), strict=False):
            weighted = zip(self.functions, values, strict=True)
            terms = [f.weight * x for f, x in weighted if x is not None and not math.isnan(x)]
            totals.append(sum(terms) if terms else None)
        return [totals[start : start + self.size] for start in range(0, len(totals), self.size)]

    @property
    def has_signal(self) -> bool:
        return any(len(set(group) - {None}) > 1 for group in self.rewards)

    @property
    def best_reward(self) -> float:
        return max((x for group in self.rewards for x in group if x is not None), default=-math.inf)

    @property
    def unfinished(self) -> int:
        return sum(not each.finished for each in self.completions)

    @property
    def is_cut(self) -> bool:
        """Whether nearly all completions end at the limit."""
        return self.unfinished > 0 and self.unfinished >= 0.9 * len(self.completions)

    @property
    def gains_from_room(self) -> bool:
        """Whether a higher limit lets most completions finish, and earn more."""
        longer = self.with_more_room
        if not (longer and longer.is_scored) or 2 * longer.unfinished > len(longer.completions):
            return False
        return longer.has_signal or longer.best_reward > self.best_reward


@dataclass(frozen=True)
class EmbeddingTask:
    """One training set of an embedding model, with its loss."""

    variable: str
    loss: str
    kind: LossKind
    symmetric: bool  # its first two columns can change places
    inputs: tuple[str, ...]  # in the order in which the loss gets them
    numeric: tuple[str, ...]  # those of the inputs that hold numbers
    label: str | None
    label_counts: Mapping[float, int] = field(default_factory=dict, repr=False)
    batch_size: int = 0  # the largest
    rows: int = 0  # in the batches that were drawn
    false_negatives: int = 0  # rows that meet a right answer among another row's texts
    example: str = ""  # of such an answer
    own_negatives: int = 0  # rows whose negative is their positive
    alone: int = 0  # rows with no other of their class in the batch


@dataclass(frozen=True)
class Objective:
    pairs: Pairs | None = None
    reference: Reference | None = None
    scoring: Scoring | None = None
    sampling: Sampling | None = None
    groups: Groups | None = None
    embedding_tasks: tuple[EmbeddingTask, ...] = ()
