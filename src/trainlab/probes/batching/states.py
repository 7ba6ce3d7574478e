"""Take the user's step only as far as the model's last hidden states."""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Batch, Split
from trainlab.adapters.subject import Subject
from trainlab.inspection.fields import fields_of
from trainlab.probes.dry_run import set_mode
from trainlab.sandbox import refuse_if_caused_by_sandbox
from trainlab.skipping import CannotCheck
from trainlab.tracing.torch_call import Args, Kwargs

Change = Callable[[Any], object]  # makes another batch from the collated one

_ROUNDING, _ROUNDING_IN_HALF_PRECISION = 1e-3, 0.05


class States(NamedTuple):
    values: torch.Tensor  # by row, position and channel, on the host
    rounding: float  # the share of their size that may be no more than rounding
    has_mask: bool  # the model was given an attention mask
    has_cache: bool


class _Reached(BaseException):
    """Ends the step, past the user's `except Exception`."""


def states_of(
    subject: Subject, split: Split, rows: Batch, change: Change, *, dropout: bool = True
) -> States:
    """Each call makes the same random draws, so batches of one shape get the same dropout."""
    found: list[States] = []
    assert subject.model is not None
    body = _body_of(subject.model)

    def before(*_: object) -> None:
        if not dropout:
            body.eval()

    def after(_: nn.Module, __: Args, kwargs: Kwargs, output: object) -> None:
        tensors = (x for x in fields_of(output).values() if isinstance(x, torch.Tensor))
        if (states := next((x for x in tensors if x.ndim == 3), None)) is not None:
            is_exact = states.dtype.itemsize > 2 and not _has_half_precision(body, states)
            has_mask = kwargs.get("attention_mask") is not None
            has_cache = getattr(output, "past_key_values", None) is not None
            rounding = _ROUNDING if is_exact else _ROUNDING_IN_HALF_PRECISION
            found.append(States(states.float().cpu(), rounding, has_mask, has_cache))
        raise _Reached

    with rehearsal(subject), torch.no_grad(), contextlib.suppress(_Reached):
        batch = change(split.collate(split.rows.fetch(rows)))
        set_mode(subject, split, training=True)
        body.register_forward_pre_hook(before)
        body.register_forward_hook(after, with_kwargs=True)
        try:
            subject.take_step(batch, training=True)
        except CannotCheck:
            raise
        except Exception as error:  # noqa: BLE001  The question then stays open.
            refuse_if_caused_by_sandbox(error)
            raise CannotCheck(f"a changed batch raises {type(error).__name__}") from None
    if not found:
        raise CannotCheck("the model gives no output for each token")
    return found[0]


def _body_of(model: nn.Module) -> nn.Module:
    """The transformer beneath any adapter, wrapper and head, or else the model itself."""
    inner = (x for x in model.modules() if isinstance(x, transformers.PreTrainedModel))
    return next((x.base_model for x in inner), model)


def _has_half_precision(body: nn.Module, states: torch.Tensor) -> bool:
    is_cast = torch.is_autocast_enabled(states.device.type)
    return is_cast or any(weight.dtype.itemsize <= 2 for weight in body.parameters())
