"""Hold the model under an adapter against the checkpoint that the adapter's config names."""

import copy
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PretrainedConfig, PreTrainedModel

from trainlab.checkpoints import sources
from trainlab.checkpoints.saved_layout import renamed_slots
from trainlab.checkpoints.weight_files import StoredWeights
from trainlab.facts.saving import Base, Setting
from trainlab.inspection import model_parts
from trainlab.inspection.fields import is_readable
from trainlab.probes.saving.layers import Comparison
from trainlab.wording import clipped

_SAMPLED_ROWS = 4
_MOST_ADDED_ROWS = 512
_MOST_DRAWN = 4  # if more matrices have no key, the checkpoint has other names for them
_USUAL_DTYPES = (torch.bfloat16, torch.float16)
_PLAIN_INITIALISATIONS = ("gaussian", "eva", "orthogonal")
# PEFT's guides have the user give these again when they load the base.
_GIVEN_AGAIN = (
    *("id2label", "label2id", "problem_type", "vocab_size", "use_cache"),
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"),
)
_NOT_COMPUTED_WITH = ("_name_or_path", "architectures", "dtype", "version", "drop", "quantization")


def changes_its_base(adapter: Any) -> bool:
    """PiSSA, OLoRA, LoftQ and their like move a part of each weight into the adapter."""
    method = getattr(adapter, "init_lora_weights", None)
    moves_weights = isinstance(method, str) and method not in _PLAIN_INITIALISATIONS
    return moves_weights or bool(getattr(adapter, "layer_replication", None))


def config_of_base(config: PretrainedConfig, source: Path | None, adapter: Any) -> PretrainedConfig:
    """The one that the base will be loaded with. Where that is unknown, the one in memory."""
    kind = sources.json_in(source / "config.json").get("model_type") if source else None
    if not source or kind != config.model_type or getattr(adapter, "layer_replication", None):
        return copy.deepcopy(config)
    loaded = type(config).from_pretrained(source)
    for ours, theirs in ((config, loaded), (config.get_text_config(), loaded.get_text_config())):
        for name in filter(vars(ours).__contains__, _GIVEN_AGAIN):
            setattr(theirs, name, getattr(ours, name))
    return loaded


def config_changes(trained: PretrainedConfig, loaded: PretrainedConfig) -> Iterator[Setting]:
    theirs = loaded.to_dict()
    for name, value in trained.to_dict().items():
        if theirs.get(name, value) != value and not any(x in name for x in _NOT_COMPUTED_WITH):
            yield Setting(f"config.{name}", *(clipped(repr(x), 80) for x in (value, theirs[name])))


def with_weights(
    base: Base,
    stored: StoredWeights,
    comparison: Comparison,
    saved: Collection[int],
    adapter: Any,
    added_ids: Sequence[int] | None,
) -> Base:
    """`saved` has the ids of the tensors in the adapter's file.

    With `added_ids`, only a few rows are compared, and of the token table these too.
    """
    built, keys = comparison.built, _keys_by_name(comparison.built, stored)
    table = model_parts.token_table(built)
    table_name = next((f"{k}.weight" for k, x in built.named_modules() if x is table), "")
    frozen = _frozen_tensors(comparison, saved, adapter)
    changed: dict[str, list[int]] = {}
    compared = 0
    for name, ours in frozen.items():
        theirs = stored[key] if (key := keys.get(name)) else None
        if theirs is None or not theirs.is_floating_point() or ours.shape[1:] != theirs.shape[1:]:
            continue
        compared += 1
        also = added_ids if added_ids is None or name == table_name else ()
        if rows := _changed_rows(ours, theirs, also):
            changed[name] = rows
    found = {id(comparison.tensors[name]) for name in keys if name in comparison.tensors}
    # What the class itself freezes, such as a table of sines, it also computes.
    learned = {name for name, x in built.named_parameters() if x.requires_grad and x.ndim > 1}
    drawn = tuple(name for name, x in frozen.items() if name in learned and id(x) not in found)
    return replace(
        base,
        compared=compared,
        changed=tuple(sorted(changed, key=lambda name: name != table_name)),
        changed_rows=tuple(changed.get(table_name, ())),
        drawn=drawn if len(drawn) <= _MOST_DRAWN and table_name not in drawn else (),
        statistics=tuple(
            path
            for path, layer in built.named_modules()
            if isinstance(layer, nn.modules.batchnorm._BatchNorm)
            if f"{path}.running_mean" in frozen
        ),
    )


def with_stops(base: Base, source: Path, model: PreTrainedModel, tokenizer: Any) -> Base:
    stops = sources.stop_ids_in(source)
    generation = getattr(model, "generation_config", None)
    wanted = sources.stop_ids(getattr(generation, "eos_token_id", None))
    lost = tuple(id_ for id_ in wanted if id_ not in stops)
    template = str(getattr(tokenizer, "chat_template", None) or "")

    def written(ids: Sequence[int]) -> str | None:
        tokens = (tokenizer.convert_ids_to_tokens(id_) for id_ in ids if 0 <= id_ < len(tokenizer))
        by_name = tokenizer.eos_token if "eos_token" in template else None
        return next((x for x in tokens if x and (x in template or x == by_name)), None)

    turn_end = written(lost) if template and not written(stops) else None
    return replace(base, lost_stops=lost, stops=stops, turn_end=turn_end)


def table_rows(source: Path, model: PreTrainedModel, tokens: int) -> tuple[int, int] | None:
    """`AutoPeftModel` grows the base's table to the saved tokenizer, and never shrinks it."""
    stock = sources.vocab_size_in(source)
    rows = getattr(model.config.get_text_config(), "vocab_size", None)
    if not (stock and rows) or rows in (stock, max(stock, tokens)):
        return None
    return rows, max(stock, tokens)


def _keys_by_name(built: PreTrainedModel, stored: StoredWeights) -> dict[str, str | None]:
    """The key of each tensor that the checkpoint holds. None if it is split or joined there."""
    prefix = f"{built.base_model_prefix}."
    by_bare_name = {key.removeprefix(prefix): key for key in stored}
    named = {name: by_bare_name.get(name.removeprefix(prefix)) for name in built.state_dict()}
    keys: dict[str, str | None] = {name: key for name, key in named.items() if key}
    if any(name not in keys for name, _ in built.named_parameters()):
        for slot in renamed_slots(built):
            if key := by_bare_name.get(slot.keys[0].removeprefix(prefix)):
                keys |= dict.fromkeys(slot.tensors, None if slot.convert else key)
    return keys


def _frozen_tensors(
    comparison: Comparison, saved: Collection[int], adapter: Any
) -> dict[str, torch.Tensor]:
    """Those that loading will take from the base as they are there. A tied one comes once."""
    excused = tuple(
        f"{path}."
        for path, wrapper in comparison.wrappers.items()
        if changes_its_base(adapter)
        or hasattr(wrapper, "modules_to_save")
        or getattr(wrapper, "merged", False)
    )
    frozen: dict[str, torch.Tensor] = {}
    seen = {*saved, *(id(x) for name, x in comparison.tensors.items() if name.startswith(excused))}
    for name, tensor in comparison.tensors.items():
        if id(tensor) not in seen and not tensor.requires_grad:
            seen.add(id(tensor))
            if is_readable(tensor) and tensor.ndim and tensor.is_floating_point():
                frozen[name] = tensor
    return frozen


def _changed_rows(
    ours: torch.Tensor, theirs: torch.Tensor, also: Sequence[int] | None
) -> list[int]:
    """A row is unchanged if it is the checkpoint's, or that after a cast."""
    count = min(len(ours), len(theirs))
    if also is None or ours.ndim == 1:
        rows: Sequence[int] = range(count)
        first, second = ours.detach()[:count], theirs[:count]
    else:
        spread = ((count - 1) * place // (_SAMPLED_ROWS - 1) for place in range(_SAMPLED_ROWS))
        rows = sorted({*spread, *(row for row in also[-_MOST_ADDED_ROWS:] if row < count)})
        first, second = ours.detach()[rows], theirs[rows]
    first, same = first.cpu(), torch.zeros(len(rows), dtype=torch.bool)
    for dtype in (first.dtype, *_USUAL_DTYPES):
        equal = first == second.to(dtype).to(first.dtype)
        same |= equal.reshape(len(rows), -1).all(1)
        if same.all():
            return []
    return [rows[place] for place in (~same).nonzero().flatten().tolist()]
