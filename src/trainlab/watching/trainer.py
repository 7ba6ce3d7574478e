"""Watch a Trainer: its events come to a callback, and its batches and losses to wrappers."""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers

from trainlab import sandbox
from trainlab.probes.checkpoints import probe_run
from trainlab.simulated_gpu.stand_ins.patch import Patch, applied
from trainlab.subject import Subject, processes
from trainlab.subject.fields import is_readable
from trainlab.subject.given import Given
from trainlab.subject.trainer import is_sharded
from trainlab.watching.guard import Guard
from trainlab.watching.monitor import Monitor
from trainlab.watching.pace import Pace

SHARDED = ("rehearsals", "under FSDP or DeepSpeed a step needs every process")


class TrainerWatch(transformers.TrainerCallback):
    """`on_error` is told of an error that leaves one of the Trainer's steps."""

    def __init__(
        self,
        given: Given,
        monitor: Monitor,
        on_error: Callable[[BaseException], None] = lambda error: None,
    ) -> None:
        self._given, self._monitor, self._on_error = given, monitor, on_error
        self._trainer = given.objects["trainer"]
        self._run_changed = False
        self._pace = Pace(least_seconds=0)
        self._post_guard()

    @contextlib.contextmanager
    def attached(self) -> Iterator[None]:
        """torch itself is tapped only inside these methods, so no error can leave it tapped."""
        trainer = self._trainer
        methods = {
            "get_batch_samples": self._guarded,
            "evaluation_loop": self._guarded,
            "training_step": self._training_step,
            "compute_loss": self._compute_loss,
        }
        with applied([_wrapped(trainer, name, wrapper) for name, wrapper in methods.items()]):
            try:
                yield
            finally:
                self._read_run()

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.begin(state.global_step, state.max_steps)
        self._post_guard()  # `model_init` makes a new model for each run
        self._run_changed = True
        self._read_run()

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        # Only now has the Trainer judged its last evaluation, and rotated its checkpoints.
        if self._run_changed:
            self._pace.run(self._read_run)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._monitor.history.step = state.global_step
        self._monitor.tick()

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._run_changed = True

    on_save = on_train_end = on_evaluate

    def _post_guard(self) -> None:
        self._guard = Guard(self._given.subject(), self._monitor)
        self._patches = self._guard.patches()
        self._tapped = False
        if is_sharded(self._trainer):
            self._monitor.skip(*SHARDED)

    def _read_run(self) -> None:
        if self._run_changed and not processes.rank():
            self._monitor.spared("checkpoints", self._judge_run)()
        self._run_changed = False

    def _judge_run(self) -> None:
        # With no model in the subject, no weight is read.
        run = probe_run(Subject(trainer=self._trainer))
        if not run.live:  # the folder is some earlier run's
            run = dataclasses.replace(run, train_loss=None, metrics={}, checkpoints=(), best=None)
        self._monitor.judge_run(dataclasses.replace(run, max_steps=self._trainer.state.max_steps))

    def _guarded(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        if self._tapped or sandbox.is_running():
            return method(*args, **kwargs)
        self._tapped = True
        try:
            with applied(self._patches):
                return method(*args, **kwargs)
        except BaseException as error:
            self._on_error(error)
            raise
        finally:
            self._tapped = False

    def _training_step(self, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        loss = self._guarded(method, *args, **kwargs)
        scalar = isinstance(loss, torch.Tensor) and is_readable(loss) and loss.numel() == 1
        if scalar and not sandbox.is_running():
            self._monitor.history.add_loss(loss)
        return loss

    def _compute_loss(
        self, method: Callable[..., Any], /, model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        __tracebackhide__ = True

        def forward(inputs: Any) -> Any:
            __tracebackhide__ = True
            return method(model, inputs, *args, **kwargs)

        if not self._tapped:
            return forward(inputs)
        self._guard.before_forward(model, forward, inputs)
        whole = copy.copy(inputs)  # `compute_loss` may pop the labels
        try:
            return forward(inputs)
        except (IndexError, RuntimeError) as error:
            self._guard.after_failure(error, forward, whole)
            raise


@contextlib.contextmanager
def watching_trainer(given: Given, monitor: Monitor) -> Iterator[None]:
    trainer, watch = given.objects["trainer"], TrainerWatch(given, monitor)
    with watch.attached():
        trainer.add_callback(watch)
        try:
            yield
        finally:
            trainer.remove_callback(watch)


def _wrapped(trainer: Any, name: str, wrapper: Callable[..., Any]) -> Patch:
    method = getattr(trainer, name)
    return Patch(trainer, name, functools.wraps(method)(functools.partial(wrapper, method)))
