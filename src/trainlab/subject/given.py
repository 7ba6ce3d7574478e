"""Recognise and validate what the user passed, and learn what they call it."""

import dataclasses
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import datasets
import torch
import transformers
from torch.utils.data import DataLoader

from trainlab.facts.setup import Names
from trainlab.sandbox.object_graph import reach
from trainlab.source import is_library, is_users, outward
from trainlab.subject import Subject, anatomy
from trainlab.subject.rows import EmptyData
from trainlab.subject.run_folder import locate

EXPECTED = {
    "trainer": "a transformers.Trainer",
    "model": "a torch.nn.Module",
    "tokenizer": "a tokenizer or a processor",
    "data": "a Dataset, IterableDataset, DatasetDict, DataLoader or list of rows",
    "eval_data": "a Dataset, IterableDataset, DatasetDict, DataLoader or list of rows",
    "collate_fn": "a function from a list of rows to a batch",
    "optimizer": "a torch.optim.Optimizer",
    "step": "a function from a batch to its loss",
    "run_dir": "the path of an output folder, a checkpoint or a trainer_state.json",
}


@dataclass(frozen=True)
class Given:
    """The objects by keyword, and the user's variables for them and for what they hold."""

    objects: Mapping[str, Any]
    variables: Mapping[str, str] = field(default_factory=dict)
    asked: bool = True
    batched: bool = False
    step_reads: Mapping[str, object] = field(default_factory=dict)  # for a step made from frames
    predicts: bool = False

    def subject(self) -> Subject:
        """Read afresh each time, since training and fixes replace what a Trainer holds."""
        found = _completed(self.objects)
        names = Names(**{kind: self.variables.get(kind, path) for kind, path, _ in found})
        live = {kind: thing for kind, _, thing in found}
        if "model" in live:
            live["model"] = anatomy.unwrapped(live["model"])
        while hasattr(live.get("optimizer"), "optimizer"):
            live["optimizer"] = live["optimizer"].optimizer
        return Subject(
            **live,
            run_dir=self.objects.get("run_dir"),
            names=dataclasses.replace(names, **self._through_trainer(found)),
            asked=self.asked,
            batched=self.batched,
            variables=self.step_reads,
            predicts=self.predicts,
        )

    def _through_trainer(self, found: list[tuple[str, str, Any]]) -> dict[str, str]:
        # A fix to the data must reach the Trainer, not only the variable that it was made from.
        return {
            kind: self.variables.get("trainer", "trainer") + path.removeprefix("trainer")
            for kind, path, _ in found
            if path.startswith("trainer.") and (kind not in self.variables or "data" in kind)
        }


def gather(
    positional: Iterable[object],
    keywords: Mapping[str, Any],
    namespaces: Iterable[Mapping[str, Any]] | None = None,
) -> Given:
    objects = {kind: thing for kind, thing in keywords.items() if thing is not None}
    for thing in positional:
        kind = recognise(thing)
        if kind is None:
            raise TypeError(
                f"trainlab cannot tell what this {type(thing).__name__} is for. Pass a Trainer, "
                f"model, tokenizer, dataset, optimizer or folder, or name it: "
                f"{', '.join(EXPECTED)}."
            )
        if kind == "data" and kind in objects:
            kind = "eval_data"
        if kind in objects:
            raise TypeError(f"trainlab got more than one {kind}.")
        objects[kind] = thing
    if not objects:
        raise TypeError("trainlab has nothing to check. Pass a Trainer, a model, data or a folder.")
    for kind, thing in objects.items():
        _validate(kind, thing)
    if "run_dir" in objects:
        objects["run_dir"] = locate(objects["run_dir"])
    for kind, path, thing in _completed(objects):
        if "data" in kind:
            _require_rows(path, thing)
    return named(objects, namespaces)


def named(objects: Mapping[str, Any], namespaces: Iterable[Mapping[str, Any]] | None) -> Given:
    known = {id(thing): name for name, thing in reversed(list(variables(namespaces)))}
    found = _completed(objects)
    return Given(objects, {kind: known[id(x)] for kind, _, x in found if id(x) in known})


def recognise(thing: object) -> str | None:
    """The keyword under which a positional object belongs."""
    if isinstance(thing, type):
        return None
    if isinstance(thing, transformers.Trainer):
        return "trainer"
    if isinstance(thing, torch.nn.Module):
        return "model"
    if isinstance(thing, torch.optim.Optimizer):
        return "optimizer"
    if isinstance(thing, str | os.PathLike):
        return "run_dir"
    if _is_processor(thing):
        return "tokenizer"
    if _is_data(thing):
        return "data"
    return "collate_fn" if callable(thing) and "Collator" in type(thing).__name__ else None


def variables(namespaces: Iterable[Mapping[str, Any]] | None = None) -> Iterator[tuple[str, Any]]:
    """The user's variables, the nearest first; by default those of the calling code."""
    if namespaces is None:
        frames = [f for f in outward(sys._getframe()) if not is_library(f.f_code.co_filename)]
        namespaces = [space for frame in frames[:1] for space in (frame.f_locals, frame.f_globals)]
    for namespace in namespaces:
        for name, thing in list(namespace.items()):
            if name.isidentifier() and not name.startswith("_") and name not in ("In", "Out"):
                yield name, thing


def candidates(namespace: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The variables that could be passed, by keyword and then by name."""
    found: dict[str, dict[str, Any]] = {}
    for name, thing in namespace.items():
        kind = recognise(thing)
        if kind == "data" and is_dataset(thing):
            found.setdefault("data", {})[name] = found.setdefault("eval_data", {})[name] = thing
        elif isinstance(thing, FunctionType) and not is_library(thing.__code__.co_filename):
            if thing.__code__.co_argcount == 1 and "metric" not in name:
                found.setdefault("collate_fn" if "collat" in name else "step", {})[name] = thing
        elif kind not in (None, "data", "run_dir"):
            found.setdefault(str(kind), {})[name] = thing
    return found


def is_dataset(thing: object) -> bool:
    """Stricter than `_is_data`: a notebook is full of lists and iterables that are no dataset."""
    if isinstance(thing, list):
        return bool(thing) and isinstance(thing[0], Mapping | torch.Tensor)
    kinds = (datasets.Dataset, datasets.DatasetDict, datasets.IterableDataset, DataLoader)
    return isinstance(thing, (*kinds, datasets.IterableDatasetDict, torch.utils.data.Dataset))


def _is_processor(thing: object) -> bool:
    processors = (
        "PreTrainedTokenizerBase",
        "ProcessorMixin",
        "FeatureExtractionMixin",
        "ImageProcessingMixin",
    )
    return any(cls.__name__ in processors for cls in type(thing).__mro__)


def _is_data(thing: object) -> bool:
    if isinstance(thing, Mapping):
        splits = (datasets.Dataset, torch.utils.data.Dataset, DataLoader)
        return all(
            isinstance(part, splits)
            or (
                isinstance(part, list) and all(isinstance(row, Mapping | tuple) for row in part[:1])
            )
            for part in thing.values()
        )
    if isinstance(thing, str | bytes | type | torch.nn.Module) or _is_processor(thing):
        return False
    if hasattr(type(thing), "iloc"):  # a DataFrame is indexed by column
        return False
    return isinstance(thing, Iterable) or (
        hasattr(type(thing), "__getitem__") and hasattr(type(thing), "__len__")
    )


def _validate(kind: str, thing: object) -> None:
    if kind in ("collate_fn", "step"):
        fits = callable(thing) and not isinstance(thing, type)
    else:
        fits = recognise(thing) == kind.removeprefix("eval_")
    if not fits:
        got = f"the class {thing.__name__}" if isinstance(thing, type) else type(thing).__name__
        hint = ""
        if "data" in kind and (isinstance(thing, Mapping) or hasattr(thing, "iloc")):
            hint = " For columns, use datasets.Dataset.from_dict or from_pandas."
        raise TypeError(f"{kind} must be {EXPECTED[kind]}, not {got}.{hint}")


def _require_rows(path: str, data: Any) -> None:
    if isinstance(data, Mapping) and data:
        for name, split in data.items():
            if name == "train" or "eval" in path:
                _require_rows(f"{path}[{name!r}]", split)
        return
    rows: Any = data.dataset if isinstance(data, DataLoader) else data
    # The user's own `__len__` runs only in the sandbox, where `split_of` asks the same.
    if hasattr(type(rows), "__len__") and not is_users(type(rows)) and len(rows) == 0:
        raise EmptyData(path)


def _completed(objects: Mapping[str, Any]) -> list[tuple[str, str, Any]]:
    """Each object's keyword, a path to it from what was given, and the object."""
    found = {kind: (kind, thing) for kind, thing in objects.items() if kind != "run_dir"}
    held = {
        "model": "model",
        "tokenizer": "processing_class",
        "data": "train_dataset",
        "eval_data": "eval_dataset",
        "collate_fn": "data_collator",
        "optimizer": "optimizer",
    }
    for kind, attribute in held.items() if "trainer" in objects else ():
        if (thing := getattr(objects["trainer"], attribute)) is not None:
            found.setdefault(kind, (f"trainer.{attribute}", thing))
    for kind in ("data", "eval_data"):
        if isinstance(loader := objects.get(kind), DataLoader):
            found.setdefault("collate_fn", (f"{kind}.collate_fn", loader.collate_fn))
    holders = dict(found[kind] for kind in ("collate_fn", "data") if kind in found)
    candidates = [found.pop("tokenizer")] if "tokenizer" in found else []
    for path, thing in (*candidates, *reach(holders)):
        if _is_processor(thing) and hasattr(thing, "tokenizer"):
            path, thing = f"{path}.tokenizer", thing.tokenizer
        if isinstance(thing, transformers.PreTrainedTokenizerBase):
            found["tokenizer"] = (path, thing)
            break
    if "model" not in found and (model := likeliest_model({"step": objects.get("step")})):
        found["model"] = model
    return [(kind, path, thing) for kind, (path, thing) in found.items()]


def likeliest_model(roots: Mapping[str, object]) -> tuple[str, torch.nn.Module] | None:
    """The module with the most to train among those that `roots` lead to, and its path."""
    models = [(path, x) for path, x in reach(roots) if isinstance(x, torch.nn.Module)]
    return max(models, key=lambda named: _trainable(named[1]), default=None)


def _trainable(model: torch.nn.Module) -> tuple[int, int]:
    trainable = [weight.requires_grad for weight in model.parameters()]
    return sum(trainable), len(trainable)
