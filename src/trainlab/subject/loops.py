"""Run one batch the way the user's training would."""

import inspect
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import nn

from trainlab.skipping import CannotCheck
from trainlab.subject import Subject, anatomy, trainer
from trainlab.subject.fields import map_tensors
from trainlab.subject.splits import Split

LoopKind = Literal["trainer", "step", "forward", "guess"]


def kind_of(subject: Subject, by_position: bool) -> LoopKind | None:
    """`by_position`: the batch is a tuple, whose parts have no names to match `forward`'s."""
    if subject.step is not None:
        return "step"
    if subject.trainer is not None:
        return "trainer"
    return None if subject.model is None else "guess" if by_position else "forward"


def require_runnable(subject: Subject) -> None:
    """Raise `CannotCheck` where running the model would change it, hang or mean nothing."""
    model = subject.model
    if model is None:
        if subject.step is None:
            raise CannotCheck("no model: pass model= or trainer=")
        return
    if anatomy.is_sharded(model) or (subject.trainer and trainer.is_sharded(subject.trainer)):
        raise CannotCheck("under FSDP or DeepSpeed a step needs every process")
    offloaded = anatomy.offloaded_modules(model)
    for name, weight in model.named_parameters():
        if weight.is_meta and not name.startswith(offloaded):
            raise CannotCheck("parameters on the meta device have no values")


def set_up(subject: Subject, split: Split, training: bool) -> None:
    """Put the model in the state in which this split meets it."""
    if subject.trainer is not None:
        trainer.warm_up(subject.trainer, training)
    if (model := subject.model) is None:
        return
    if not (training and model.training):  # layers that the user keeps in eval mode stay so
        model.train(training)
    if split.improvised:  # a batch of one is trainlab's choice, not the user's
        for module in model.modules():
            if isinstance(module, nn.modules.batchnorm._BatchNorm):
                module.eval()


def run(subject: Subject, batch: Any, training: bool) -> Any:
    """What the step returns. A Trainer's step has made its backward pass; others may have."""
    if subject.step is not None:
        return subject.step(batch)
    if subject.trainer is None:
        assert subject.model is not None
        with torch.set_grad_enabled(training and _may_have_labels(batch)):
            return _forward(subject.model, batch)
    if training:
        return trainer.training_step(subject.trainer, batch)
    return subject.trainer.prediction_step(subject.trainer.model, batch, True)[0]


def loss_in(result: Any, subject: Subject) -> torch.Tensor | None:
    """The loss, in whatever a step or a model returned."""
    if isinstance(result, Mapping):
        result = result.get("loss")
    elif subject.step is None and subject.trainer is None:
        first = result[0] if isinstance(result, tuple) and result else result
        result = first if isinstance(first, torch.Tensor) and first.ndim == 0 else None
    elif isinstance(result, tuple | list) and result:
        result = result[0]
    return result if isinstance(result, torch.Tensor) else None


def _may_have_labels(batch: Any) -> bool:
    return isinstance(batch, Mapping) and len(batch) > 1


def _forward(model: nn.Module, batch: Any) -> Any:
    """Call the model with the parts of the batch that it takes, on the device where it is."""
    table = anatomy.token_table(model)
    first = table.weight if table is not None else next(model.parameters(), None)
    if first is not None and not first.is_meta:
        batch = map_tensors(lambda part: part.to(first.device), batch)
    parameters = anatomy.forward_parameters(model)
    named = [p for p in parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = {}
    if isinstance(batch, Mapping):
        batch = {"labels" if key == "label" else key: part for key, part in batch.items()}
        tensors = {key: part for key, part in batch.items() if isinstance(part, torch.Tensor)}
        kwargs = {key: tensors[key] for key in tensors if key in parameters or not named}
    else:
        parts = tuple(batch) if isinstance(batch, tuple | list) else (batch,)
        parts = parts[: max(1, sum(p.default is p.empty for p in named))]
        args = parts if all(isinstance(part, torch.Tensor) for part in parts) else ()
    advice = "tokenize the rows, or pass step= to show how the model is called"
    if not args and not set(kwargs) - {"labels"}:
        raise CannotCheck(f"the rows hold no tensor that the model takes: {advice}")
    try:
        inspect.Signature(list(parameters.values())).bind(*args, **kwargs)
    except TypeError as error:
        raise CannotCheck(f"the rows do not fit forward ({error}): {advice}") from error
    encoder_decoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    if encoder_decoder and not {"labels", "decoder_input_ids"} & set(kwargs):
        return anatomy.base_of(model).get_encoder()(*args, **kwargs)
    return model(*args, **kwargs)
