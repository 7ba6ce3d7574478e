"""Whether what a row teaches depends on how it is batched: packed, padded or accumulated."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

# What shows where a packed row's texts begin: `position_ids`, the rows that the collator joined,
# or the tokens with which the chat template opens a conversation.
Marking: TypeAlias = Literal["positions", "collator", "template"]


@dataclass(frozen=True)
class Packing:
    """One row of a batch that holds several texts. The first was changed."""

    rows: tuple[int, ...]  # of the dataset, that were collated
    texts: int
    marked_by: Marking
    leak: float  # how far the later texts' states moved, as a share of the first one's
    has_open_mask: bool = False  # the model was given an attention mask of ones
    has_cache: bool = False  # it made a key-value cache


@dataclass(frozen=True)
class LeftPadding:
    """One row of a batch was run with its padding, and without."""

    pads: int
    change: float  # of its states, as a share of their size
    is_stored: bool  # in the dataset, so the collator does not add it


@dataclass(frozen=True)
class Accumulation:
    """One batch was run alone, and as the first of an optimizer step's batches."""

    batches: int
    share: float  # of its gradient alone, that it then gave
    tokens: tuple[int, ...] = ()  # that count in each batch, if the labels are sequences
    sums_rows: bool = False  # the loss of two rows is the sum of theirs
    users_forward: bool = False  # the user wrote the `forward` of the model or of a part


@dataclass(frozen=True)
class Batching:
    packing: Packing | None = None
    left_padding: LeftPadding | None = None
    accumulation: Accumulation | None = None
