"""Hold a folder's keys against the class that its config names.

Only a class of transformers itself is built, on `meta`, so no code of the folder's is run.
"""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedModel

from trainlab.checkpoints.saved_layout import slots_in, tensors_of
from trainlab.checkpoints.weight_files import StoredWeights
from trainlab.facts.checkpoints import Shape
from trainlab.sandbox import Sandbox
from trainlab.sandbox.network import offline
from trainlab.skipping import CannotCheck
from trainlab.wording import clipped, quoted

# Old checkpoints have these, and the loader renames or drops them.
_LEGACY_KEY = re.compile(r"\.(gamma|beta|position_ids|inv_freq|masked_bias|weight_[gv])$")
_MOST_LAYERS = 1000


class Fit(NamedTuple):
    architecture: str
    unplaced: tuple[str, ...]
    unfilled: tuple[str, ...]
    misshapen: dict[str, tuple[Shape, Shape]]


def default_vocab_size(config: Mapping[str, Any]) -> int | None:
    """That of the architecture's first checkpoint, as a rule."""
    kind = config.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        return None
    config_class = transformers.CONFIG_MAPPING[kind]
    return None if config_class.sub_configs else getattr(config_class(), "vocab_size", None)


def fit_of(stored: StoredWeights, config: Mapping[str, Any]) -> Fit:
    model = _built_from(config)
    slots = slots_in(model, stored)
    tensors = tensors_of(model)
    placed = {key for slot in slots for key in slot.keys} | tensors.keys()
    filled = {id(tensor) for slot in slots for tensor in slot.tensors.values()}
    unexpected = [_LEGACY_KEY, *(model._keys_to_ignore_on_load_unexpected or ())]
    optional = [
        *(model._keys_to_ignore_on_load_missing or ()),
        *(model._keys_to_ignore_on_save or ()),
    ]
    # The loader adds or drops the backbone's prefix as needed.
    prefix = f"{model.base_model_prefix}."
    bare_keys = {key.removeprefix(prefix) for key in stored}
    bare_places = {name.removeprefix(prefix) for name in placed}
    unplaced = (
        key
        for key in stored
        if key.removeprefix(prefix) not in bare_places
        and not any(re.search(pattern, key) for pattern in unexpected)
    )
    has_legacy_names = any(key.endswith((".gamma", ".weight_g")) for key in stored)
    unfilled = (
        name
        for name, parameter in model.named_parameters()
        if id(parameter) not in filled and name.removeprefix(prefix) not in bare_keys
        if not (has_legacy_names or any(re.search(pattern, name) for pattern in optional))
    )
    shapes = {
        name: (stored.shape(slot.keys[0]), tuple(tensor.shape))
        for slot in slots
        if not slot.convert
        for name, tensor in slot.tensors.items()
    }
    misshapen = {name: pair for name, pair in shapes.items() if pair[0] != pair[1]}
    return Fit(type(model).__name__, tuple(unplaced), tuple(unfilled), misshapen)


def _built_from(config: Mapping[str, Any]) -> PreTrainedModel:
    names = config.get("architectures")
    name = str(names[0]) if isinstance(names, list) and names else ""
    if "auto_map" in config or "quantization_config" in config:
        raise CannotCheck("the model has code of its own, or is quantised")
    try:
        kind: Any = getattr(transformers, name, None)
        if not (hasattr(kind, "config_class") and PreTrainedModel in kind.__mro__):
            raise CannotCheck(f"{quoted(name)} is not a class of transformers")
        with Sandbox({}) as sandbox, sandbox.run(), offline(), torch.device("meta"):
            model = kind(kind.config_class.from_dict(_plain_settings(config)))
            model.tie_weights()
    except CannotCheck:
        raise
    except Exception as error:  # noqa: BLE001  A config can fail in any way.
        raise CannotCheck(f"its config builds no {name}: {clipped(str(error), 100)}") from None
    return model


def _plain_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what names a kernel or other code to load, at any depth."""
    for key, value in config.items():
        if "layer" in key and isinstance(value, int) and value > _MOST_LAYERS:
            raise CannotCheck(f"its config has {quoted(key)} at {value:,}")
    return {
        key: _plain_settings(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key.startswith("_") or "implementation" in key or key == "auto_map")
    }
