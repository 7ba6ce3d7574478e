"""Recognise and validate what the user passed, and learn what they call it."""

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any

import transformers
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader

from trainlab.adapters import registry
from trainlab.adapters.subject import Subject
from trainlab.checkpoints.folder import locate
from trainlab.facts.setup import Names
from trainlab.inspection import model_parts
from trainlab.inspection.blocks import is_filtered_out
from trainlab.inspection.kinds import is_data, is_dataset, is_processor
from trainlab.inspection.optimizers import optimizes
from trainlab.inspection.rows import EmptyData
from trainlab.inspection.variables import Namespaces, users_variables
from trainlab.sandbox.object_graph import Named, reachable
from trainlab.source import is_users, is_users_function

EXPECTED = {
    "trainer": "a transformers.Trainer or another library's Trainer",
    "model": "a torch.nn.Module",
    "tokenizer": "a tokenizer or a processor",
    "data": "a Dataset, IterableDataset, DatasetDict, DataLoader or list of rows",
    "eval_data": "a Dataset, IterableDataset, DatasetDict, DataLoader or list of rows",
    "collate_fn": "a function from a list of rows to a batch",
    "optimizer": "a torch.optim.Optimizer",
    "step": "a function from a batch to its loss",
    "run_dir": "the path of an output folder, a checkpoint or a trainer_state.json",
}
_MAY_BE_SEVERAL = ("model", "optimizer")


@dataclass(frozen=True)
class UserObjects:
    """The objects by keyword, and the user's variables for them and for what they hold."""

    by_keyword: Mapping[str, Any]
    variables: Mapping[str, str] = field(default_factory=dict)  # by keyword
    more: Mapping[str, nn.Module | Optimizer] = field(default_factory=dict)  # by variable
    asked: bool = True
    batched: bool = False
    step_reads: Mapping[str, object] = field(default_factory=dict)  # for a step made from frames
    predicts: bool = False

    def subject(self) -> Subject:
        """Read afresh each time, since training and fixes replace what a trainer holds."""
        found = _completed(self.by_keyword)
        names = {kind: self._name(kind, path) for kind, (path, _) in found.items()}
        if "model" in found:
            names["model"] += model_parts.path_within_wrappers(found["model"][1])
        return registry.adapter_for(self.by_keyword)(
            **{kind: _unwrapped(thing) for kind, (_, thing) in found.items()},
            run_dir=self.by_keyword.get("run_dir"),
            names=Names(**names),
            more={name: _unwrapped(thing) for name, thing in self.more.items()},
            asked=self.asked,
            batched=self.batched,
            variables=self.step_reads,
            predicts=self.predicts,
        )

    def _name(self, kind: str, path: str) -> str:
        holder, dot, rest = path.partition(".")
        # A fix to the data must reach the trainer, and not only the variable that it came from.
        through_holder = dot and holder == "trainer" and "data" in kind
        if kind in self.variables and not through_holder:
            return self.variables[kind]
        return f"{self.variables.get(holder, holder)}{dot}{rest}"


def gather(
    positional: Iterable[object], keywords: Mapping[str, Any], namespaces: Namespaces | None = None
) -> UserObjects:
    passed = _filed(positional, keywords)
    if not passed:
        raise TypeError("trainlab has nothing to check. Pass a Trainer, a model, data or a folder.")
    for kind, things in passed.items():
        for thing in things:
            _validate(kind, thing)
        if len(things) > 1:
            _validate_several(kind, passed)
    _put_main_first(passed)
    objects = {kind: things[0] for kind, things in passed.items()}
    if "run_dir" in objects:
        objects["run_dir"] = locate(objects["run_dir"])
    for kind, (path, thing) in _completed(objects).items():
        if "data" in kind:
            _require_rows(path, thing)
    return named(objects, namespaces, [x for things in passed.values() for x in things[1:]])


def named(
    objects: Mapping[str, Any],
    namespaces: Namespaces | None,
    more: Iterable[nn.Module | Optimizer] = (),
) -> UserObjects:
    known = {id(thing): name for name, thing in reversed(list(users_variables(namespaces)))}
    found = _completed(objects)
    return UserObjects(
        objects,
        {kind: known[id(thing)] for kind, (_, thing) in found.items() if id(thing) in known},
        {known.get(id(x), f"{recognise(x)}_{place}"): x for place, x in enumerate(more, start=2)},
    )


def recognise(thing: object) -> str | None:
    """The keyword under which a positional object belongs."""
    if isinstance(thing, type):
        return None
    if keyword := registry.keyword_for(thing):
        return keyword
    if isinstance(thing, nn.Module):
        return "model"
    if isinstance(thing, Optimizer):
        return "optimizer"
    if isinstance(thing, str | os.PathLike):
        return "run_dir"
    if is_processor(thing):
        return "tokenizer"
    if is_data(thing):
        return "data"
    return "collate_fn" if callable(thing) and "Collator" in type(thing).__name__ else None


def candidates(namespace: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """The variables that could be passed, by keyword and then by name."""
    found: dict[str, dict[str, Any]] = {}
    for name, thing in namespace.items():
        for keyword in _keywords_to_offer(name, thing):
            found.setdefault(keyword, {})[name] = thing
    return found


def _keywords_to_offer(name: str, thing: object) -> list[str]:
    kind = recognise(thing)
    if kind == "data":
        return ["data", "eval_data"] if is_dataset(thing) or registry.keyword_for(thing) else []
    if isinstance(thing, FunctionType) and is_users_function(thing):
        if thing.__code__.co_argcount != 1 or "metric" in name:
            return []
        return ["collate_fn" if "collat" in name else "step"]
    return [] if kind in (None, "run_dir") else [str(kind)]


def _filed(positional: Iterable[object], keywords: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The objects under each keyword. A list of models or optimizers is taken apart."""
    passed = {
        kind: list(thing) if kind in _MAY_BE_SEVERAL and _holds_only(kind, thing) else [thing]
        for kind, thing in keywords.items()
        if thing is not None
    }
    for thing in _taken_apart(positional):
        kind = recognise(thing)
        if kind is None:
            raise TypeError(
                f"trainlab cannot tell what this {type(thing).__name__} is for. Pass a Trainer, "
                f"model, tokenizer, dataset, optimizer or folder, or name it: "
                f"{', '.join(EXPECTED)}."
            )
        second_dataset = kind == "data" and kind in passed
        passed.setdefault("eval_data" if second_dataset else kind, []).append(thing)
    return passed


def _taken_apart(things: Iterable[Any]) -> Iterator[object]:
    for thing in things:
        several = any(_holds_only(kind, thing) for kind in _MAY_BE_SEVERAL)
        yield from thing if several else [thing]


def _holds_only(kind: str, thing: Any) -> bool:
    return type(thing) in (list, tuple) and bool(thing) and all(recognise(x) == kind for x in thing)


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


def _validate_several(kind: str, passed: Mapping[str, list[Any]]) -> None:
    if kind not in _MAY_BE_SEVERAL:
        raise TypeError(f"trainlab got more than one {kind}.")
    if kind == "model" and not {"step", "trainer", "optimizer"} & passed.keys():
        raise TypeError("trainlab got more than one model. Pass step= to show how they are used.")


def _put_main_first(passed: dict[str, list[Any]]) -> None:
    """The main model is the first that is trained, and the main optimizer is the one for it."""
    models, optimizers = passed.get("model", []), passed.get("optimizer", [])

    def is_trained(model: nn.Module) -> bool:
        if optimizers:
            return any(optimizes(each, model) for each in optimizers)
        return any(weight.requires_grad for weight in model.parameters())

    if len(models) > 1:
        models.sort(key=is_trained, reverse=True)
    if models and len(optimizers) > 1:
        optimizers.sort(key=lambda each: optimizes(each, models[0]), reverse=True)


def _require_rows(path: str, data: Any) -> None:
    if isinstance(data, Mapping) and data:
        for name, split in data.items():
            if name == "train" or "eval" in path:
                _require_rows(f"{path}[{name!r}]", split)
        return
    rows: Any = data.dataset if isinstance(data, DataLoader) else data
    if is_filtered_out(rows):  # the survey can tell whether a trainer did that, which is a finding
        return
    # The user's own `__len__` runs only in the sandbox, where the survey asks the same.
    if hasattr(type(rows), "__len__") and not is_users(type(rows)) and len(rows) == 0:
        raise EmptyData(path)


def _completed(objects: Mapping[str, Any]) -> dict[str, Named]:
    """The objects and what they hold, by keyword, each with a path from what was passed."""
    found = {kind: (kind, thing) for kind, thing in objects.items() if kind != "run_dir"}
    for kind, (path, thing) in registry.adapter_for(objects).held_by(objects).items():
        if thing is not None:
            found.setdefault(kind, (path, thing))
    for kind in ("data", "eval_data"):
        if isinstance(loader := objects.get(kind), DataLoader):
            found.setdefault("collate_fn", (f"{kind}.collate_fn", loader.collate_fn))
    passed = [found.pop("tokenizer")] if "tokenizer" in found else []
    holders = dict(found[kind] for kind in ("collate_fn", "data") if kind in found)
    if tokenizer := _first_tokenizer([*passed, *reachable(holders)]):
        found["tokenizer"] = tokenizer
    in_step = {"step": objects.get("step")}
    if "model" not in found and (model := model_parts.likeliest_model(in_step)):
        found["model"] = model
    return found


def _first_tokenizer(things: Iterable[Named]) -> Named | None:
    for path, thing in things:
        if is_processor(thing) and hasattr(thing, "tokenizer"):
            path, thing = f"{path}.tokenizer", thing.tokenizer
        if isinstance(thing, transformers.PreTrainedTokenizerBase):
            return path, thing
    return None


def _unwrapped(thing: Any) -> Any:
    if isinstance(thing, nn.Module):
        return model_parts.unwrapped(thing)
    while isinstance(thing, Optimizer) and hasattr(thing, "optimizer"):
        thing = thing.optimizer
    return thing
