"""The public functions."""

import difflib
import functools
import numbers
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

from trainlab import rules
from trainlab.crash.explain import diagnose_crash, last_error, original, why_not_a_training_failure
from trainlab.diagnosis import Diagnosis, Options
from trainlab.report import Report
from trainlab.skipping import Skipped
from trainlab.subject import given

if TYPE_CHECKING:
    import torch
    import transformers

    from trainlab.widgets.lab import Lab
    from trainlab.widgets.picker import Picker


class Keywords(TypedDict, total=False):
    trainer: "transformers.Trainer | None"
    model: "torch.nn.Module | None"
    tokenizer: Any
    data: Any
    eval_data: Any
    collate_fn: Callable[..., Any] | None
    optimizer: "torch.optim.Optimizer | None"
    step: Callable[[Any], Any] | None
    run_dir: str | os.PathLike[str] | None
    ignore: str | Iterable[str]
    scan_seconds: float


def check(*objects: object, **keywords: Unpack[Keywords]) -> Report:
    """Diagnose a training set-up without changing it.

    Positional objects are recognised by type. What a Trainer or a DataLoader holds is found there.

    Keywords:
        trainer: a `transformers.Trainer`, before, after or without training.
        model: any `torch.nn.Module`.
        tokenizer: a tokenizer or a processor.
        data, eval_data: a Dataset, IterableDataset, DatasetDict, DataLoader or list of rows.
        collate_fn, optimizer: your own.
        step: `step(batch) -> loss`, from a hand-written loop. It may call `backward()` and
            `optimizer.step()`: the weights still do not change.
        run_dir: an output folder, one checkpoint folder, or a `trainer_state.json`.
        ignore: finding codes to silence.
        scan_seconds: the time to spend reading a split that is not Arrow data. Its first 10,000
            rows get at least two seconds.
    """
    return Diagnosis(*read_arguments(objects, keywords)).report


def lab(*objects: object, view: str | None = None, **keywords: Unpack[Keywords]) -> "Lab | Picker":
    """Open the lab on the same arguments as `check`; with none, on the notebook's variables.

    `view` shows one view alone: "Findings", "Embeddings", "Devices", "Eval batches",
    "Checkpoints", "Batch" or "Gradients".
    """
    from trainlab.widgets.lab import Lab
    from trainlab.widgets.picker import Picker

    if objects or set(keywords) - {"ignore", "scan_seconds"}:
        return Lab(functools.partial(Diagnosis, *read_arguments(objects, keywords)), view)
    options, variables = read_options(keywords), dict(reversed(list(given.variables())))

    def open_lab(**chosen: object) -> Lab:
        return Lab(
            functools.partial(Diagnosis, given.gather((), chosen, [variables]), options), view
        )

    return Picker(given.candidates(variables), open_lab)


def explain(error: BaseException | None = None) -> Report:
    """Name the cause of a crash, from the objects in its traceback; by default the last crash."""
    error = last_error() if error is None else error
    if error is None:
        raise ValueError("Nothing has failed yet. To look before a run, use trainlab.check.")
    if not isinstance(error, BaseException):
        raise TypeError(f"explain takes an exception, not {type(error).__name__}.")
    error = original(error)
    if reason := why_not_a_training_failure(error):
        return Report([], [Skipped(f"the {type(error).__name__}", reason)])
    return diagnose_crash(error).report


def read_arguments(objects: Iterable[object], keywords: Keywords) -> tuple[given.Given, Options]:
    options = read_options(keywords)
    live = {kind: thing for kind, thing in keywords.items() if kind in given.EXPECTED}
    return given.gather(objects, live), options


def read_options(keywords: Keywords) -> Options:
    if unknown := set(keywords) - set(Keywords.__annotations__):
        known = ", ".join(Keywords.__annotations__)
        raise TypeError(f"trainlab takes no keyword {min(unknown)!r}. It takes {known}.")
    ignore = keywords.get("ignore") or ()
    if not isinstance(ignore, Iterable):
        raise TypeError(f"ignore must be finding codes, not {type(ignore).__name__}.")
    codes = frozenset([ignore] if isinstance(ignore, str) else ignore)
    if unknown := set(codes) - set(rules.VIEWS):
        code = str(next(iter(unknown)))
        close = difflib.get_close_matches(code, rules.VIEWS, n=1)
        hint = f" Did you mean {close[0]!r}?" if close else ""
        raise ValueError(f"ignore has {code!r}, which is not a finding code.{hint}")
    seconds = keywords.get("scan_seconds", Options.scan_seconds)
    if not isinstance(seconds, numbers.Real):
        raise TypeError(f"scan_seconds must be a number, not {type(seconds).__name__}.")
    if not seconds >= 0:
        raise ValueError(f"scan_seconds must be zero or more, not {seconds}.")
    return Options(codes, seconds)
