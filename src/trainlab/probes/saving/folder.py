"""The probe: read what the files of a saved model show."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath
from typing import Any, Literal

from trainlab.checkpoints import sources
from trainlab.checkpoints.configured_model import default_vocab_size, fit_of
from trainlab.checkpoints.saved_adapter import PEFT_PREFIX
from trainlab.checkpoints.saved_tokenizer import TokenizerFiles, has_tokenizer
from trainlab.checkpoints.weight_files import TOKEN_TABLE, StoredWeights, weights_in
from trainlab.facts.checkpoints import Run
from trainlab.facts.saving import SavedAdapter, SavedModel
from trainlab.probes.probe import Context, probe

_SINGLE_AND_SHARDED = ("model.safetensors", "model.safetensors.index.json")
_LORA_HALF = re.compile(r"(lora_(?:embedding_)?)([AB])\b")
# PEFT lists each usual name of a head in `modules_to_save`, and a model has one of them.
_HEADS = frozenset({"classifier", "score", "qa_outputs"})


@probe("saved_model", needs=("run",), check="the saved model", thorough=True)
def read_saved_model(context: Context, run: Run | None) -> SavedModel | None:
    """Of the final model if the run's folder has one, and otherwise of its last checkpoint."""
    if not (run and run.asked and run.folder and run.checkpoints):
        return None
    for folder in filter(None, (run.folder, run.newest)):
        if (stored := weights_in(folder)) is not None:
            return _saved_model(context, folder, stored)
    return None


def _saved_model(context: Context, folder: Path, stored: StoredWeights) -> SavedModel | None:
    name = "adapter_config.json" if stored.is_adapter else "config.json"
    if not (config := sources.json_in(folder / name)):
        return None
    stock = str(config.get("base_model_name_or_path") or config.get("_name_or_path") or "")
    source = sources.folder_of(stock)
    stock_rows = sources.vocab_size_in(source)
    # Recipes for sound and pictures save no tokenizer, so its absence suggests nothing there.
    reads_text = not (folder / "preprocessor_config.json").is_file()
    tables = (stored.shape(key) for key in stored if TOKEN_TABLE.search(key))
    saved = SavedModel(
        folder,
        table_rows=max((shape[0] for shape in tables if shape), default=None),
        stock_rows=stock_rows or (default_vocab_size(config) if reads_text else None),
        stock=stock if stock_rows else "",
    )
    # Scripts often save the tokenizer once, beside the checkpoints or in a folder of its own.
    places = [folder, folder / "tokenizer"]
    if folder.match("checkpoint-*"):
        places.append(folder.parent)
    generates_as: Path | None = folder
    if stored.is_adapter:  # which is loaded with its base's settings, whatever lies beside it
        generates_as = source if config.get("task_type") in (None, "CAUSAL_LM") else None
    if place := next(filter(has_tokenizer, places), None):
        files, rows = TokenizerFiles(place), saved.table_rows
        saved = replace(
            saved,
            has_tokenizer=True,
            tokenizer_size=files.size,
            beyond_table=tuple(x for x, id_ in files.added.items() if rows and id_ >= rows),
            stops=files.stops(generates_as) if generates_as else None,
        )
    if stored.is_adapter:
        return replace(saved, adapter=_adapter(stored, config, stock))
    base = sources.json_in(folder / "adapter_config.json").get("base_model_name_or_path")
    saved = replace(
        saved,
        beside_adapter=bool(base) and Path(str(base)).name != folder.name,
        hides_shards=all((folder / name).is_file() for name in _SINGLE_AND_SHARDED)
        and any(folder.glob("model-*-of-*.safetensors")),
    )
    fit = context.attempt("the saved keys against the config's class", fit_of, stored, config)
    if fit and not fit.unfilled and not (folder / "training_args.bin").is_file():
        fit = fit._replace(unplaced=())  # a published checkpoint keeps its pretraining heads
    return replace(saved, **fit._asdict()) if fit else saved


def _adapter(stored: StoredWeights, config: Mapping[str, Any], base: str) -> SavedAdapter:
    second_halves = [key for key in stored if ".lora_B." in key]
    only_lora = 2 * len(second_halves) == len(stored) > 0
    return SavedAdapter(
        tensors=len(stored),
        missing=tuple(_missing(stored, config)),
        untrained=only_lora and not any(stored[key].any() for key in second_halves),
        wrapped_twice=any(key.startswith(2 * PEFT_PREFIX) for key in stored),
        base=base,
        base_is=_what_is(base),
    )


def _missing(stored: StoredWeights, config: Mapping[str, Any]) -> Iterator[str]:
    for key in stored:
        other = _LORA_HALF.sub(lambda half: half[1] + "AB"[half[2] == "A"], key)
        if 0 in stored.shape(key) and config.get("peft_type") != "ADALORA":  # which prunes ranks
            yield key.removeprefix(PEFT_PREFIX)
        elif other not in stored:
            yield other.removeprefix(PEFT_PREFIX)
    # A name that the model lacks is passed over in silence, so only all of them missing counts.
    names = config.get("modules_to_save")
    modules = [str(name) for name in names] if isinstance(names, list) else []
    if _HEADS.intersection(modules) and not any(f"{x}." in key for x in modules for key in stored):
        yield " or ".join(dict.fromkeys(modules))


def _what_is(base: str) -> Literal["model", "adapter", "gone", "unknown"]:
    if sources.holds_adapter(base):
        return "adapter"
    if sources.folder_of(base):
        return "model"
    # `owner/name` may be on the Hub, and a relative path may be right from another folder.
    return "gone" if Path(base).is_absolute() or PureWindowsPath(base).drive else "unknown"
