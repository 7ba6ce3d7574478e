"""A context in which the user's code can run and leave no trace."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.overrides import TorchFunctionMode

from trainlab.simulated_gpu import on_this_thread
from trainlab.subject import Subject, anatomy, trainer
from trainlab.subject.fields import tensors_in
from trainlab.subject.graphs import leaves_of
from trainlab.subject.silence import silence
from trainlab.subject.snapshot import Snapshot, random_state_kept, storage_key

_IN_PLACE_OPERATORS = frozenset(
    f"__i{name}__"
    for name in (
        "add",
        "sub",
        "mul",
        "div",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
    )
) | {"__setitem__"}
_KEEP_VALUES = frozenset({"requires_grad_", "detach_", "share_memory_"})
_WRITE_STATISTICS = frozenset(
    {"batch_norm", "instance_norm", "fused_moving_avg_obs_fake_quant", "_amp_update_scale_"}
)


@contextlib.contextmanager
def rehearsal(subject: Subject) -> Iterator[Snapshot]:
    """Whatever the block does to the subject is taken back, also after an interrupt."""
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_grad_enabled, torch.is_grad_enabled())
        stack.enter_context(on_this_thread())
        stack.enter_context(random_state_kept())
        stack.enter_context(silence())
        snapshot = subject.snapshot()
        guard = _WriteGuard(snapshot)
        stack.callback(_insist, snapshot.restore)
        stack.callback(_insist, guard.restore)
        stack.enter_context(_idle_optimizers())
        if "torch._dynamo" in sys.modules:  # a function mode would split a compiled graph
            stack.enter_context(torch.compiler.set_stance("force_eager"))
        for tensor in snapshot.tensors.values():
            if tensor.is_leaf and tensor.requires_grad:
                tensor.grad = None
        for module in snapshot.modules.values():
            if isinstance(module, anatomy.PARALLEL_WRAPPERS):  # no threads and no collectives
                module.forward = module.module.__call__  # type: ignore[method-assign]
        if subject.trainer is not None:
            trainer.isolate(subject.trainer)
        with guard:
            yield snapshot


def _insist(restore: Callable[[], None]) -> None:
    """An interrupt that lands in the middle of restoring must not leave it half done."""
    try:
        restore()
    except KeyboardInterrupt:
        restore()
        raise


@contextlib.contextmanager
def _idle_optimizers() -> Iterator[None]:
    """Every optimizer's `step` runs over no parameters."""
    taken: list[tuple[dict[str, Any], list[torch.Tensor]]] = []

    def take(optimizer: torch.optim.Optimizer, *_: Any) -> None:
        for group in optimizer.param_groups:
            taken.append((group, group["params"]))
            group["params"] = []

    def give_back(*_: Any) -> None:
        while taken:
            group, weights = taken.pop()
            group["params"] = weights

    with register_optimizer_step_pre_hook(take), register_optimizer_step_post_hook(give_back):
        try:
            yield
        finally:
            give_back()


class _WriteGuard(TorchFunctionMode):
    """Skips writes to parameters, and copies any other tensor of the user's before its first.

    So a hand-written `weight -= rate * weight.grad` costs no copy of the model.
    """

    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot
        self._known = {id(tensor) for tensor in snapshot.tensors.values()}
        self._weights: set[int] = set()
        self._others: dict[int, list[torch.Tensor]] = {}
        self._saved: list[tuple[torch.Tensor, Any, torch.Tensor]] = []
        for tensor in snapshot.tensors.values():
            if isinstance(tensor, torch.nn.Parameter) or (tensor.is_leaf and tensor.requires_grad):
                self._weights.add(storage_key(tensor))
            else:
                self._others.setdefault(storage_key(tensor), []).append(tensor)

    def __torch_function__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        if name in _WRITE_STATISTICS:
            self._save(list(tensors_in([*args, *kwargs.values()])))
        elif (target := _written(name, args, kwargs)) is not None:
            written = list(tensors_in([target]))
            if any(storage_key(tensor) in self._weights for tensor in written):
                return target
            self._save(written)
        elif name == "backward":
            self._adopt_leaves(args[0])
        elif kwargs.get("max_norm") is not None and name.startswith("embedding"):
            rows, weight = args[0].unique(), args[1].data
            self._saved.append((weight, rows, weight[rows]))
        return func(*args, **kwargs)

    def restore(self) -> None:
        while self._saved:
            data, index, values = self._saved[-1]
            data[index] = values
            self._saved.pop()

    def _save(self, tensors: list[torch.Tensor]) -> None:
        for tensor in tensors:
            for owned in self._others.pop(storage_key(tensor), ()):
                self._saved.append((owned.data, ..., owned.data.clone()))

    def _adopt_leaves(self, loss: Any) -> None:
        """Keep the gradients of weights that the loss depends on and the snapshot did not find."""
        for leaf in leaves_of(tensors_in([loss])):
            if isinstance(leaf, torch.nn.Parameter) and id(leaf) not in self._known:
                self._known.add(id(leaf))
                self._weights.add(storage_key(leaf))
                self._snapshot.add(leaf)
                leaf.grad = None


def _written(name: str, args: Any, kwargs: dict[str, Any]) -> Any:
    """The tensor, or list of tensors, that a call writes into."""
    in_place = name.endswith("_") and not name.endswith("__") and name not in _KEEP_VALUES
    if in_place or name in _IN_PLACE_OPERATORS or kwargs.get("inplace"):
        return args[0] if args else kwargs.get("tensor")  # as `torch.nn.init` names it
    return kwargs.get("out")
