"""Tell, from a traced batch, which fields are the model's inputs and which is its target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from trainlab.facts.data import IGNORED
from trainlab.facts.setup import Model
from trainlab.facts.trace import Array, DryRun, LossCall

Task: TypeAlias = Literal["classes", "regression"]

_SHORTEST_SIDE = 5  # of a picture
_CLASS_LOSSES = ("cross_entropy", "nll_loss")
_USUAL_TARGETS = ("labels", "label", "target", "targets", "y")
_DESCRIBE_IDS = ("attention_mask", "token_type_ids", "position_ids", "special_tokens_mask")


@dataclass(frozen=True)
class Roles:
    inputs: tuple[str, ...]
    texts: Mapping[str, str | None]  # the inputs that are runs of token ids, each with its mask
    target: str | None = None
    task: Task | None = None  # None for tokens, or if it is not known
    choices: int | None = None  # the classes that the loss tells apart
    ignored: int = IGNORED


def roles_in(run: DryRun, model: Model | None) -> Roles:
    trace = run.trace
    fields = {name: array for name, array in run.batch.items() if array.is_numeric}
    if lists := _picture_lists(fields):
        return Roles(lists, {})
    looked_up = {x.field for x in trace.lookups if x.kind != "label" and x.field}
    fed = looked_up | {layer.field for layer in trace.first_layers}
    calls = [x for x in trace.losses if x.target_field in fields and x.target_field not in fed]
    call = next(iter(calls), None)
    target = call.target_field if call else _likeliest_target(fields, fed)
    targets = {target, *(each.target_field for each in calls)}
    used = (trace.read | fed) & fields.keys() if trace.sound else None
    inputs = [x for x in fields if x in (used or fields) and x not in targets]
    inputs = [x for x in inputs if fields[x].shape and not x.endswith(_DESCRIBE_IDS)]
    tokens = run.token_tables.keys() - {x.field for x in trace.lookups if x.part is not None}
    texts = {
        name: _mask_of(name, fields)
        for name in inputs
        if (name in tokens or name.endswith("input_ids")) and len(fields[name].shape) == 2
    }
    if target is None:
        return Roles(tuple(inputs), texts)
    if call is not None:
        task, choices = _task_of(call, fields[target], run)
    else:
        is_scored = (
            target in trace.read if trace.loss is not None else _predicts(model, run, inputs)
        )
        task, choices = _likeliest_task(fields[target]) if is_scored else None, None
    ignored = IGNORED if call is None or call.ignored is None else call.ignored
    return Roles(tuple(inputs), texts, target, task, choices, ignored)


def is_picture(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] in (1, 3) and min(shape[1:]) >= _SHORTEST_SIDE


def list_holding(field: str) -> str | None:
    """`images` for `images[2]`, and `[0]` for `[0][2]`."""
    return field.rpartition("[")[0] or None if field.endswith("]") else None


def _picture_lists(fields: Mapping[str, Array]) -> tuple[str, ...]:
    """A detector is given a list with a picture for each row, since their sizes differ."""
    lists = (list_holding(name) for name, array in fields.items() if is_picture(array.shape))
    return tuple(dict.fromkeys(filter(None, lists)))


def _likeliest_target(fields: Mapping[str, Array], fed: set[str]) -> str | None:
    """Where the loss is none of torch's, or was not run."""
    left = [name for name in fields if name not in fed and not name.endswith(_DESCRIBE_IDS)]
    if named := [name for name in left if name in _USUAL_TARGETS]:
        return named[0]
    return "[1]" if list(fields) == ["[0]", "[1]"] and "[1]" in left else None


def _mask_of(name: str, fields: Mapping[str, Array]) -> str | None:
    mask = name.replace("input_ids", "attention_mask")
    return mask if mask != name and mask in fields else None


def _predicts(model: Model | None, run: DryRun, inputs: Sequence[str]) -> bool:
    """False for what may be an autoencoder or a language model, which leave labels alone."""
    if model is None or model.last_linear is None or model.head:
        return model is None
    sizes = [np.prod(run.batch[name].shape[1:]) for name in inputs]
    return model.last_linear.rows not in sizes


def _likeliest_task(target: Array) -> Task | None:
    if np.prod(target.shape[1:]) != 1 or target.values is None:
        return None
    is_class = not target.is_float or np.isin(target.values, (0, 1)).all()
    return "classes" if is_class else "regression"


def _task_of(call: LossCall, target: Array, run: DryRun) -> tuple[Task | None, int | None]:
    is_single = np.prod(target.shape[1:]) == 1
    if call.function in _CLASS_LOSSES:
        choices = call.scores.shape[1 if len(call.scores.shape) > 1 else 0]
        is_token = choices in run.token_tables.values() or (choices > 1000 and not is_single)
        is_one_hot = target.is_float and target.shape[1:] == (choices,)
        fits = is_one_hot if call.target.is_float else not is_token
        return ("classes" if fits else None), choices
    if call.function.startswith("binary_cross_entropy"):
        return ("classes", 2) if is_single else (None, None)
    return (None if call.function == "kl_div" else "regression"), None
