"""A loss function gets the kind of scores and targets that it is defined on."""

import math
from collections.abc import Iterator

import numpy as np

from trainlab.facts import Facts
from trainlab.facts.trace import LossCall
from trainlab.finding import Finding, Fix
from trainlab.fixes import data as data_fixes
from trainlab.rules.phrases import can_edit_data, failed_runs, for_each_split, raised
from trainlab.rules.rule import finding, rule

_OVER_CLASSES = ("cross_entropy", "nll_loss")
_BY_ELEMENT = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
_RAW = ("linear", "addmm", "matmul", "__matmul__", "conv1d", "conv2d", "relu", "tanh")


def _calls(facts: Facts) -> list[LossCall]:
    """One for each line and function."""
    calls = [call for run in reversed(facts.dry_runs) for call in run.trace.losses]
    return list({(call.function, call.line): call for call in calls}.values())


def classes_on_last_axis(facts: Facts) -> LossCall | None:
    """A call with scores of (batch, length, classes), where torch reads axis 1 as the classes."""
    return next(
        (
            call
            for call in _calls(facts)
            if call.function in _OVER_CLASSES and len(call.scores.shape) > 2
            if call.target.shape == call.scores.shape[:-1] and not call.target.is_float
            if call.scores.shape[1] != call.scores.shape[-1]
        ),
        None,
    )


@rule(
    "targets have the type and shape that their loss takes",
    "label-dtype",
    "loss-shape-mismatch",
    view="Batch",
    needs=_calls,
    crashes=True,
)
def targets(facts: Facts) -> Iterator[Finding]:
    if call := classes_on_last_axis(facts):
        yield finding(
            "error",
            "loss-shape-mismatch",
            f"{call.function} takes axis 1 for the classes, and its scores are {call.scores.shape}",
            f"The targets are {call.target.shape}, so the classes are on the last axis.",
            at=call.line,
            fix=Fix(f"{call.function}(logits.flatten(0, -2), labels.flatten())"),
        )
        return
    for run, failure in list(failed_runs(facts))[:1]:
        call = run.trace.losses[-1] if run.trace.losses else None
        in_backward = failure.stage == "the backward pass" and "dtype" in failure.text
        if (
            call is None
            or call.swapped
            or failure.mixes_devices
            or not (failure.operation == call.function or in_backward)
        ):
            return
        stored = run.batch.get(call.target_field or "", call.target)
        if wanted := _wanted_dtype(call, stored.shape):
            column = next((x for x in (call.target_field, "label") if x in run.raw[0]), None)
            yield _wrong_dtype(facts, call, wanted, column, raised(failure))
        elif call.scores.shape != call.target.shape and "between 0 and 1" not in failure.text:
            if _by_token(call, facts):
                return  # the rule on alignment names the row
            one_more = call.target.shape == (*call.scores.shape[:-1], 1)
            squeezable = one_more or call.scores.shape == (*call.target.shape, 1)
            if len(run.rows) == len(facts.dry_runs[0].rows):
                yield finding(
                    "error",
                    "loss-shape-mismatch",
                    f"{call.function} gets scores of {call.scores.shape} and targets of "
                    f"{call.target.shape}, which do not fit",
                    raised(failure),
                    at=call.line,
                    fix=Fix(f"{'target' if one_more else 'scores'}.squeeze(-1)")
                    if squeezable
                    else None,
                )


def _by_token(call: LossCall, facts: Facts) -> bool:
    return any(
        len(row[field].shape) == 1 and row[field].shape != row["input_ids"].shape
        for row in facts.dry_runs[0].raw
        if (field := str(call.target_field)) in row and "input_ids" in row
    ) and call.scores.shape[0] > len(facts.dry_runs[0].rows)


def _wanted_dtype(call: LossCall, stored_shape: tuple[int, ...]) -> str | None:
    scores, target = call.scores, call.target
    whole = target.values is not None and bool(np.all(target.values == np.floor(target.values)))
    one_per_row = target.shape == scores.shape[:1] + scores.shape[2:]
    if call.function in _OVER_CLASSES:
        if one_per_row:
            return "int64" if target.dtype != "int64" and whole else None
        return "float32" if stored_shape == scores.shape and not target.is_float else None
    if target.shape == scores.shape:
        return scores.dtype if target.dtype != scores.dtype else None
    # transformers takes float labels to mean several labels for each row.
    picked_for_floats = call.line is None or "cross_entropy" not in call.line.text.lower()
    classes = scores.shape[-1] if scores.shape else 0
    return (
        "int64"
        if one_per_row and target.is_float and whole and classes > 1 and picked_for_floats
        else None
    )


def _wrong_dtype(
    facts: Facts, call: LossCall, wanted: str, column: str | None, error: str
) -> Finding:
    has, model = call.target.dtype, facts.model
    chosen_by_dtype = model is not None and model.classes is not None
    cause = error
    if chosen_by_dtype and wanted == "int64" and call.function not in _OVER_CLASSES:
        cause = f"Float labels make the model assume a multi-label task, and use {call.function}."
    elif chosen_by_dtype and call.function in _OVER_CLASSES and wanted != "int64":
        cause = "Integer labels make the model assume one class for each row."
    fix = Fix(f"labels = labels.to(torch.{wanted})")
    if column and can_edit_data(facts):
        nested = len(facts.dry_runs[0].raw[0][column].shape) > 0
        value = f"datasets.Value({wanted!r})"
        code = for_each_split(
            facts, f"cast_column({column!r}, {f'datasets.Sequence({value})' if nested else value})"
        )
        if chosen_by_dtype:
            code += f"\n{facts.names.model}.config.problem_type = None  # the first batch set it"
        fix = Fix(code, data_fixes.cast_labels(column, wanted))
    kind = "integer class numbers" if wanted == "int64" else "floats"
    message = f"the labels are {has}, and here they must be {kind} ({wanted})"
    return finding("error", "label-dtype", message, cause, at=call.line, fix=fix)


@rule(
    "predictions and targets pair up one to one",
    "loss-broadcasts",
    view="Gradients",
    needs=lambda facts: (
        any(trace.broadcasts for trace in facts.traces)
        or any(call.function in _BY_ELEMENT for call in _calls(facts))
    ),
)
def broadcasting(facts: Facts) -> Iterator[Finding]:
    pairs = [
        (call.function, call.scores.shape, call.target.shape, call.line)
        for call in _calls(facts)
        if call.function in _BY_ELEMENT
    ]
    by_hand = [event for trace in facts.traces for event in trace.broadcasts]
    pairs += [("a subtraction", x.shapes[0], x.shapes[1], x.line) for x in by_hand[:1]]
    for function, one, other, line in pairs:
        try:
            both = np.broadcast_shapes(one, other)
        except ValueError:
            continue
        if math.prod(both) > max(math.prod(one), math.prod(other)):
            yield finding(
                "error",
                "loss-broadcasts",
                f"{function} broadcasts {one} against {other} to {both}",
                "Every prediction is compared with every target, so the model learns their mean.",
                at=line,
                fix=Fix("predictions = predictions.view_as(targets)  # or squeeze(-1)"),
            )


@rule(
    "each loss gets logits or log-probabilities, as it expects",
    "loss-input-mismatch",
    view="Gradients",
    needs=_calls,
    crashes=True,
)
def scores(facts: Facts) -> Iterator[Finding]:
    out_of_range = any("between 0 and 1" in failure.text for failure in facts.failures)
    for call in _calls(facts):
        if mismatch := _mismatch(call, out_of_range):
            message, harm, code = mismatch
            made = f"They are made at {call.scores_line}" if call.scores_line else None
            yield finding(
                "error",
                "loss-input-mismatch",
                f"{call.function} {message}",
                harm,
                made if call.scores_line != call.line else None,
                at=call.line,
                fix=Fix(code),
            )


def _mismatch(call: LossCall, out_of_range: bool) -> tuple[str, str, str] | None:
    """What is wrong, what it does to training, and the fix."""
    name, made_by = call.function, call.scores_from
    squashed = made_by in ("softmax", "sigmoid")
    if call.swapped and name not in (*_BY_ELEMENT, "kl_div"):
        return (
            "gets its arguments the wrong way round",
            "The model's output comes first, and the targets second.",
            f"{name}(outputs, targets)",
        )
    if call.over_batch:
        return (
            f"gets a {made_by} that was taken over the batch, not over the classes",
            "Each example's score then depends on the others in its batch.",
            f"logits.{made_by}(dim=-1)",
        )
    if name in ("cross_entropy", "binary_cross_entropy_with_logits") and squashed:
        return (
            f"expects raw logits and gets probabilities, from {made_by}",
            f"It applies {'softmax' if name == 'cross_entropy' else 'sigmoid'} again itself, so "
            "the gradients are tiny and the loss stalls well above zero.",
            f"{name}(logits, targets)  # remove the {made_by} before it",
        )
    if name == "cross_entropy" and call.scores.shape[1:2] == (1,):
        return (
            "gets scores for a single class, so it is always zero",
            "A softmax over one score is 1 whatever the score, and no gradient comes back.",
            "binary_cross_entropy_with_logits(logits.squeeze(1), targets.float())  # or 2 outputs",
        )
    if name == "binary_cross_entropy" and out_of_range:
        return (
            "needs its input and its target between 0 and 1, and gets values outside",
            "On a GPU this is a device-side assert.",
            "binary_cross_entropy_with_logits(logits, targets)  # with targets from 0 to 1",
        )
    raw = made_by in _RAW or (call.scores_are == "other" and "log" not in made_by)
    if name in ("kl_div", "nll_loss") and (squashed or raw or call.scores_are == "probabilities"):
        given = "probabilities" if squashed or call.scores_are == "probabilities" else "raw logits"
        return (
            f"expects log-probabilities and gets {given}",
            "The result can be negative, and its fall does not mean that the model learns.",
            f"{name}(logits.log_softmax(-1), ...)",
        )
    if name == "kl_div" and not call.log_target and call.target_from in ("log_softmax", *_RAW):
        given = "log-probabilities" if call.target_from == "log_softmax" else "raw logits"
        return (
            f"expects probabilities as its target and gets {given}",
            "The logarithm of a negative target is NaN.",
            "kl_div(student.log_softmax(-1), teacher.softmax(-1), reduction='batchmean')",
        )
    return None


RULES = (targets, broadcasting, scores)
