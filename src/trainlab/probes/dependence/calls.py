"""Collect the calls of modules that lead to a step's loss, with copies of their inputs."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import torch
from torch import nn
from torch.autograd.graph import Node

from trainlab.inspection import model_parts
from trainlab.inspection.fields import fields_of, is_readable, map_tensors, tensors_in
from trainlab.sandbox.autograd_graph import nodes_of
from trainlab.tracing.loop.follower import Follower
from trainlab.tracing.loop.models import Module
from trainlab.tracing.loop.places import Place
from trainlab.tracing.torch_call import Args, Kwargs

Tensors = Mapping[str, torch.Tensor]

SCORES = "the scores"  # stands for the output of a module that returns only its loss
_MOST_CALLS = 3
_MOST_LOSSES = 4


@dataclass(frozen=True)
class Loss:
    target: torch.Tensor
    outputs: tuple[str, ...]  # of the call, that its scores come from


@dataclass(frozen=True)
class Call:
    module: nn.Module
    name: str  # the user's expression for it
    root: nn.Module  # the model that it is a part of
    args: Args
    kwargs: Kwargs
    inputs: Tensors  # the tensors in the arguments, by the names and in the order of `forward`'s
    autocast: Mapping[str, torch.dtype]  # by the type of device
    outputs: tuple[str, ...] = ()  # those that the step's loss comes from
    losses: tuple[Loss, ...] = ()

    def arguments(self, inputs: Tensors) -> tuple[Args, Kwargs]:
        """With these tensors in place of its own."""
        replacements = {id(self.inputs[name]): tensor for name, tensor in inputs.items()}
        args, kwargs = map_tensors(lambda x: replacements.get(id(x), x), (self.args, self.kwargs))
        return args, kwargs


@dataclass
class _Pending:
    call: Call
    nodes: dict[str, Node] = field(default_factory=dict)  # that made its outputs
    own_loss: Loss | None = None  # the first that its `forward` computed


class CallCollector(Follower):
    """Listens up to the first backward pass that a call leads to. `calls` is set from then on."""

    def __init__(self, when_done: Callable[[], None] = lambda: None) -> None:
        self.calls: list[Call] | None = None
        self._when_done = when_done
        self._pending: list[_Pending] = []
        self._running: _Pending | None = None
        self._losses: list[tuple[torch.Tensor, Loss]] = []  # each with its scores

    def on_forward(
        self, module: Module, called: nn.Module, place: Place, args: Args, kwargs: Kwargs
    ) -> None:
        inner = model_parts.unwrapped(called)
        is_new = all(each.call.module is not inner for each in self._pending)
        has_room = self.calls is None and len(self._pending) < _MOST_CALLS
        if is_new and has_room and torch.is_grad_enabled():
            call = copy_of_call(inner, module.name, module.root() or inner, args, kwargs)
            self._running = _Pending(call)

    def after_forward(self, called: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        pending, self._running = self._running, None
        if pending is not None and not isinstance(output, BaseException):
            outputs = outputs_in(output).items()
            pending.nodes = {name: x.grad_fn for name, x in outputs if x.grad_fn is not None}
            if pending.nodes or pending.own_loss:
                self._pending.append(pending)

    def on_loss(self, function: str, scores: object, target: object) -> None:
        if self.calls is not None or len(self._losses) == _MOST_LOSSES:
            return
        if not (isinstance(scores, torch.Tensor) and isinstance(target, torch.Tensor)):
            return
        if scores.requires_grad and is_readable(target):
            loss = Loss(target.detach().clone(), (SCORES,))
            self._losses.append((scores, loss))
            if self._running is not None:
                self._running.own_loss = self._running.own_loss or loss

    def before_backward(self, loss: object) -> None:
        if self.calls is None and isinstance(loss, torch.Tensor):
            calls = (self._joined(each, loss) for each in self._pending)
            self.calls = [call for call in calls if call.outputs and call.inputs]
            self._pending, self._losses = [], []
            self._when_done()

    def _joined(self, pending: _Pending, total: torch.Tensor) -> Call:
        """The call, with the outputs and the losses that autograd's graph connects to it."""

        def leading_to(tensor: torch.Tensor) -> tuple[str, ...]:
            graph = set(nodes_of([tensor]))
            return tuple(name for name, node in pending.nodes.items() if node in graph)

        # A loss module that tokenizes its texts itself is given no tensor but the labels.
        args = pending.call.args
        takes_tensors = not args or bool(list(tensors_in(args[:1])))
        if not (outputs := leading_to(total)) and pending.own_loss and takes_tensors:
            return dataclasses.replace(pending.call, outputs=(SCORES,), losses=(pending.own_loss,))
        losses = (dataclasses.replace(x, outputs=leading_to(scores)) for scores, x in self._losses)
        fed = tuple(loss for loss in losses if loss.outputs)
        return dataclasses.replace(pending.call, outputs=outputs, losses=fed)


def outputs_in(output: object) -> dict[str, torch.Tensor]:
    """A single number, such as a loss, belongs to no example and to no position."""
    tensors = _readable_in(output).items()
    return {name: x for name, x in tensors if x.ndim and x.numel() and x.is_floating_point()}


def _readable_in(thing: object) -> dict[str, torch.Tensor]:
    parts = fields_of(thing).items()
    return {name: x for name, x in parts if isinstance(x, torch.Tensor) and is_readable(x)}


def copy_of_call(called: nn.Module, name: str, root: nn.Module, args: Args, kwargs: Kwargs) -> Call:
    copies: set[int] = set()

    def copy_of(tensor: torch.Tensor) -> torch.Tensor:
        if not is_readable(tensor) or isinstance(tensor, nn.Parameter):
            return tensor
        copy = tensor.detach().clone()
        copies.add(id(copy))
        return copy

    args, kwargs = map_tensors(copy_of, (args, kwargs))
    parameters = model_parts.forward_parameters(called).values()
    names = [x.name for x in parameters if x.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    names += (f"argument {place + 1}" for place in range(len(names), len(args)))
    given = _readable_in(dict(zip(names, args, strict=False)) | kwargs)
    ranks = {key: place for place, key in enumerate(names)}
    in_order = sorted(given, key=lambda key: ranks.get(key, len(ranks)))
    inputs = {key: given[key] for key in in_order if id(given[key]) in copies}
    devices = {tensor.device.type for tensor in inputs.values()}
    autocast = {x: torch.get_autocast_dtype(x) for x in devices if torch.is_autocast_enabled(x)}
    return Call(called, name, root, args, kwargs, inputs, autocast)
