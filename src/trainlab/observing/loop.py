"""Watch a hand-written loop: losses come from `backward()`, and steps from the optimizer."""

import contextlib
import dataclasses
from collections.abc import Iterator

from torch import nn

from trainlab.adapters.subject import Subject
from trainlab.inspection import model_parts
from trainlab.observing import batch_screening, torch_hooks
from trainlab.observing.batches import Batch
from trainlab.observing.guard import Guard
from trainlab.observing.monitor import Monitor
from trainlab.observing.steps import StepCounter
from trainlab.patching import applied
from trainlab.tracing import wrapping


@contextlib.contextmanager
def watching_loop(subject: Subject, monitor: Monitor) -> Iterator[None]:
    monitor.begin()
    calls = _ModelCalls(subject, monitor)
    steps = StepCounter(subject.optimizer, monitor, after_step=calls.unpatch_unless_alert)
    with calls.guarded(), steps.counted():
        yield


class _ModelCalls:
    """Passes the model's calls to the guard, which may rehearse them."""

    def __init__(self, subject: Subject, monitor: Monitor) -> None:
        self._model = subject.model
        stepless = dataclasses.replace(subject, step=None)
        self._guard = Guard(lambda: stepless, monitor, self._on_unusual_batch)
        self._guard.add_model(subject.model)
        self._call_patch: contextlib.ExitStack | None = None

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        patches = [*self._guard.patches(), torch_hooks.on_compiled_call(self._on_compiled_call)]
        with self._guard.explaining(lambda: self._model), applied(patches):
            try:
                yield
            finally:
                self._unpatch()

    def unpatch_unless_alert(self) -> None:
        if not self._guard.alert:
            self._unpatch()

    def _on_unusual_batch(self, batch: Batch) -> None:
        """Patch the model's class only when needed, since a compiled caller would recompile."""
        model = self._model
        if model is None or self._call_patch is not None:
            return
        if torch_hooks.is_compiled(model) or batch_screening.looks_bad(model, batch):
            patch = wrapping.before(type(model), "__call__", self._on_call)
            self._call_patch = contextlib.ExitStack()
            self._call_patch.enter_context(applied([patch]))

    def _unpatch(self) -> None:
        if self._call_patch is not None:
            self._call_patch.close()
            self._call_patch = None

    def _on_call(self, module: nn.Module, /, *args: object, **kwargs: object) -> None:
        if (model := model_parts.unwrapped(module)) is self._model:
            self._guard.before_forward(module, *batch_screening.as_replayable(model, args, kwargs))

    def _on_compiled_call(self, module: nn.Module, /, *args: object, **kwargs: object) -> None:
        if model_parts.unwrapped(module) is self._model:
            self._unpatch()
            self._on_call(module, *args, **kwargs)
