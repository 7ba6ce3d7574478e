"""Remember the few operations that can explain a fault: draws, cuts, squeezes, the first NaN."""

import dataclasses
from collections.abc import Sequence
from types import FrameType
from typing import Any

import torch

from trainlab.facts.trace import Event
from trainlab.probes.tracing.provenance import REARRANGE, Provenance, users_site
from trainlab.source import is_library, outward
from trainlab.subject.fields import is_readable

LEAVE_TORCH = frozenset({"item", "tolist", "numpy", "__array__", "__float__"})

_DRAWS = frozenset(
    """rand rand_like randn randn_like randint randint_like randperm bernoulli bernoulli_ normal
    normal_ uniform_ multinomial gumbel_softmax exponential_ poisson""".split()  # noqa: SIM905
)
_CUTS = LEAVE_TORCH | {"detach", "data", "tensor", "argmax", "long", "int"}
_FLAT = frozenset({"round", "sign", "floor", "ceil"})  # their gradient is zero everywhere
_MOST = 32


class Events:
    def __init__(self, provenance: Provenance, hunt: bool) -> None:
        self.draws: list[Event] = []
        self.cuts: list[Event] = []
        self.squeezes: list[Event] = []
        self.half_precision = False
        self._provenance = provenance
        self._hunt = hunt
        self._first_nan: Event | None = None
        self._last_infinity: Event | None = None
        self._unplaced_cuts = 0

    @property
    def non_finite(self) -> Event | None:
        # Masks hold infinities on purpose, so the first NaN tells more than the first of those.
        return self._first_nan or self._last_infinity

    def note(
        self,
        name: str,
        args: Any,
        kwargs: dict[str, Any],
        inputs: Sequence[torch.Tensor],
        outputs: Sequence[torch.Tensor],
        caller: FrameType,
    ) -> None:
        def event(detail: str = "", operation: str = name) -> Event:
            site = users_site()
            module, line = self._provenance.module_name(), site.line if site else None
            return Event(operation, module, line, detail, _is_users(caller))

        if _draws(name, args, kwargs) and len(self.draws) < _MOST:
            self.draws.append(event())
        if name == "squeeze" and inputs[0].shape[:1] == (1,) and inputs[0].ndim > 1:
            if (len(args) == 1 and not kwargs) or 0 in (*args[1:2], kwargs.get("dim")):
                self.squeezes.append(
                    event(f"{tuple(inputs[0].shape)} to {tuple(outputs[0].shape)}")
                )
        if outputs and outputs[0].dtype is torch.float16:
            self.half_precision = True
        trained = any(x.requires_grad and isinstance(x, torch.nn.Parameter) for x in inputs)
        if trained and name not in REARRANGE:
            self._place_cuts()
            if not torch.is_grad_enabled() and all(c.operation != "no_grad" for c in self.cuts):
                self.cuts.append(event(operation="no_grad"))
        elif name in _CUTS | _FLAT and len(self.cuts) < _MOST and _is_users(caller):
            if any(self._provenance.of(x).learned and x.is_floating_point() for x in inputs):
                self.cuts.append(event())
                self._unplaced_cuts += 1
        if self._hunt and self._first_nan is None and "empty" not in name:
            if _any(torch.isnan, outputs):
                self._first_nan = event(self._cause(inputs))
            elif _any(torch.isinf, outputs) and not _any(torch.isinf, inputs):
                self._last_infinity = event(self._cause(inputs))

    def _place_cuts(self) -> None:
        """A cut that another layer follows lies inside the model, not in the logging after it."""
        for index in range(len(self.cuts) - self._unplaced_cuts, len(self.cuts)):
            self.cuts[index] = dataclasses.replace(self.cuts[index], detail="between layers")
        self._unplaced_cuts = 0

    def _cause(self, inputs: Sequence[torch.Tensor]) -> str:
        for tensor in inputs:
            origin = self._provenance.of(tensor)
            if origin.resident and _any(torch.isnan, [tensor]):
                return f"{origin.name} already holds NaN"
        spans = [
            f"{float(x.min()):.3g} to {float(x.max()):.3g}"
            for x in (tensor.detach() for tensor in inputs[:2])
            if is_readable(x) and x.numel() and not x.is_complex()
        ]
        return f"its input runs from {', and from '.join(spans)}" if spans else ""


def _draws(name: str, args: Any, kwargs: dict[str, Any]) -> bool:
    if "dropout" in name:
        rate = args[1] if len(args) > 1 else kwargs.get("p", 0.5)
        active = args[2] if len(args) > 2 else kwargs.get("training", kwargs.get("train", True))
        return bool(rate and active)
    if name == "scaled_dot_product_attention":
        return bool(args[4] if len(args) > 4 else kwargs.get("dropout_p"))
    return name in _DRAWS


def _is_users(caller: FrameType) -> bool:
    """Whether the user made this call, leaving out the wrappers that torch puts around it."""
    for frame in outward(caller):
        module = frame.f_globals.get("__name__", "")
        if module not in ("torch.overrides", "torch.nn.functional", "torch._tensor"):
            return not is_library(frame.f_code.co_filename)
    return False


def _any(test: Any, tensors: Sequence[torch.Tensor]) -> bool:
    return any(is_readable(x) and x.is_floating_point() and test(x).any() for x in tensors)
