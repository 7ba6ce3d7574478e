"""The interface of an adapter: the user's objects, and the questions that trainlab asks of them.

A subclass overrides what its library does differently from a plain PyTorch loop.
"""

import abc
import contextlib
import functools
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trainlab.adapters import splits
from trainlab.adapters.evaluator import Evaluator
from trainlab.adapters.splits import Source, Split
from trainlab.adapters.training_loop import TrainingLoop
from trainlab.adapters.watcher import Watcher
from trainlab.checkpoints.runs import read_run_if_any
from trainlab.facts import LoopKind
from trainlab.facts.chat import Preparation
from trainlab.facts.checkpoints import Run
from trainlab.facts.setup import Names, OptimizerSetup, Training
from trainlab.facts.trace import Failure, Stage, Task
from trainlab.inspection import model_parts
from trainlab.inspection.fingerprint import fingerprint
from trainlab.inspection.stack import Stack
from trainlab.sandbox.object_graph import Named, reachable
from trainlab.skipping import CannotCheck
from trainlab.source import is_users_function

SHARDED = "under FSDP or DeepSpeed a step needs every process"


class LibraryCrash(NamedTuple):
    """What the frames of a training library say about an error that passed through it."""

    objects: Mapping[str, object]  # by the keywords of `check`
    stage: Stage | None = None  # None if torch's own frames tell it
    step: int | None = None
    batch: Any = None  # of the step that failed
    training: bool = True  # False if that step was one of evaluation
    predicts: bool = False  # the user asked for predictions, whether or not a metric needs them
    kept_predictions: Any = None


@dataclass(frozen=True, eq=False)
class Subject(abc.ABC):
    """The user's live objects, including those that were found in another, such as a trainer."""

    trainer: Any = None  # only its own adapter reads its attributes
    model: nn.Module | None = None  # the main one, without a compiling or data-parallel wrapper
    tokenizer: Any = None  # a processor's, if a processor was passed
    data: Any = None
    eval_data: Any = None
    collate_fn: Callable[..., object] | None = None
    optimizer: Optimizer | None = None  # the main model's, without accelerate's wrapper
    step: Callable[[Any], object] | None = None
    run_dir: Path | None = None  # only if the user passed it
    names: Names = field(default_factory=Names)
    more: Mapping[str, nn.Module | Optimizer] = field(default_factory=dict)  # besides the main ones
    asked: bool = True  # by `check` or `lab`, so the user's set-up calls may run
    batched: bool = False  # data with no loader is a list of batches, as in a traceback
    # A step that was rebuilt from a traceback reads these.
    variables: Mapping[str, object] = field(default_factory=dict)
    predicts: bool = False  # the call that crashed was to return predictions

    # Recognising the library's objects.

    @classmethod
    @abc.abstractmethod
    def handles(cls, objects: Mapping[str, object]) -> bool:
        """Whether this is the adapter for these objects, given by the keywords of `check`."""

    @classmethod
    def keyword_for(cls, thing: object) -> str | None:
        """Return the keyword of `check` for an object of the library's own, such as its trainer."""
        return None

    @classmethod
    def held_by(cls, objects: Mapping[str, object]) -> dict[str, Named]:
        """Return what these objects hold, by keyword, with paths such as `trainer.model`."""
        return {}

    @classmethod
    def crash_in(cls, stack: Stack) -> LibraryCrash | None:
        """Read the library's frames in a traceback. Return None if it has none."""
        return None

    @classmethod
    def tasks_in(cls, stack: Stack) -> list[Task]:
        """What the library was doing, apart from a step, when this traceback was made."""
        return []

    # Reading the objects. None of this runs a step.

    def roots(self) -> dict[str, object]:
        """Return the user's objects by name. Every path to another object starts at one."""
        kinds = ("model", "optimizer", "step", "collate_fn", "trainer", "data", "eval_data")
        roots = {**self.variables, **self.more}
        for kind in (*kinds, "tokenizer"):
            name, thing = getattr(self.names, kind), getattr(self, kind)
            if thing is None:
                continue
            roots.setdefault(name, thing)
            if roots[name] is not thing:  # another object has that name
                roots[f"the {kind}"] = thing
        return roots

    def models(self) -> dict[str, nn.Module]:
        """Return the main model, the others passed and those that a step uses, by expression."""
        main = {} if self.model is None else {self.names.model: self.model}
        holders = {
            **self.more,
            **self.variables,
            self.names.step: self.step,
            self.names.trainer: self.trainer,
        }
        return model_parts.separate_models(reachable(holders, avoid=Optimizer), main)

    def optimizers(self) -> dict[str, Optimizer]:
        """Return the optimizers that exist now, by expression. A rehearsal may make more."""
        main = {} if self.optimizer is None else {self.names.optimizer: self.optimizer}
        return main | {name: x for name, x in self.more.items() if isinstance(x, Optimizer)}

    def planned_optimizers(self) -> tuple[OptimizerSetup, ...]:
        """Describe the optimizers that the library will make when training begins."""
        return ()

    @property
    def has_made_optimizer(self) -> bool:
        """Whether the library made the optimizer that exists now, and not the user."""
        return False

    @property
    def optimizes_whole_model(self) -> bool:
        """Whether an optimizer that is yet to be made will hold every trainable parameter."""
        return False

    @property
    def places_model(self) -> bool:
        """Whether the library chooses the model's device only when training begins."""
        return False

    def training_settings(self) -> Training | None:
        """Describe the library's settings for a run, or return None if they are not read."""
        return None

    def preparation(self) -> Preparation | None:
        """Say how the library cut and packed the rows, or return None if it leaves them alone."""
        return None

    def batch_device(self) -> str | None:
        """Return the device that the library moves batches to, or None if the user moves them."""
        return None

    def is_sharded(self) -> bool:
        """Whether this process holds only a part of each weight."""
        return self.model is not None and model_parts.is_sharded(self.model)

    def progress(self) -> Hashable:
        """Return a value that changes when the model is trained, cast or frozen."""
        return None if self.model is None else fingerprint(self.model)

    def read_run(self) -> Run:
        """Read the history and the checkpoints. No tensor is read."""
        if self.run_dir is None:
            raise CannotCheck("no run to look at: pass trainer= or run_dir=")
        return read_run_if_any(self.run_dir)

    def sources(self) -> Iterator[Source]:
        """Yield the data of each split."""
        return splits.sources_in(self.data, self.eval_data, self.names)

    def require_runnable(self) -> None:
        """Raise `CannotCheck` where running the model would change it, hang or mean nothing."""
        if self.model is None and self.step is None:
            raise CannotCheck("no model: pass model= or trainer=")
        if self.is_sharded():
            raise CannotCheck(SHARDED)
        if self.model is not None and model_parts.lacks_values(self.model):
            raise CannotCheck("parameters on the meta device have no values")

    @abc.abstractmethod
    def loop_kind(self, by_position: bool) -> LoopKind | None:
        """Say who calls the model in a dry run. `by_position` is true if the batch is a tuple."""

    def reason_to_doubt(self, failure: Failure) -> str | None:
        """Say why this failure may come from a call that a rehearsal leaves out."""
        return None

    # Running the objects. Call these only inside a rehearsal.

    @property
    def has_set_up_hooks(self) -> bool:
        """Whether `prepare` runs code of the user's that may change the model."""
        return False

    def prepare(self, training: bool) -> None:  # noqa: B027  A plain loop needs nothing.
        """Cut the library off from logs and other processes, and set it up as a run would."""

    def split_of(self, source: Source) -> Split:
        if isinstance(source.data, DataLoader):
            return splits.of_loader(source)
        if self.batched:
            return splits.of_rows(source, operator.itemgetter(0), size_known=True)
        if self.collate_fn is not None:
            return splits.of_collator(source, self.collate_fn)
        return splits.of_rows(source, splits.batch_of_one)

    def set_mode(self, training: bool) -> None:
        """Put the model in the state in which training or evaluation meets it."""
        # Layers that the user keeps in eval mode during training stay so.
        if self.model is not None and not (training and self.model.training):
            self.model.train(training)

    @abc.abstractmethod
    def take_step(self, batch: object, training: bool) -> object:
        """Run one step and return its result. The step may make its own backward pass."""

    @property
    def accumulated_batches(self) -> int:
        """How many batches the library accumulates for one optimizer step."""
        return 1

    def take_accumulated_step(self, batches: Sequence[object]) -> object:
        """Take a training step on the first of these batches, which make one optimizer step."""
        return self.take_step(batches[0], training=True)

    def loss_in(self, result: object) -> torch.Tensor | None:
        """Find the loss in what `take_step` returned."""
        if isinstance(result, Mapping):
            result = result.get("loss")
        elif isinstance(result, tuple | list) and result:
            result = result[0]
        return result if isinstance(result, torch.Tensor) else None

    def calls_backward(self) -> bool:
        """Whether `take_step` makes its own backward passes, at least in some calls."""
        return self.step_mentions("backward")

    def step_mentions(self, name: str) -> bool:
        """Whether the user's code in `step`, or in a function that it reaches, has this name."""
        reached = [thing for _, thing in reachable({"step": self.step})]
        functions = [x for x in reached if isinstance(x, FunctionType) and is_users_function(x)]
        return any(name in function.__code__.co_names for function in functions)

    def training_loop(self) -> TrainingLoop:
        """Make what updates the weights as a real run would."""
        raise CannotCheck("nothing to train: pass trainer=, or model=, data= and optimizer=")

    @functools.cached_property
    def evaluator(self) -> Evaluator | None:
        """The library's loop that joins predictions and computes metrics, if it has one."""
        return None

    # Watching a real run.

    def watched(self, watcher: Watcher) -> contextlib.AbstractContextManager[object]:
        """Tell the watcher what the training does within the block."""
        return watcher.following_torch()
