"""Find the operation in a step that lets no gradient through, such as a dead ReLU."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node
from torch.overrides import TorchFunctionMode

from trainlab.facts.trial import Blocker
from trainlab.inspection.fields import is_readable, tensors_in
from trainlab.source import Site
from trainlab.tracing.learning.units import nodes_from
from trainlab.tracing.provenance import running_module, users_site
from trainlab.wording import submodule

_MOST_PASSED = 0.01


def named_layers(models: Mapping[str, nn.Module]) -> Iterator[tuple[str, nn.Module]]:
    """Each with the user's expression for it."""
    for variable, model in models.items():
        for path, layer in model.named_modules():
            is_item = path.isdigit() and isinstance(model, nn.Sequential)
            yield f"{variable}[{path}]" if is_item else submodule(variable, path), layer


class BlockedGradients(TorchFunctionMode):
    """Compares the gradient on both sides of each operation that keeps its input's shape."""

    def __init__(self, models: Mapping[str, nn.Module]) -> None:
        super().__init__()
        self._names = {id(layer): name for name, layer in named_layers(models)}
        self._blockers: list[tuple[Node, Blocker]] = []
        self._losses: list[Node] = []

    def blocker(self) -> Blocker | None:
        """The one nearest to the loss, of those that the gradient has no way around."""
        for node, blocker in self._blockers:
            if not self._is_bypassed(node):
                after = nodes_from(self._losses, without=node)
                is_hidden = any(hasattr(each, "variable") for each in after)
                return dataclasses.replace(blocker, is_hidden=is_hidden)
        return None

    def _is_bypassed(self, blocking: Node) -> bool:
        """As a residual branch is, or a small term of the loss. A weight alone is no way around."""
        before = {node for node in nodes_from([blocking]) if not hasattr(node, "variable")}
        return not before.isdisjoint(nodes_from(self._losses, without=blocking))

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        if func in (torch.Tensor.backward, torch.autograd.backward):
            self._losses += [loss.grad_fn for loss in tensors_in(args[:1]) if loss.grad_fn]
        result = func(*args, **kwargs or {})
        is_result = isinstance(result, torch.Tensor) and is_readable(result)
        if is_result and result.grad_fn and args and isinstance(args[0], torch.Tensor):
            others_learn = any(x.requires_grad and not x.is_leaf for x in tensors_in(args[1:]))
            is_layer = any(x.ndim > 1 and x.requires_grad for x in tensors_in(args[1:]))
            if result.shape == args[0].shape and result.ndim and not (others_learn or is_layer):
                place = (result.grad_fn, func.__name__.strip("_"), running_module(), users_site())
                result.grad_fn.register_hook(functools.partial(self._compare, *place))
        return result

    def _compare(
        self,
        node: Node,
        operation: str,
        module: nn.Module | None,
        site: Site | None,
        leaving: Sequence[torch.Tensor | None],
        arriving: Sequence[torch.Tensor | None],
    ) -> None:
        if leaving[0] is None or arriving[0] is None or not is_readable(leaving[0]):
            return
        out, into = (float(x.double().norm()) for x in (leaving[0], arriving[0]))
        if out < _MOST_PASSED * _usual_share(node, leaving[0]) * into:
            name, line = self._names.get(id(module)), site.line if site else None
            self._blockers.append((node, Blocker(operation, out / into, name, line)))


def _usual_share(node: Node, gradient: torch.Tensor) -> float:
    """A healthy softmax shares the gradient out among all its values."""
    if node.name() != "SoftmaxBackward0":
        return 1.0
    axis = ctypes.c_int64(node._saved_dim).value  # type: ignore[attr-defined]  # saved unsigned
    return 1 / gradient.shape[axis]
