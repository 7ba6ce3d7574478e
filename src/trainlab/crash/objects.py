"""Recover from a traceback the objects that `check` would have been given."""

import dataclasses
import functools
import inspect
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from trainlab.crash import allowed, loops
from trainlab.crash.expressions import call_from
from trainlab.crash.frames import Frames
from trainlab.crash.loops import Loop
from trainlab.facts.data import FAILING
from trainlab.subject import given
from trainlab.subject.given import Given
from trainlab.subject.run_folder import holds_run

T = TypeVar("T")


def readings(frames: Frames) -> Iterator[Given]:
    """Ways to meet the failure again, from the one that shows the most to the least."""
    if frames.trainer is not None:
        yield from _of_trainer(frames)
        return
    if frames.scope and (loop := loops.over_its_data(frames.scope)):
        yield _of_loop(frames, loop)
    if frames.innermost and (loop := loops.over_the_failing_batch(frames.innermost)):
        yield _of_loop(frames, loop)
    if loop := _failing_call(frames):
        yield _of_loop(frames, loop)
    if (loader := _loader(frames)) is not None:
        yield _of_loop(frames, Loop(loader, "loader"))
    model = _model(frames, {})  # which may be one that a library had only half loaded
    model = model if model in _variables(frames, nn.Module) else None
    yield _gathered(frames, {"model": model, "optimizer": _optimizer(frames, model)})


def _of_trainer(frames: Frames) -> Iterator[Given]:
    trainer = frames.trainer
    objects = {"trainer": trainer}
    predicted = frames.local("test_dataset", "predict")
    passed = frames.local("eval_dataset", "evaluate") if predicted is None else predicted
    own = trainer.eval_dataset
    owned = [own, *own.values()] if isinstance(own, Mapping) else [own]
    if given.recognise(passed) == "data" and all(passed is not each for each in owned):
        objects["eval_data"] = passed
    resumed = frames.local("resume_from_checkpoint", "train")
    if isinstance(resumed, str | Path) and holds_run(Path(resumed).parent):
        objects["run_dir"] = Path(resumed).parent
    yield dataclasses.replace(_gathered(frames, objects), predicts=predicted is not None)
    if frames.local("inputs", "training_step") is not None:
        # The loop's own variable: `compute_loss` may have popped the labels from the step's.
        held = (frames.local("inputs", name) for name in ("_run_epoch", "_inner_training_loop"))
        batch = next((x for x in held if x is not None), frames.local("inputs", "training_step"))
        reading = _gathered(frames, {"trainer": trainer, "data": {FAILING: [batch]}})
        yield dataclasses.replace(reading, batched=True)


def _of_loop(frames: Frames, loop: Loop) -> Given:
    model = _model(frames, loop.reads)
    training = model is None or model.training or loop.variable is None
    training = training if loop.trains is None else loop.trains
    kind = "data" if training else "eval_data"
    objects = {
        kind: loop.data if loop.variable else {FAILING: loop.data},
        "model": model if loop.step else None,
        "step": loop.step,
        "optimizer": _optimizer(frames, model) if training and loop.step else None,
    }
    reading = _gathered(frames, objects)
    variables = {**reading.variables, **({kind: loop.variable} if loop.variable else {})}
    return dataclasses.replace(reading, variables=variables, batched=True, step_reads=loop.reads)


def _failing_call(frames: Frames) -> Loop | None:
    """The outermost call of a module or of a torch function, with the arguments in its frame."""
    function, args, kwargs = (frames.local(x, "_call_impl") for x in ("self", "args", "kwargs"))
    if not isinstance(function, nn.Module):
        called = frames.called
        function = called and called.f_globals.get(called.f_code.co_name)
        if not (called and inspect.isfunction(function) and allowed.may_call(function)):
            return None
        names = inspect.signature(function).parameters
        values = {name: called.f_locals.get(name) for name in names}
        first_two = list(values)[:2]
        args = [values.pop(name) for name in first_two]
        kwargs = values
    places = [f"[{place}]" for place in range(len(args))]
    scope = frames.innermost

    def step(row: dict[str, Any]) -> None:
        call = functools.partial(function, *map(row.pop, places), **row)
        if scope is None or scope.stopped_at is None:
            call()
        else:
            call_from(scope.code, scope.stopped_at, {}, call)

    row = dict(zip(places, args, strict=True)) | kwargs
    return Loop([row], None, step, {type(function).__name__: function})


def _gathered(frames: Frames, objects: Mapping[str, Any]) -> Given:
    """Nothing is validated: these objects are in use, whatever they are."""
    objects = {kind: thing for kind, thing in objects.items() if thing is not None}
    subject = Given(objects).subject()
    if subject.tokenizer is None and (tokenizer := _tokenizer(frames, subject.model)) is not None:
        objects["tokenizer"] = tokenizer
    return dataclasses.replace(given.named(objects, frames.namespaces), asked=False)


def _variables(frames: Frames, kind: type[T]) -> list[T]:
    found = (x for _, x in given.variables(frames.namespaces) if isinstance(x, kind))
    return list({id(thing): thing for thing in found}.values())


def _model(frames: Frames, reads: Mapping[str, Any]) -> nn.Module | None:
    """The whole model, where the traceback shows a part of it or only a loss."""
    running = frames.running(nn.Module)
    if (used := given.likeliest_model(reads)) and any(True for _ in used[1].parameters()):
        running = used[1]
    wholes = (x for x in _variables(frames, nn.Module) if running in set(x.modules()))
    return max(wholes, key=lambda whole: len(list(whole.modules())), default=running)


def _optimizer(frames: Frames, model: nn.Module | None) -> torch.optim.Optimizer | None:
    weights = set(map(id, model.parameters())) if model is not None else set()
    fitting = (
        optimizer
        for optimizer in _variables(frames, torch.optim.Optimizer)
        if any(id(x) in weights for group in optimizer.param_groups for x in group["params"])
    )
    return frames.running(torch.optim.Optimizer) or next(fitting, None)


def _tokenizer(frames: Frames, model: nn.Module | None) -> Any:
    """The only one in sight, or the only one from the model's checkpoint."""
    found = _variables(frames, transformers.PreTrainedTokenizerBase)
    if len(found) > 1:
        checkpoint = getattr(getattr(model, "config", None), "name_or_path", None)
        found = [tokenizer for tokenizer in found if tokenizer.name_or_path == checkpoint]
    return found[0] if len(found) == 1 else None


def _loader(frames: Frames) -> DataLoader[Any] | None:
    reading = frames.running(torch.utils.data.dataloader._BaseDataLoaderIter)
    loaders = _variables(frames, DataLoader) if reading is not None else ()
    return next((x for x in loaders if x.dataset is getattr(reading, "_dataset", None)), None)
