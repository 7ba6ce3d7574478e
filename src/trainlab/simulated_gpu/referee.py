"""Follow a call that mixes devices down to its operators, and hold each to its rule."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from trainlab.simulated_gpu.machine import CPU, Machine, storage_of, tensors_in
from trainlab.simulated_gpu.rules import Operand, Rule, rule_for

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


def judge(rule: Rule, operands: Sequence[Operand]) -> torch.device:
    """The device of an operator's result. Raises if CUDA would."""
    if len({operand.device for operand in operands}) == 1:
        return operands[0].device
    try:
        return rule(operands)
    except RuntimeError:
        # Autograd makes gradients in C++, where nothing places them. To a hook or a custom
        # `backward` they would look like strays.
        if not in_backward():
            raise
        return next(operand.device for operand in operands if operand.device != CPU)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class Referee(TorchDispatchMode):
    """Judges one call.

    A tensor that the call makes from nothing has no device yet and suits any operator: the
    real implementation would have made it beside the inputs.
    """

    def __init__(self, machine: Machine, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self._machine = machine
        self._inputs = inputs
        self._placed = {storage_of(tensor) for tensor in inputs}

    def run(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with self:
            result = func(*args, **kwargs)
        leader = max(self._inputs, key=lambda tensor: tensor.dim() > 0)
        self._place_new(result, self._machine.device_of(leader))
        return result

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            # Autograd takes composite operators apart, but not under `inference_mode`.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        operands = self._operands(func._schema, args, kwargs)
        if not operands:
            return func(*args, **kwargs)
        rule = rule_for(func._schema.name.removeprefix("aten::"), func._schema.overload_name)
        device = judge(rule, operands)
        result = func(*args, **kwargs)
        self._place_new(result, device)
        return result

    def _operands(self, schema: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Operand]:
        given = dict(zip((each.name for each in schema.arguments), args, strict=False)) | kwargs
        return [
            Operand(
                name=argument.name,
                device=self._machine.device_of(tensor),
                is_scalar=tensor.dim() == 0,
                is_written=argument.alias_info is not None and argument.alias_info.is_write,
                type_name=self._machine.type_name(tensor),
            )
            for argument in schema.arguments
            for tensor in tensors_in([given.get(argument.name)])
            # torch's own kernels judge `meta` tensors.
            if not tensor.is_meta and storage_of(tensor) in self._placed
        ]

    def _place_new(self, result: object, device: torch.device) -> None:
        for tensor in tensors_in([result]):
            if (storage := storage_of(tensor)) not in self._placed:
                self._placed.add(storage)
                self._machine.place(tensor, device)
