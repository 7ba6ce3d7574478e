"""Load a small model back in full, on the CPU. Call these only inside a rehearsal."""

import copy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from trainlab.checkpoints.saved_adapter import active_adapter
from trainlab.checkpoints.saved_layout import tensors_of
from trainlab.facts.saving import Setting
from trainlab.probes.checkpoint_weights import is_equal


def load_model(model: PreTrainedModel, folder: Path, **options: Any) -> PreTrainedModel:
    """With the dtype and the attention of `model`, as those are the user's to choose again."""
    attention = "sdpa" if model.config._attn_implementation == "sdpa" else "eager"
    return type(model).from_pretrained(
        folder, dtype=model.dtype, attn_implementation=attention, **options
    )


def load_adapter(model: Any, base: PreTrainedModel, source: Path, folder: Path) -> nn.Module:
    """No config is saved with an adapter, so the user is taken to load the base as before."""
    import peft

    config = copy.deepcopy(base.config)
    loaded = load_model(base, source, config=config, ignore_mismatched_sizes=True)
    name = active_adapter(model)
    # A table of another size comes back new. PEFT has saved it, or trains rows of it.
    return peft.PeftModel.from_pretrained(loaded, folder, name, torch_device="cpu")


def differing_tensors(trained: nn.Module, loaded: nn.Module) -> tuple[str, ...]:
    theirs = tensors_of(loaded)
    return tuple(
        name
        for name, weight in trained.named_parameters()
        if name in theirs and not is_equal(weight.detach(), theirs[name].detach())
    )


def generation_changes(trained: PreTrainedModel, folder: Path) -> Iterator[Setting]:
    config: Any = getattr(trained, "generation_config", None)
    if config is None or not (folder / "generation_config.json").is_file():
        return
    loaded = type(config).from_pretrained(folder).to_dict()
    for name, value in config.to_dict().items():
        is_plain = isinstance(value, bool | int | float | str) and not name.startswith("_")
        if is_plain and name != "transformers_version" and loaded.get(name) != value:
            yield Setting(name, repr(value), repr(loaded.get(name)))
