"""Recover the user's live objects from a traceback."""

import dataclasses
import traceback
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader

from trainlab.facts.data import FAILING
from trainlab.source import is_library
from trainlab.subject import given
from trainlab.subject.given import Given
from trainlab.subject.replay import Replay, Scene
from trainlab.subject.run_folder import holds_run

T = TypeVar("T")

# Below a frame of one of these, the user's code is a part of the step and not the loop around it.
_MACHINERY = ("torch.nn.", "torch.utils.data.", "torch.optim.", "torch.autograd")
_BRIEF = ("torch.", "numpy.", "accelerate.", "transformers.generation", "trainlab.simulated_gpu")


class Wreck:
    """The frames of a traceback, outermost first, and what they hold."""

    def __init__(self, error: BaseException) -> None:
        walked = list(traceback.walk_tb(error.__traceback__))
        self.frames = [frame for frame, _ in walked]
        self._scenes: list[Scene] = []  # innermost first
        self._one_call = False  # the innermost statement is one step's work, and not a whole run
        for place, (frame, line) in enumerate(walked):
            if module_of(frame).startswith(_MACHINERY):
                break
            if not is_library(frame.f_code.co_filename):
                self._scenes.insert(
                    0, Scene(frame, line, self.frames[place - 1] if place else None)
                )
                called = self.frames[place + 1 : place + 2]
                self._one_call = all(module_of(x).startswith(_BRIEF) for x in called)
        self._namespaces = [scene.variables for scene in self._scenes]
        started = (x for x in self.frames if x.f_code.co_name in ("train", "evaluate", "predict"))
        self.trainer: Any = _owner(started, transformers.Trainer)

    def concerns_training(self) -> bool:
        if self.trainer or any(module_of(frame).startswith(_MACHINERY) for frame in self.frames):
            return True
        # An operation written in C leaves no frame of torch's.
        looping = any(scene.in_training_loop() for scene in self._scenes)
        return looping and self._scenes[0].reads_tensors()

    def local(self, name: str, *functions: str) -> Any:
        """A variable of the outermost library frame that runs one of these functions."""
        for frame in self.frames:
            if frame.f_code.co_name in functions and is_library(frame.f_code.co_filename):
                return frame.f_locals.get(name)
        return None

    def readings(self) -> Iterator[Given]:
        """Ways to run the failing code again, from the one that shows the most to the least."""
        if self.trainer is not None:
            yield from self._of_trainer()
            return
        if replay := next(filter(None, map(Scene.whole_loop, self._scenes)), None):
            yield self._of_loop(replay)
        if self._one_call and (replay := self._scenes[0].last_batch()):
            yield self._of_loop(replay)
        if replay := self._model_call():
            yield self._of_loop(replay)
        if (loader := self._loader()) is not None:
            yield self._of_loop(Replay(loader, "loader", None))
        model = self._model(None)  # which may be one that a library had only half loaded
        yield self._gathered({"model": model if model in self._variables(nn.Module) else None})

    def _of_trainer(self) -> Iterator[Given]:
        objects = {"trainer": self.trainer, "tokenizer": None}
        predicted = self.local("test_dataset", "predict")
        passed = self.local("eval_dataset", "evaluate") if predicted is None else predicted
        own = self.trainer.eval_dataset
        owned = [own, *own.values()] if isinstance(own, Mapping) else [own]
        if given.recognise(passed) == "data" and all(passed is not each for each in owned):
            objects["eval_data"] = passed
        resumed = self.local("resume_from_checkpoint", "train")
        if isinstance(resumed, str | Path) and holds_run(Path(resumed).parent):
            objects["run_dir"] = Path(resumed).parent
        yield dataclasses.replace(self._gathered(objects), predicts=predicted is not None)
        if (batch := self.local("inputs", "training_step")) is not None:
            reading = self._gathered({"trainer": self.trainer, "data": {FAILING: [batch]}})
            yield dataclasses.replace(reading, replayed=True)

    def _of_loop(self, replay: Replay) -> Given:
        model = self._model(replay.step)
        training = model is None or model.training or replay.variable is None
        training = training if replay.trains is None else replay.trains
        kind = "data" if training else "eval_data"
        objects = {
            kind: replay.data if replay.variable else {FAILING: replay.data},
            "model": model if replay.step else None,
            "step": replay.step,
            "optimizer": self._optimizer(model) if training and replay.step else None,
        }
        reading = self._gathered(objects)
        variables = {**reading.variables, **({kind: replay.variable} if replay.variable else {})}
        return dataclasses.replace(reading, variables=variables, replayed=True)

    def _gathered(self, objects: Mapping[str, Any]) -> Given:
        """Nothing is validated: these objects are in use, whatever they are."""
        objects = {kind: thing for kind, thing in objects.items() if thing is not None}
        subject = Given(objects).subject()
        if subject.tokenizer is None and (tokenizer := self._tokenizer(subject.model)) is not None:
            objects["tokenizer"] = tokenizer
        return given.named(objects, self._namespaces)

    def _variables(self, kind: type[T]) -> list[T]:
        found = (x for _, x in given.variables(self._namespaces) if isinstance(x, kind))
        return list({id(thing): thing for thing in found}.values())

    def _model(self, step: Any) -> nn.Module | None:
        """The whole model, where the traceback shows a part of it or only a loss."""
        running = _owner(self.frames, nn.Module)
        used = Given({"step": step}).subject().model if step else None
        if used is not None and any(True for _ in used.parameters()):
            running = used
        wholes = (x for x in self._variables(nn.Module) if running in set(x.modules()))
        return max(wholes, key=lambda whole: len(list(whole.modules())), default=running)

    def _optimizer(self, model: nn.Module | None) -> torch.optim.Optimizer | None:
        weights = set(map(id, model.parameters())) if model is not None else set()
        fitting = (
            optimizer
            for optimizer in self._variables(torch.optim.Optimizer)
            if any(id(x) in weights for group in optimizer.param_groups for x in group["params"])
        )
        return _owner(self.frames, torch.optim.Optimizer) or next(fitting, None)

    def _tokenizer(self, model: nn.Module | None) -> Any:
        """The only one in sight, or the only one from the model's checkpoint."""
        found = self._variables(transformers.PreTrainedTokenizerBase)
        if len(found) > 1:
            checkpoint = getattr(getattr(model, "config", None), "name_or_path", None)
            found = [tokenizer for tokenizer in found if tokenizer.name_or_path == checkpoint]
        return found[0] if len(found) == 1 else None

    def _loader(self) -> DataLoader[Any] | None:
        reading = _owner(self.frames, torch.utils.data.dataloader._BaseDataLoaderIter)
        loaders = self._variables(DataLoader) if reading is not None else ()
        return next((x for x in loaders if x.dataset is getattr(reading, "_dataset", None)), None)

    def _model_call(self) -> Replay | None:
        """The outermost call of a module, for a loop whose source cannot be read."""
        module, args, kwargs = (self.local(x, "_call_impl") for x in ("self", "args", "kwargs"))
        if not isinstance(module, nn.Module):
            return None
        places = [f"[{place}]" for place in range(len(args))]

        def step(row: dict[str, Any], module: nn.Module = module) -> None:
            module(*map(row.pop, places), **row)

        return Replay([dict(zip(places, args, strict=True)) | kwargs], None, step)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _owner(frames: Iterable[FrameType], kind: type[T]) -> T | None:
    """The first object of this kind that one of the frames runs a method of."""
    owners = (frame.f_locals.get("self") for frame in frames)
    return next((owner for owner in owners if isinstance(owner, kind)), None)
