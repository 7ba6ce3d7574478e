"""See what the user's optimizer finds when a step calls it."""

from typing import Any

import torch

from trainlab.subject import Subject


class Stepping:
    def __init__(self, subject: Subject) -> None:
        self.piles_up = False
        self._optimizer, self._model = subject.optimizer, subject.model
        self._found_gradients: set[bool] = set()
        self._marked: torch.Tensor | None = None

    @property
    def idle(self) -> bool:
        return self._found_gradients == {False}

    def note(self, optimizer: torch.optim.Optimizer, *_: Any) -> None:
        if optimizer is not self._optimizer or self._model is None:
            return
        gradients = (x.grad for x in self._model.parameters() if x.grad is not None)
        self._found_gradients.add(any(x.is_sparse or x.any() for x in gradients))
        if self._marked is not None and self._marked.grad is not None:
            self.piles_up = bool(self._marked.grad.isnan().all())

    def mark_leftover(self) -> bool:
        """Turn a gradient that the step left behind to NaN, which only clearing it removes."""
        groups = self._optimizer.param_groups if self._optimizer and self._found_gradients else ()
        for weight in (weight for group in groups for weight in group["params"]):
            if weight.grad is not None and not weight.grad.is_sparse and weight.grad.any():
                self._marked = weight if weight.grad.isfinite().all() else None
                weight.grad = torch.full_like(weight.grad, torch.nan)
                break
        return self._marked is not None
