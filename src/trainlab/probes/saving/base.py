"""Hold the model under an adapter against the checkpoint that the adapter's config names."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from trainlab.checkpoints import sources
from trainlab.checkpoints.saved_layout import renamed_slots
from trainlab.checkpoints.weight_files import StoredWeights, weights_in
from trainlab.facts.saving import Base
from trainlab.inspection import model_parts
from trainlab.inspection.fields import is_readable
from trainlab.probes.saving.layers import Comparison

_SAMPLED_ROWS = 4
_MOST_ADDED_ROWS = 512
_USUAL_DTYPES = (torch.bfloat16, torch.float16)
_PLAIN_INITIALISATIONS = ("gaussian", "eva", "orthogonal")


def changes_its_base(config: Any) -> bool:
    """PiSSA, OLoRA, LoftQ and their like move a part of each weight into the adapter."""
    method = getattr(config, "init_lora_weights", None)
    return isinstance(method, str) and method not in _PLAIN_INITIALISATIONS


def base_against(
    folder: Path,
    model: PreTrainedModel,
    config: Any,
    comparison: Comparison,
    saved: Collection[int],
    tokenizer: Any,
    whole: bool,
) -> Base:
    """`saved` has the ids of the tensors in the adapter's file. `tokenizer` is the saved one."""
    table = model_parts.token_table(comparison.built)
    table_name = next(
        (f"{k}.weight" for k, x in comparison.built.named_modules() if x is table), None
    )
    added = list(getattr(tokenizer, "added_tokens_decoder", ()))[-_MOST_ADDED_ROWS:]
    stored = weights_in(folder)
    changed: dict[str, list[int]] = {}
    compared = 0
    for name, theirs in _on_disk(comparison, stored, config) if stored else ():
        ours = comparison.tensors[name]
        if id(ours) in saved or ours.requires_grad or ours.shape[1:] != theirs.shape[1:]:
            continue
        compared += 1
        if rows := _changed_rows(ours, theirs, whole, added if name == table_name else ()):
            changed[name] = rows
    stops = sources.stop_ids_in(folder)
    generation = getattr(model, "generation_config", None)
    wanted = sources.stop_ids(getattr(generation, "eos_token_id", None))
    return Base(
        name=str(folder),
        compared=compared,
        changed=tuple(sorted(changed, key=lambda name: name != table_name)),
        changed_rows=tuple(changed.get(table_name or "", ())),
        table_rows=_table_rows(model, folder, tokenizer),
        lost_stops=tuple(id_ for id_ in wanted if id_ not in stops),
        stops=stops,
        is_4bit=getattr(model, "is_loaded_in_4bit", False),
    )


def _on_disk(
    comparison: Comparison, stored: StoredWeights, config: Any
) -> Iterator[tuple[str, torch.Tensor]]:
    """Each tensor that should be as the checkpoint has it, once, with the checkpoint's."""
    built = comparison.built
    prefix = f"{built.base_model_prefix}."
    key_of = {key.removeprefix(prefix): key for key in stored}
    if any(name.removeprefix(prefix) not in key_of for name, _ in built.named_parameters()):
        for slot in renamed_slots(built):
            key = slot.keys[0].removeprefix(prefix)
            if not slot.convert and key in key_of:
                key_of[next(iter(slot.tensors)).removeprefix(prefix)] = key_of[key]
    # Loading does not use the layer that `modules_to_save` has copied.
    excused = tuple(
        f"{path}."
        for path, wrapper in comparison.wrappers.items()
        if changes_its_base(config)
        or hasattr(wrapper, "modules_to_save")
        or getattr(wrapper, "merged", False)
    )
    seen = set()
    for name, tensor in comparison.tensors.items():
        key = key_of.get(name.removeprefix(prefix), "")
        if key and id(tensor) not in seen and not name.startswith(excused):
            seen.add(id(tensor))
            if is_readable(tensor) and tensor.ndim and stored[key].is_floating_point():
                yield name, stored[key]


def _changed_rows(
    ours: torch.Tensor, theirs: torch.Tensor, whole: bool, also: Sequence[int]
) -> list[int]:
    """A row is unchanged if it is the checkpoint's, or that after a cast."""
    count = min(len(ours), len(theirs))
    if whole or ours.ndim == 1:
        rows: Sequence[int] = range(count)
        first, second = ours.detach()[:count], theirs[:count]
    else:
        spread = ((count - 1) * place // (_SAMPLED_ROWS - 1) for place in range(_SAMPLED_ROWS))
        rows = sorted({*spread, *(row for row in also if row < count)})
        first, second = ours.detach()[rows], theirs[rows]
    first, same = first.cpu(), torch.zeros(len(rows), dtype=torch.bool)
    for dtype in (first.dtype, *_USUAL_DTYPES):
        equal = first == second.to(dtype).to(first.dtype)
        same |= equal.reshape(len(rows), -1).all(1)
        if same.all():
            return []
    return [rows[place] for place in (~same).nonzero().flatten().tolist()]


def _table_rows(model: PreTrainedModel, folder: Path, tokenizer: Any) -> tuple[int, int] | None:
    """`AutoPeftModel` grows the base's table to the saved tokenizer, and never shrinks it."""
    stock = sources.vocab_size_in(folder)
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    if not (stock and rows) or rows == stock or tokenizer is None:
        return None
    loaded = max(stock, len(tokenizer))
    return None if loaded == rows else (rows, loaded)
