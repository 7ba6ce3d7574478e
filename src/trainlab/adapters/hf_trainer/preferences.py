"""Read the pairs and the reference model of TRL's trainers."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from trainlab.adapters.hf_trainer import generating
from trainlab.adapters.hf_trainer.libraries import comes_from
from trainlab.adapters.named_reference import reference_among
from trainlab.adapters.objectives import PairFormat, ReferenceModel

_COPY = "ref"  # TRL's name for its frozen copy of an adapter


def pair_format(trainer: Any, variable: str, dataset: object) -> PairFormat | None:
    collator, columns = trainer.data_collator, getattr(dataset, "column_names", None) or ()
    is_trls = type(collator).__module__.startswith("trl.")
    if not (is_trls and "chosen_ids" in columns and "rejected_ids" in columns):
        return None
    cuts = hasattr(collator, "max_length")
    return PairFormat(
        prompt="prompt_ids" if "prompt_ids" in columns else None,
        chosen="chosen_ids",
        rejected="rejected_ids",
        limit=getattr(collator if cuts else trainer.args, "max_length", None),
        setting=f"{variable}.data_collator.max_length" if cuts else None,
        keeps_end=getattr(collator, "truncation_mode", None) == "keep_end",
    )


def reference_of(trainer: Any, variable: str) -> ReferenceModel | None:
    has_trained = trainer.state.global_step > 0
    if not comes_from(trainer, "trl"):
        attributes = {f"{variable}.{name}": thing for name, thing in vars(trainer).items()}
        return reference_among(attributes, trainer.model, has_trained)
    if not hasattr(trainer, "ref_model"):
        return None
    beta, policy = getattr(trainer, "beta", None), trainer.model
    is_penalty = generating.generates(trainer)
    is_unused = set(getattr(trainer, "loss_types", ())) == {"sft"}
    if beta is None or is_unused or (is_penalty and beta == 0):
        return None
    reference = functools.partial(
        ReferenceModel,
        variable=f"{variable}.ref_model",
        model=policy,
        has_trained=has_trained,
        beta=None if is_penalty else beta,
        precision=trainer.accelerator.autocast,
    )
    if getattr(trainer, "precompute_ref_logps", False):
        is_plain_sum = getattr(trainer, "ld_alpha", None) is None
        return reference("stored", stored=_first_stored if is_plain_sum else None)
    if trainer.ref_model is not None:
        return reference("model", model=trainer.ref_model)
    if not hasattr(policy, "disable_adapter") or policy.active_peft_config.is_prompt_learning:
        return None
    copy = getattr(trainer, "ref_adapter_name", None) or _COPY
    if copy in policy.peft_config:
        return reference("adapter copy", active=functools.partial(_adapter, policy, copy))
    return reference("adapter off", active=policy.disable_adapter)


def _first_stored(batch: Any) -> tuple[Any, Any, float]:
    sums = batch["ref_chosen_logps" if "ref_chosen_logps" in batch else "ref_logps"]
    return batch["input_ids"][:1], batch["completion_mask"][:1], float(sums[0])


@contextlib.contextmanager
def _adapter(model: Any, name: str) -> Iterator[None]:
    before = model.active_adapter
    model.set_adapter(name)
    try:
        yield
    finally:
        model.set_adapter(before)
