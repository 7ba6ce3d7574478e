"""What a model's output depends on, as found by changing one thing in its input."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from trainlab.source import Line

Question: TypeAlias = Literal["future", "examples", "inputs", "padding"]
OperationKind: TypeAlias = Literal[
    "reshape",
    "attention",
    "recurrence",
    "convolution",
    "softmax",
    "normalisation",
    "reduction",
    "product",
    "index",
    "cast",
    "other",
]


@dataclass(frozen=True)
class Operation:
    """One torch call of a forward pass."""

    name: str
    kind: OperationKind
    layer: str  # the innermost module that was running
    line: Line | None = None
    shape: tuple[int, ...] = ()  # of its first tensor, in a call that may have been cut down
    time_first: bool = False  # its layer has `batch_first=False`
    bidirectional: bool = False


@dataclass(frozen=True)
class Leak:
    """A part of the input was changed, and a part of the output that is not its own moved."""

    # As a share of how far its own part moved. For padding, of how far two examples lie apart.
    size: float
    cause: Operation | None  # None if the change could not be followed, as through a router
    through_summary: bool = False  # on every path it passes a tensor that has no positions
    standardises: bool = False  # its cause is a step of what BatchNorm computes
    compares_scores: bool = False  # its cause and the output have one value for each example
    mask_is_inverted: bool = False  # padding is read, and is not once the mask is turned round


@dataclass(frozen=True)
class IgnoredInput:
    """The output is the same, bit for bit, whichever example's values this input holds."""

    name: str
    lost_at: Operation | None = None  # which gave one result for different values
    last_layer: str | None = None  # with weights that it went through, on a path to nowhere
    twin: str | None = None  # an input of the same shape and type that does count


@dataclass(frozen=True)
class Sight:
    """What one module that the step calls can see. None is no leak, or no test."""

    module: str
    tested: frozenset[Question] = frozenset()
    future: Leak | None = None
    examples: Leak | None = None
    padding: Leak | None = None
    ignored: tuple[IgnoredInput, ...] = ()
    is_blind: bool = False  # it ignores all its inputs
    rows_are_examples: bool = False  # a loader says so. Otherwise they may be a graph's nodes
    has_labels: bool = False  # the loss has targets that differ between the rows
    padding_share: float = 0.0  # of the batch's positions
    padding_marked_by: str | None = None  # the mask or the lengths that the module is given


@dataclass(frozen=True)
class RandomPart:
    """A part of the model whose weights are as an initialiser leaves them."""

    name: str  # an expression for it
    matrices: int  # that were looked at
    frozen: bool
    checkpoint: str | None = None  # that its config names, and whose weights it does not hold
    # `overwritten` after loading, `missed` by the loading, or `never loaded`.
    history: Literal["overwritten", "missed", "never loaded"] = "never loaded"
    attribute: str | None = None  # that holds it, if `from_pretrained` looks under another
    expected_attribute: str | None = None
    pretrains: bool = False  # its model has a head for the kind of task that starts from scratch


@dataclass(frozen=True)
class Dependence:
    sights: tuple[Sight, ...] = ()
    random_parts: tuple[RandomPart, ...] = ()
    holds_checkpoint: bool = False  # a part was compared with its checkpoint, and agrees
