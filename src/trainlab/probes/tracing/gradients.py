"""Read each parameter's gradient after a backward pass."""

from collections.abc import Container, Iterator

import torch

from trainlab.facts.trace import Weight
from trainlab.subject import Subject, anatomy
from trainlab.subject.snapshot import Snapshot


def weights_of(subject: Subject, snapshot: Snapshot, used: Container[int]) -> tuple[Weight, ...]:
    """`used` holds the ids of the tensors that the forward pass read."""
    if (model := subject.model) is None:
        return ()
    registered = dict(model.named_parameters())
    hidden = dict(_hidden(model))
    held = _optimized(subject, snapshot)
    return tuple(
        Weight(
            name=name,
            count=weight.numel(),
            trainable=weight.requires_grad,
            used=id(weight) in used,
            gradient=_norm(weight.grad),
            optimized=None if held is None else id(weight) in held,
            registered=name in registered,
        )
        for name, weight in (registered | hidden).items()
    )


def _hidden(model: torch.nn.Module) -> Iterator[tuple[str, torch.Tensor]]:
    """The weights that the model holds and has not registered."""
    registered = set(map(id, model.parameters()))
    for name, tensor in anatomy.unregistered_tensors(model).items():
        if tensor.grad_fn is None:
            if tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
                yield name, tensor
        elif len(parents := tensor.grad_fn.next_functions) == 1:  # `nn.Parameter(x).to(device)`
            source = getattr(parents[0][0], "variable", None)
            if isinstance(source, torch.nn.Parameter) and id(source) not in registered:
                yield name, source


def _optimized(subject: Subject, snapshot: Snapshot) -> set[int] | None:
    """The ids of the parameters that the optimizers hold, or that Trainer's will hold."""
    if subject.optimizer is not None:
        groups = [group for optimizer in snapshot.optimizers for group in optimizer.param_groups]
        return {id(weight) for group in groups for weight in group["params"]}
    if subject.trainer is not None and subject.model is not None:
        return {id(weight) for weight in subject.model.parameters() if weight.requires_grad}
    return None


def _norm(gradient: torch.Tensor | None) -> float | None:
    if gradient is None or gradient.is_meta:
        return None
    values = gradient.coalesce().values() if gradient.is_sparse else gradient
    widened = torch.float32 if values.dtype is torch.float16 else None
    return float(torch.linalg.vector_norm(values, dtype=widened))
