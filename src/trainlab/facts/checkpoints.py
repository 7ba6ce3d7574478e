"""What a run's history, folder and arguments say."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np

Status: TypeAlias = Literal["on disk", "incomplete", "deleted", "never saved"]
Shape: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Curve:
    """One logged quantity, in the order of logging. Values may be NaN or infinite."""

    name: str  # as logged: `loss`, `eval_loss`, `eval_news_f1`
    steps: np.ndarray = field(repr=False)
    values: np.ndarray = field(repr=False)
    greater_is_better: bool | None = None  # what its name suggests, if anything

    @property
    def last_finite_step(self) -> int | None:
        steps = self.steps[np.isfinite(self.values)]
        return int(steps[-1]) if steps.size else None

    def at(self, step: int) -> float | None:
        found = np.flatnonzero(self.steps == step)
        return float(self.values[found[0]]) if found.size else None

    def best_step(self, greater_is_better: bool, among: Iterable[int] | None = None) -> int | None:
        """The first step with the best finite value. Like the Trainer, it passes over step 0."""
        allowed = np.isfinite(self.values) & (self.steps > 0)
        if among is not None:
            allowed &= np.isin(self.steps, list(among))
        scores = self.values[allowed] * (1 if greater_is_better else -1)
        return int(self.steps[allowed][scores.argmax()]) if scores.size else None


@dataclass(frozen=True)
class Checkpoint:
    """A step that was saved or evaluated. `path` is set when its folder exists."""

    step: int
    status: Status
    path: Path | None = None
    missing: tuple[str, ...] = ()  # files that resuming needs
    damaged: tuple[str, ...] = ()  # files that are cut short or unreadable
    loadable: bool = False  # its weights are whole
    has_weights: bool = True  # in a form that trainlab knows or not
    resumable: bool = False  # so are its optimizer and its trainer state
    foreign: bool = False  # an earlier run left it in the same folder

    @property
    def name(self) -> str:
        return self.path.name if self.path else f"checkpoint-{self.step}"


@dataclass(frozen=True)
class Best:
    """The best evaluation: the Trainer's choice or, unless `recorded`, the lowest eval loss."""

    step: int
    value: float | None = None
    metric: str | None = None  # a curve's name
    greater_is_better: bool | None = None
    inferred: bool = False  # metric and direction come from the history, not from arguments
    recorded: bool = True
    saved_step: int | None = None  # of the checkpoint that the Trainer calls best


@dataclass(frozen=True)
class Match:
    """The weights in memory against those of one checkpoint. Names are the model's."""

    step: int
    path: Path
    equal: int  # tensors
    differing: tuple[str, ...] = ()
    renamed: Mapping[str, str] = field(default_factory=dict)  # their names in the file
    cast: bool = False  # equal only after rounding to the narrower dtype

    @property
    def whole(self) -> bool:
        return self.equal > 0 and not self.differing


@dataclass(frozen=True)
class Arguments:
    """A Trainer's arguments for checkpoints. An interval under 1 is a share of the run."""

    output_dir: str = ""
    eval_strategy: str = "no"
    eval_steps: float | None = None
    save_strategy: str = "no"
    save_steps: float | None = None
    save_total_limit: int | None = None
    save_only_model: bool = False
    load_best_model_at_end: bool = False
    metric_for_best_model: str | None = None
    greater_is_better: bool | None = None
    resume_from_checkpoint: str | None = None
    total_steps: int | None = None  # planned
    eval_sets: tuple[str, ...] = ()  # the keys, if `eval_dataset` is a dict
    stops_early: bool = False
    amends_metrics: bool = False  # a callback or a subclass may add to an evaluation's result
    seeded_collator: bool = False  # it draws from a generator of its own
    loader_workers: int = 0
    resumed_at: int | None = None  # the step where the last `train()` began, if that is known

    @property
    def metric(self) -> str | None:
        """The key that the Trainer looks for in an evaluation's result."""
        name = self.metric_for_best_model
        return name if name is None or name.startswith("eval_") else f"eval_{name}"


@dataclass(frozen=True)
class Saving:
    """What a checkpoint of the model in hand would hold."""

    form: Literal["pretrained", "adapter", "state dict"] = "state dict"
    renamed: Mapping[str, str] = field(default_factory=dict)  # names in the model, and in a file
    unsaved: tuple[str, ...] = ()  # trainable parameters that an adapter leaves out
    new_head: bool = False  # `unsaved` is instead a head that is newly initialised and frozen
    modules: tuple[str, ...] = ()  # that own those, as `modules_to_save` would name them
    wrappable: bool = False  # they can join `modules_to_save` with no other effect


@dataclass(frozen=True)
class Layout:
    """How a checkpoint's files must be read, to load them into the model in hand."""

    files: tuple[str, ...]  # their names
    prefix: str = ""  # that stands before every key, and that the model's names lack
    adapter: str | None = None  # the model's adapter, if the files hold its weights
    renamed: bool = False  # some keys are not the model's names


@dataclass(frozen=True)
class Misfit:
    """A checkpoint that cannot be loaded as it is."""

    path: Path
    against: Literal["model", "config"]
    shapes: Mapping[str, tuple[Shape, Shape]] = field(default_factory=dict)  # saved, and wanted
    prefix: str = ""  # that a wrapper put before every key
    layout: Layout | None = None


@dataclass(frozen=True)
class Run:
    """Everything known about one run's checkpoints."""

    folder: Path | None = None  # that holds the checkpoints
    step: int = 0  # the last that the history reaches
    max_steps: int | None = None
    train_loss: Curve | None = None
    gradient_norm: Curve | None = None
    learning_rate: Curve | None = None
    metrics: Mapping[str, Curve] = field(default_factory=dict)  # every `eval_*` but the timings
    checkpoints: tuple[Checkpoint, ...] = ()  # by step; empty for a trainer_state.json alone
    damaged_state: Path | None = None  # the folder's own state file, if it was passed over
    best: Best | None = None
    # The checkpoint that the model equals whole, if any, and then the best, however it compares.
    matches: tuple[Match, ...] = ()
    compared: bool = False  # a model was held against the checkpoints
    arguments: Arguments | None = None  # None without a Trainer
    live: bool = False  # the history is that of the Trainer in hand
    asked: bool = False  # the folder was given, and not just found at `output_dir`
    running: bool = False  # the Trainer in hand is inside `train()`
    finished: bool = False  # `train()` returned or, from a folder, reached its last step
    saving: Saving | None = None  # None without a model
    layouts: Mapping[Path, Layout] = field(default_factory=dict)  # of those that were compared
    misfit: Misfit | None = None
    resume_path: Literal["checkpoint", "run folder", "nothing"] | None = None  # what it leads to

    @property
    def current(self) -> bool:
        """Whether the history is the user's concern, and no leftover in `output_dir`."""
        return self.live or self.asked

    @property
    def in_memory(self) -> Match | None:
        """The checkpoint that the weights in memory equal."""
        return next((match for match in self.matches if match.whole), None)

    @property
    def newest(self) -> Path | None:
        """The folder of the last checkpoint whose weights are whole."""
        return next((each.path for each in reversed(self.checkpoints) if each.loadable), None)

    def checkpoint(self, step: int | None) -> Checkpoint | None:
        """This run's, and not one that an earlier run left at the same step."""
        return next((x for x in self.checkpoints if x.step == step and not x.foreign), None)

    def match(self, step: int | None) -> Match | None:
        return next((each for each in self.matches if each.step == step), None)
