"""Find a checkpoint by its name, on disk or in the Hub's cache. Nothing is downloaded."""

import json
from pathlib import Path
from typing import Any

import huggingface_hub

from trainlab.checkpoints.weight_files import StoredWeights, weights_in


def folder_of(name: str, revision: str | None = None, holding: str = "config.json") -> Path | None:
    if not name:
        return None
    try:
        if Path(name).is_dir():
            return Path(name)
        # transformers' `cached_file` asks the Hub even with `local_files_only`.
        file = huggingface_hub.try_to_load_from_cache(name, holding, revision=revision)
    except (OSError, ValueError):
        return None
    return Path(file).parent if isinstance(file, str) else None


def weights_of(name: str) -> StoredWeights | None:
    folder = folder_of(name)
    return weights_in(folder) if folder else None


def holds_adapter(name: str) -> bool:
    """Whether the name leads to an adapter and to no whole model."""
    folder = folder_of(name, holding="adapter_config.json")
    if folder is None:
        return False
    return (folder / "adapter_config.json").is_file() and not (folder / "config.json").is_file()


def json_in(file: Path) -> dict[str, Any]:
    """Empty if the file is missing or holds no object."""
    try:
        content = json.loads(file.read_bytes()) if file.is_file() else None
    except (OSError, ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def vocab_size_in(folder: Path | None) -> int | None:
    config = json_in(folder / "config.json") if folder else {}
    text_config = config.get("text_config")
    size = (text_config if isinstance(text_config, dict) else config).get("vocab_size")
    return size if isinstance(size, int) else None


def stop_ids(setting: object) -> tuple[int, ...]:
    """From an `eos_token_id`, which is an id, a list of them or None."""
    ids = setting if isinstance(setting, list | tuple) else [setting]
    return tuple(dict.fromkeys(id_ for id_ in ids if isinstance(id_, int)))


def stop_ids_in(folder: Path) -> tuple[int, ...]:
    """The ids at which `generate` stops, once the model is loaded from this folder."""
    settings = json_in(folder / "generation_config.json") or json_in(folder / "config.json")
    return stop_ids(settings.get("eos_token_id"))
