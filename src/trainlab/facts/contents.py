"""What the rows say: their classes, values and order, and the rows that two splits share."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

import numpy as np

from trainlab.facts.trace import FirstLayer


@dataclass(frozen=True, eq=False)
class Values:
    """A field of measurements, such as pixels or a table's columns, in the sampled rows."""

    field: str
    shape: tuple[int, ...]  # of the first row
    low: float
    high: float
    # For each column of a table, each channel of a picture, or else the whole field.
    means: np.ndarray
    spreads: np.ndarray
    widths: np.ndarray  # from the lowest value to the highest
    quartiles: np.ndarray  # a line for each of the three
    is_picture: bool = False
    drifts: bool = False  # neighbouring rows are alike, as in a series in time

    @property
    def sizes(self) -> np.ndarray:
        """The root mean squares."""
        return np.hypot(self.means, self.spreads)


@dataclass(frozen=True, eq=False)
class Text:
    """A field of token ids."""

    field: str
    lengths: np.ndarray  # of each row that was read, without padding
    tokens: int  # in the sampled rows, as are the figures below
    commonest: int  # id, leaving out padding
    commonest_count: int
    unknown: int | None  # uses of the unknown token; None without a tokenizer that has one
    first: int | None  # the id that every row starts with


@dataclass(frozen=True, eq=False)
class Classes:
    field: str
    counts: Mapping[int, int]
    rows: int  # that those rest on
    of_rows: np.ndarray | None  # None if a row has many, as its tokens do
    choices: int | None = None  # the classes that the model tells apart
    drawn: Mapping[int, float] | None = None  # the shares in the batches, if a sampler sets them

    @property
    def total(self) -> int:
        return sum(self.counts.values())


@dataclass(frozen=True)
class Repeats:
    """Rows whose input is also another row's."""

    distinct: int  # inputs
    rows: int
    fill_batches: bool  # the rows of a batch are all alike, whichever rows are asked for
    conflicting: tuple[int, ...] = ()  # the first that have different labels, in pairs
    conflicting_count: int = 0


@dataclass(frozen=True)
class Leak:
    """Values of an input that give the target away."""

    field: str
    places: tuple[tuple[int, ...], ...]  # within a row
    how: Literal["equal", "rescaled", "one-hot"]


@dataclass(frozen=True, eq=False)
class SplitContents:
    name: str
    training: bool
    variable: str
    total: int | None  # rows; None for a stream or a sampler whose end was not seen
    read: np.ndarray  # the numbers of the rows that were read
    sampled: int  # of those, spread evenly, whose values were looked at
    inputs: tuple[str, ...]  # the fields
    repeats: Repeats
    bits: float  # how much a row's input can vary: with many, two rows never agree by chance
    values: tuple[Values, ...] = ()
    texts: tuple[Text, ...] = ()
    classes: Classes | None = None
    target: Values | None = None  # of a regression
    leak: Leak | None = None
    is_searched_for_leak: bool = False
    batch_size: int | None = None  # set if the rows are batched in their stored order
    is_held_out: bool = True  # False if it may be meant to score some of the training rows

    @property
    def is_whole(self) -> bool:
        return len(self.read) == self.total


@dataclass(frozen=True)
class Comparison:
    """A held-out split against the training rows."""

    split: str
    shared: int  # of its rows, those whose input is a training row's
    pairs: tuple[tuple[int, int], ...] = ()  # the first thousand, each with that training row
    same_dataset: bool = False
    # Each of its classes that looks like another training class, and the shares of its sampled
    # rows that are told right as numbered, and after renumbering.
    renumbered: Mapping[int, int] = dataclasses.field(default_factory=dict)
    agreement: tuple[float, float] = (0, 0)
    has_other_targets: bool = False  # the shared rows do, as when some ratings are held out
    by_index: bool = False  # the rows are shared as items of one dataset, and their values differ


@dataclass(frozen=True)
class Contents:
    splits: tuple[SplitContents, ...]
    comparisons: tuple[Comparison, ...] = ()
    first_layers: tuple[FirstLayer, ...] = ()  # in training
    has_other_training: bool = False  # the run also trains on data that was not read

    @property
    def train(self) -> SplitContents | None:
        return next((split for split in self.splits if split.training), None)

    @property
    def held_out(self) -> tuple[SplitContents, ...]:
        return tuple(split for split in self.splits if not split.training)

    def split(self, name: str) -> SplitContents:
        return next(split for split in self.splits if split.name == name)
