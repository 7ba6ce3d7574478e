"""Save the model as the user would. Call these only inside a rehearsal."""

import collections
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from trainlab import sandbox
from trainlab.facts.saving import Refusal
from trainlab.probes.saving.layers import shared_names
from trainlab.skipping import CannotCheck
from trainlab.tracing.failures import is_out_of_memory
from trainlab.wording import error_text

_NUDGE = 0.02


def nudge_trainable_weights(model: nn.Module) -> None:
    """Move them as training will. A LoRA starts at zero, so nothing would show its loss."""
    with torch.no_grad():
        for weight in model.parameters():
            if weight.requires_grad and weight.is_floating_point():
                weight.add_(torch.randn_like(weight), alpha=_NUDGE)


def leave_out_values(model: nn.Module, keep_every_key: bool) -> None:
    """Make the model save one value of each matrix, which still shares its tensor's storage.

    Unless `keep_every_key`, a matrix that is not shared is left out, since saving may split it.
    """

    def shrink(_: nn.Module, state: dict[str, Any], *__: object) -> None:
        tensors = {key: x for key, x in state.items() if isinstance(x, torch.Tensor) and x.ndim > 1}
        uses = collections.Counter(x.data_ptr() for x in tensors.values())
        for key, tensor in tensors.items():
            if keep_every_key or uses[tensor.data_ptr()] > 1:
                state[key] = tensor[(slice(1),) * tensor.ndim]
            else:
                del state[key]

    model._register_state_dict_hook(shrink)


def leave_out_vocabulary(tokenizer: Any) -> None:
    """Make the tokenizer save one empty file, which shows that it was asked to."""
    tokenizer.save_pretrained = lambda to, **_: Path(to, "tokenizer_config.json").touch()


def refusal_to_save(save: Callable[[Path], None], model: nn.Module, folder: Path) -> Refusal | None:
    try:
        save(folder)
    except Exception as error:  # noqa: BLE001  It is the finding.
        if is_out_of_memory(error) or (isinstance(error, OSError) and error.errno):
            raise CannotCheck(f"saving failed: {error_text(error)}") from None
        sandbox.refuse_if_caused_by_sandbox(error)
        if _generation_config_refuses(model, folder):
            return Refusal("saving", error_text(error, 400), of_generation_config=True)
        named = (group for group in shared_names(model) if all(x in str(error) for x in group))
        return Refusal("saving", error_text(error, 400), shared=tuple(next(named, ())))
    return None


def _generation_config_refuses(model: nn.Module, folder: Path) -> bool:
    config: Any = getattr(model, "generation_config", None)
    try:
        if config is not None:
            config.save_pretrained(folder)
    except (ValueError, TypeError):
        return True
    return False
