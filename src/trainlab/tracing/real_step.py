"""Trace a step of a real run, which must compute exactly what it would have untraced.

Unlike a rehearsal's tracer, this one replaces no index, keeps no graph and puts no hook on a
module. Where a `TorchFunctionMode` would itself change the result, it goes blind: it stops
seeing operations, and reports only the loss and the gradients.
"""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import torch
import transformers
from torch import nn
from torch._dynamo import eval_frame
from torch.utils._device import DeviceContext

from trainlab.adapters.subject import Subject
from trainlab.facts.trace import Trace
from trainlab.inspection import model_parts
from trainlab.patching import applied
from trainlab.simulated_gpu.mode import DeviceMode, mode_stack
from trainlab.source import module_of, outward
from trainlab.tracing import indices, losses
from trainlab.tracing.lookups import FarTooLong
from trainlab.tracing.loop.timing import Timer
from trainlab.tracing.provenance import running_module
from trainlab.tracing.torch_call import Args, Function, Kwargs
from trainlab.tracing.tracer import OwnFault, Tracer
from trainlab.tracing.wrapping import before_compiled_code

_MOST_OPERATIONS = 200_000
_COMPARISONS = ("eq", "__eq__", "ne", "__ne__")
_HAVE_FAST_PATHS = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)


class RealStepTracer(Tracer):
    def __init__(
        self,
        subject: Subject,
        timer: Timer,
        on_fault: Callable[[Exception], None],
        on_comparison: Callable[[], None],
    ) -> None:
        super().__init__(subject)
        self.blind_because: str | None = None
        self.is_paused = False  # while trainlab does its own work
        self._timer, self._on_fault, self._on_comparison = timer, on_fault, on_comparison
        self._process, self._operations = os.getpid(), 0
        self._open = contextlib.ExitStack()

    @property
    def has_called_model(self) -> bool:
        return bool(self._calls.count)

    @property
    def has_bad_gradient(self) -> bool:
        """Whether one is not finite, though the loss is."""
        half_precision = self._events.half_precision or self.blind_because is not None
        so_far = Trace(weights=self.gradients.weights, half_precision=half_precision)
        return (
            so_far.has_bad_gradient and self._loss is not None and bool(self._loss.isfinite().all())
        )

    def start(self) -> None:
        self._open.enter_context(self._reading_steps())
        if _within_compiled_code():
            self.blind_because = "it is compiled"
        else:
            self._open.enter_context(applied([before_compiled_code(self._on_compiled_code)]))
            self._open.enter_context(self._attached())

    def stop(self) -> None:
        self._open.close()
        self.is_paused = True

    def trace(self) -> Trace:
        whole = self._trace()
        if self.blind_because is None:
            return whole
        return Trace(
            blind=True,
            loss=whole.loss,
            loss_shape=whole.loss_shape,
            half_precision=True,  # for all that is known
            weights=whole.weights,
            trains_others=whole.trains_others,
        )

    def note_call(self, module: nn.Module, args: Args, kwargs: Kwargs) -> None:
        """The loop is about to call this module."""
        if any(isinstance(x, _HAVE_FAST_PATHS) and not x.training for x in module.modules()):
            self.go_blind("tracing would turn off the fast path of its attention")
        if (model := model_parts.unwrapped(module)) is self._subject.model:
            self._calls.note_inputs(model, args, kwargs)
        if isinstance(base := model_parts.base_of(model), transformers.PreTrainedModel):
            self._calls.note_mask(base, args, kwargs)

    def note_output(self, output: object) -> None:
        self._calls.note_output(None, None, output)

    def go_blind(self, reason: str) -> None:
        self.blind_because = self.blind_because or reason
        self._detach()

    def __torch_function__(
        self, func: Any, types: object, args: Args = (), kwargs: Kwargs | None = None
    ) -> Any:
        __tracebackhide__ = True
        self._operations += 1
        if self._operations > _MOST_OPERATIONS:
            self.blind_because = f"it has over {_MOST_OPERATIONS:,} operations"
        if self.is_paused or self.blind_because or os.getpid() != self._process:
            return func(*args, **kwargs or {})
        try:
            return self._dispatch(func, args, kwargs or {}, sys._getframe(1))
        finally:
            self._raised = None

    def own_work(self, observe: Callable[..., Any], *arguments: Any) -> Any:
        self._timer.pause()
        try:
            return super().own_work(observe, *arguments)
        except (OwnFault, torch.OutOfMemoryError) as fault:
            self.blind_because = "of a fault in trainlab"
            self._on_fault(fault.__cause__ if isinstance(fault, OwnFault) else fault)  # type: ignore[arg-type]
        finally:
            self._timer.resume()
        return None

    def _prepared(self, name: str, args: Args, kwargs: Kwargs) -> tuple[Args, Kwargs]:
        if name in indices.OPERATIONS or name in losses.OPERATIONS:
            with contextlib.suppress(FarTooLong):
                self.own_work(self._before, name, args, kwargs)
        return args, kwargs

    def _after(
        self, name: str, args: Args, kwargs: Kwargs, result: object, caller: FrameType
    ) -> None:
        if name in _COMPARISONS and self._are_prediction_and_label(args):
            self._on_comparison()
        super()._after(name, args, kwargs, result, caller)

    def _are_prediction_and_label(self, args: Args) -> bool:
        tensors = [x for x in args if isinstance(x, torch.Tensor)]
        learned = sorted(self._provenance.of(x).learned for x in tensors)
        is_pair = learned == [False, True] and tensors[0].numel() == tensors[1].numel() > 1
        return is_pair and running_module() is None

    def _backward(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        """`around_backward` has seen it already, blind or not."""
        return func(*args, **kwargs)

    def _differentiate(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return func(*args, **kwargs)

    def _on_compiled_code(self) -> None:
        if not self.is_paused:
            self.go_blind("it is compiled")

    @contextlib.contextmanager
    def _attached(self) -> Iterator[None]:
        """Beneath the user's modes, since their blocks may end before this step does."""
        with mode_stack() as modes:
            modes.insert(len(list(itertools.takewhile(_must_be_lowest, modes))), self)
        try:
            yield
        finally:
            self._detach()

    def _detach(self) -> None:
        with mode_stack() as modes:
            modes[:] = [mode for mode in modes if mode is not self]


def _must_be_lowest(mode: object) -> bool:
    """`set_default_device` enters its mode, where `with torch.device()` only pushes one."""
    is_default_device = isinstance(mode, DeviceContext) and hasattr(mode, "old_device")
    return is_default_device or isinstance(mode, DeviceMode)


def _within_compiled_code() -> bool:
    frames = (x for x in outward(sys._getframe()) if module_of(x) == eval_frame.__name__)
    return any(frame.f_code.co_name == "compile_wrapper" for frame in frames)
