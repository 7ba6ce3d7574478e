"""`watch` and `WatchCallback`."""

import contextlib
import numbers
import sys
from collections.abc import Iterable
from types import TracebackType
from typing import Any, Self, Unpack

import numpy as np
import torch
import transformers

from trainlab.api import Keywords, read_arguments, read_options
from trainlab.diagnosis import Options
from trainlab.report import Report
from trainlab.source import outward
from trainlab.subject import Subject, anatomy
from trainlab.subject.given import Given
from trainlab.watching.loop import watching_loop
from trainlab.watching.monitor import Monitor
from trainlab.watching.trainer import SHARDED, TrainerWatch, watching_trainer


class Watch:
    """What `with trainlab.watch(...) as watch` gives."""

    def __init__(self, given: Given, options: Options) -> None:
        self._given = given
        self._monitor = _monitor_for(given.subject(), options)
        self._block: contextlib.ExitStack | None = None

    @property
    def report(self) -> Report:
        """The findings so far, during the block and after it."""
        return self._monitor.report()

    def log(self, **metrics: float | torch.Tensor) -> None:
        """Add a point to each named curve, at the current step. A tensor is read a little later."""
        for name, value in metrics.items():
            self._monitor.history.add_metric(name, _number(name, value))
        self._monitor.tick()

    def __enter__(self) -> Self:
        if self._block is not None:
            raise RuntimeError("This watch is already running.")
        subject, monitor = self._given.subject(), self._monitor
        with contextlib.ExitStack() as block:
            block.push(lambda kind, error, traceback: monitor.end(error))
            if subject.trainer is None:
                block.enter_context(watching_loop(subject, monitor))
            else:
                block.enter_context(watching_trainer(self._given, monitor))
            self._block = block.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        block, self._block = self._block, None
        if block is not None:
            block.__exit__(kind, error, traceback)

    def __repr__(self) -> str:
        if self._block is None and not self._monitor.history.step:
            return "<trainlab.watch: put the training inside `with trainlab.watch(...):`>"
        return f"<trainlab.watch at step {self._monitor.history.step:,}>"


def watch(*objects: object, **keywords: Unpack[Keywords]) -> Watch:
    """Show training as it goes, and stop a bad id, label or length before it reaches a kernel.

    It takes the arguments of `check`, and goes around `trainer.train()` or a hand-written loop::

        with trainlab.watch(model, tokenizer, optimizer) as watch:
            for batch in loader:
                model(**batch).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            watch.log(eval_loss=evaluate(model))

    The run computes what it would have unwatched. Outside a notebook, findings go to the
    `trainlab` logger.
    """
    return Watch(*read_arguments(objects, keywords))


class WatchCallback(transformers.TrainerCallback):
    """`watch` as a callback: `Trainer(..., callbacks=[trainlab.WatchCallback()])`."""

    def __init__(self, *, ignore: str | Iterable[str] = ()) -> None:
        # A wrong code is refused now, and not when training begins.
        self._ignore = read_options({"ignore": ignore}).ignore
        self._monitor: Monitor | None = None
        self._watch = transformers.TrainerCallback()
        self._attached = contextlib.ExitStack()

    @property
    def report(self) -> Report:
        """The findings of the latest run so far."""
        return Report(()) if self._monitor is None else self._monitor.report()

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._end(KeyboardInterrupt())  # a callback is not told when a run breaks off
        given, options = read_arguments([_calling_trainer()], {"ignore": self._ignore})
        self._monitor = _monitor_for(given.subject(), options)
        self._watch = TrainerWatch(given, self._monitor, self._end)
        self._attached.enter_context(self._watch.attached())
        self._watch.on_train_begin(*args, **kwargs)

    def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
        self._watch.on_step_begin(*args, **kwargs)

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self._watch.on_step_end(*args, **kwargs)

    def on_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._watch.on_evaluate(*args, **kwargs)

    def on_save(self, *args: Any, **kwargs: Any) -> None:
        self._watch.on_save(*args, **kwargs)

    def on_train_end(self, *args: Any, **kwargs: Any) -> None:
        self._watch.on_train_end(*args, **kwargs)
        self._end(None)

    def _end(self, error: BaseException | None) -> None:
        if self._monitor is not None and isinstance(self._watch, TrainerWatch):
            self._watch = transformers.TrainerCallback()
            self._attached.close()
            self._monitor.end(error)


def _calling_trainer() -> Any:
    """A callback is handed the model and the loaders, but not the Trainer."""
    for frame in outward(sys._getframe()):
        if isinstance(trainer := frame.f_locals.get("self"), transformers.Trainer):
            return trainer
    raise RuntimeError("WatchCallback works only in a Trainer. For a loop, use trainlab.watch.")


def _monitor_for(subject: Subject, options: Options) -> Monitor:
    if subject.model is None:
        return Monitor("trainlab", options.ignore)
    monitor = Monitor(type(anatomy.base_of(subject.model)).__name__, options.ignore)
    if anatomy.is_sharded(subject.model):
        monitor.skip(*SHARDED)
    return monitor


def _number(name: str, value: object) -> float | torch.Tensor:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        return value
    if isinstance(value, np.ndarray) and value.size == 1:
        value = value.item()
    if isinstance(value, numbers.Real):
        return float(value)
    shape = f" of shape {tuple(value.shape)}" if hasattr(value, "shape") else ""
    raise TypeError(f"log takes one number for {name}, not a {type(value).__name__}{shape}.")
