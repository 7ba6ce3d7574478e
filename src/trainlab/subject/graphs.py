"""Read autograd's graph."""

from collections.abc import Iterable, Iterator

import torch


def leaves_of(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """The weights, and other leaves, that a backward pass from these tensors would reach."""
    pending = [tensor.grad_fn for tensor in tensors]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending.extend(parent for parent, _ in node.next_functions)
        if (leaf := getattr(node, "variable", None)) is not None:
            yield leaf
