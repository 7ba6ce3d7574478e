"""Compare a policy with its reference model, on one row."""

import dataclasses
from typing import Any

import torch
from torch import nn

from trainlab.adapters.objectives import ReferenceModel
from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.subject import Subject
from trainlab.facts.objectives import Reference
from trainlab.inspection.fields import fields_of
from trainlab.probes.survey import Survey
from trainlab.sandbox.records import storage_key
from trainlab.skipping import CannotCheck

_MOST_TOKENS = 64
_TEXT = "One short text shows whether two models agree."  # where a batch holds no ids
_EXACT, _HALF_PRECISION = 1e-4, 0.1


def compare(subject: Subject, survey: Survey, runs: bool, has_pairs: bool) -> Reference | None:
    """Unless the model `runs`, only the settings and the weights are read."""
    policy, reference = subject.model, subject.reference()
    if policy is None or reference is None or (reference.is_guess and not has_pairs):
        return None
    is_separate = reference.kind == "model"
    found = Reference(
        reference.kind,
        reference.variable,
        checkpoint=str(getattr(reference.model, "name_or_path", "")),
        beta=reference.beta,
        shared=_shared(policy, reference.model) if is_separate else (),
    )
    if found.shared or reference.has_trained or not runs:
        return found
    if _is_quantised(policy) != _is_quantised(reference.model):
        raise CannotCheck("only one of the policy and the reference is quantised")
    if _vocabulary(policy) != _vocabulary(reference.model):
        raise CannotCheck("the policy and the reference have tables of different sizes")
    with rehearsal(subject), torch.no_grad(), reference.precision():
        batch = survey.split.collate(survey.split.rows.fetch(survey.runs[0].rows))
        ids = _ids_in(batch, subject.tokenizer) % _vocabulary(policy)
        subject.set_mode(training=True)
        in_training = _log_probabilities(policy, ids)
        policy.eval()
        own = _log_probabilities(policy, ids)
        return dataclasses.replace(
            found,
            gap=_gap(policy, reference, batch, ids, own),
            dropout_gap=float((in_training - own).abs().mean()),
            rounding=_rounding(policy, reference),
        )


def _gap(
    policy: nn.Module, reference: ReferenceModel, batch: object, ids: torch.Tensor, own: Any
) -> float | None:
    if reference.kind != "stored":
        with reference.active():
            return float((_log_probabilities(reference.model.eval(), ids) - own).abs().mean())
    if reference.stored is None:
        return None
    row, counted, stored = reference.stored(batch)
    terms = _log_probabilities(policy, row)[counted[:, 1:].cpu() != 0]
    return abs(float(terms.sum()) - stored) / max(len(terms), 1)


def _shared(policy: nn.Module, reference: nn.Module) -> tuple[str, ...]:
    held = set(map(storage_key, reference.parameters()))
    trained = ((name, x) for name, x in policy.named_parameters() if x.requires_grad)
    return tuple(
        name for name, x in trained if x.numel() and not x.is_meta and storage_key(x) in held
    )


def _ids_in(batch: object, tokenizer: Any) -> torch.Tensor:
    for name, part in fields_of(batch).items():
        if "input_ids" in name and isinstance(part, torch.Tensor) and part.ndim == 2:
            return part[:1, :_MOST_TOKENS]
    if tokenizer is None:
        raise CannotCheck("its batches have no input_ids: pass tokenizer=")
    return torch.tensor([tokenizer.encode(_TEXT)[:_MOST_TOKENS]])


def _log_probabilities(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """Of each token after the first."""
    if model.config.is_encoder_decoder:
        raise CannotCheck("only models without an encoder are compared")
    logits = model(input_ids=ids.to(model.device)).logits[:, :-1].float()
    targets = ids[:, 1:, None].to(logits.device)
    return (logits.gather(-1, targets)[..., 0] - logits.logsumexp(-1)).cpu()


def _rounding(policy: Any, reference: ReferenceModel) -> float:
    """The same weights give the same numbers in any precision, if the same kernels run."""
    models: tuple[Any, Any] = policy, reference.model
    kernels = {(x.dtype, x.device, x.config._attn_implementation) for x in models}
    is_alike = (
        reference.kind == "model" and len(kernels) == 1 and not hasattr(policy, "peft_config")
    )
    is_full = all(x.dtype == torch.float32 and not _is_quantised(x) for x in models)
    is_mixed = torch.is_autocast_enabled(policy.device.type)
    return _EXACT if is_alike or (is_full and not is_mixed) else _HALF_PRECISION


def _is_quantised(model: nn.Module) -> bool:
    return bool(getattr(model, "is_quantized", False))


def _vocabulary(model: Any) -> int:
    return len(model.get_input_embeddings().weight)
