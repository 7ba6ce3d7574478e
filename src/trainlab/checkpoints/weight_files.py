"""The weights in a checkpoint's folder, mapped from disk and never run as code."""

import json
import pickle
import re
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open

from trainlab.checkpoints.history import UnreadableRun
from trainlab.facts.checkpoints import Shape

TOKEN_TABLE = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|shared)\.weight")

_WEIGHTS = (
    "model.safetensors",
    "model.safetensors.index.json",
    "adapter_model.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "adapter_model.bin",
)
_WRAPPER_PREFIXES = ("module.", "_orig_mod.")  # DataParallel's and torch.compile's
_PICKLE_START = b"\x80"


def weight_files(folder: Path) -> list[Path]:
    """The files that make up the weights, present or not. For a broken index, just that file."""
    first = next((folder / name for name in _WEIGHTS if (folder / name).is_file()), None)
    if first is None:
        # The index is written after its shards.
        shard = next(folder.glob("model-*-of-*.safetensors"), None)
        return [folder / "model.safetensors.index.json"] if shard else []
    if first.suffix != ".json":
        return [first]
    try:
        shards = json.loads(first.read_bytes())["weight_map"].values()
        return sorted({folder / Path(shard).name for shard in shards}) or [first]
    except (ValueError, LookupError, TypeError, AttributeError):
        return [first]


def is_complete(file: Path) -> bool:
    """Whether a safetensors or torch file was written to its end. No tensor is read."""
    try:
        if file.suffix == ".safetensors":
            with safe_open(file, "np"):  # "pt" refuses a path that is not UTF-8
                return True
        with file.open("rb") as stream:
            # torch's old format is a bare pickle, which has no mark at its end.
            return stream.read(1) == _PICKLE_START or zipfile.is_zipfile(stream)
    except (SafetensorError, OSError):
        return False


class StoredWeights(Mapping[str, torch.Tensor]):
    """A checkpoint's tensors by key, less any wrapper's `prefix`. Each is read on request."""

    def __init__(self, folder: Path) -> None:
        files = weight_files(folder)
        if not files:
            raise UnreadableRun(f"{folder} holds no weights.")
        self.is_adapter = files[0].name.startswith("adapter_")
        self._sources: dict[str, safe_open | torch.Tensor] = {}
        for file in files:
            self._sources |= _open(file)
        self.prefix = ""
        while wrapper := self._common_wrapper_prefix():
            self.prefix += wrapper

    def _common_wrapper_prefix(self) -> str:
        keys = list(self)
        for prefix in _WRAPPER_PREFIXES:
            if keys and all(key.startswith(prefix) for key in keys):
                return prefix
        return ""

    def shape(self, key: str) -> Shape:
        source = self._sources[self.prefix + key]
        if isinstance(source, torch.Tensor):
            return tuple(source.shape)
        return tuple(source.get_slice(self.prefix + key).get_shape())

    def __getitem__(self, key: str) -> torch.Tensor:
        source = self._sources[self.prefix + key]
        return source if isinstance(source, torch.Tensor) else source.get_tensor(self.prefix + key)

    def __contains__(self, key: object) -> bool:
        return f"{self.prefix}{key}" in self._sources

    def __iter__(self) -> Iterator[str]:
        return (key.removeprefix(self.prefix) for key in self._sources)

    def __len__(self) -> int:
        return len(self._sources)


def weights_in(folder: Path) -> StoredWeights | None:
    try:
        return StoredWeights(folder)
    except UnreadableRun:  # reported as incomplete, or rotated away since it was listed
        return None


def _open(file: Path) -> dict[str, safe_open | torch.Tensor]:
    try:
        if file.suffix == ".safetensors":
            handle = safe_open(file, "pt")
            return dict.fromkeys(handle.keys(), handle)
        loaded = torch.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except pickle.UnpicklingError:
        raise UnreadableRun(f"{file} holds more than tensors, so it is not opened.") from None
    except (SafetensorError, OSError, RuntimeError, EOFError, IndexError, UnicodeError) as error:
        raise UnreadableRun(f"{file} cannot be read: {error}") from None
    if not isinstance(loaded, Mapping):
        raise UnreadableRun(f"{file} is not a state dict.")
    return {key: value for key, value in loaded.items() if isinstance(value, torch.Tensor)}
