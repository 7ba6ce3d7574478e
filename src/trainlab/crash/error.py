"""Read what an exception and its frames say, without running anything."""

import dataclasses
import linecache
import re
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from trainlab.crash.frames import Frames
from trainlab.facts.crash import Crash, Mismatched
from trainlab.facts.trace import Failure, Stage
from trainlab.finding import TrainingStopped
from trainlab.probes.failures import failure_from
from trainlab.sandbox.records import storage_key
from trainlab.source import Line, is_library, label_of, module_of
from trainlab.subject import Subject
from trainlab.subject.fields import fields_of, tensors_in
from trainlab.wording import clipped

_IN_WORKER = re.compile(r"Caught \w+ in DataLoader worker process")
_PRINTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\(\[(.*?)\]\).*?Size\(\[(.*?)\]\)")
_ASKED_FOR = re.compile(r"allocate ([\d.]+) ?(bytes|[KMGT]iB)")
_UNITS = {"bytes": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "TiB": 2**40}
# The first of these that some frame runs is where the failure happened.
_STAGES: tuple[tuple[str, Stage], ...] = (
    (r"\.(__getitems?__)$", "reading rows"),
    (r"^torch\.utils\.data\.", "collating"),
    (r"\.nested_concat$", "joining predictions"),
    (r"\.compute_metrics$", "compute_metrics"),
    (r"\.(prediction_step|evaluation_loop)$", "evaluation"),
    (r"^torch\.autograd\.", "the backward pass"),
    (r"^torch\.optim\.", "the optimizer step"),
    (r"^torch\.nn\..*\._call_impl$", "the forward pass"),
)
_ASKER: dict[Stage, str] = {
    "joining predictions": "kept predictions",
    "the optimizer step": "optimizer",
}


def read_crash(error: BaseException, frames: Frames, subject: Subject) -> Crash:
    failure = failure_from(error, _stage(frames))
    in_worker = _IN_WORKER.search(str(error)) is not None
    batch = frames.local("inputs", "training_step", "prediction_step") or (
        frames.local("args", "_call_impl"),
        *(frames.local("kwargs", "_call_impl") or {}).values(),
    )
    shapes = (tuple(x.shape) for x in tensors_in(fields_of(batch).values()))
    return Crash(
        _in_worker(failure, str(error)) if in_worker else failure,
        step=frames.trainer.state.global_step if frames.trainer else None,
        in_worker=in_worker,
        cuda_lost=_cuda_is_lost(error),
        memory=_memory(error, failure.stage, frames, subject) if failure.out_of_memory else {},
        batch_shape=next(shapes, ()),
        mismatched=mismatched_in(error, frames),
        stopped_for=error.finding.code
        if isinstance(error, TrainingStopped) and error.finding
        else None,
    )


def mismatched_in(error: BaseException, frames: Frames) -> Mismatched:
    """torch lists the shapes in its message. transformers 5 logs them, from a frame."""
    listed = {
        key: (_shape(saved), _shape(built)) for key, saved, built in _MISMATCH.findall(str(error))
    }
    logged = frames.local("loading_info", "log_state_dict_report")
    keys = sorted(getattr(logged, "mismatched_keys", ()))
    return listed | {key: (tuple(saved), tuple(built)) for key, saved, built in keys}


def _shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _stage(frames: Frames) -> Stage:
    running = [f"{module_of(frame)}.{frame.f_code.co_name}" for frame in frames.all]
    loading = any(name.startswith("torch.utils.data.") for name in running)
    for pattern, stage in _STAGES if loading else _STAGES[2:]:
        if any(re.search(pattern, name) for name in running):
            return stage
    return "training"


def _in_worker(failure: Failure, text: str) -> Failure:
    """A worker's traceback arrives as text, within the message."""
    text = text.replace("\\n", "\n")
    frames = _PRINTED_FRAME.findall(text)
    said = text.strip().splitlines()[-1].removeprefix(f"{failure.error}: ")
    reading = any(function.startswith("__getitem") for *_, function in frames)
    line = failure.line
    for file, number, function in frames:
        if not is_library(file):
            source = clipped(linecache.getline(file, int(number)), 160)
            line = Line(label_of(file), int(number), function, source)
    stage: Stage = "reading rows" if reading else "collating"
    return dataclasses.replace(failure, stage=stage, text=clipped(said), line=line, variables=())


def _cuda_is_lost(error: BaseException) -> bool:
    if "device-side assert" in str(error):
        return True
    try:  # the assert often surfaces later, as an error of cuBLAS or cuDNN
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False


def _memory(error: BaseException, stage: Stage, frames: Frames, subject: Subject) -> dict[str, int]:
    """Bytes by holder. What could not be allocated counts for the one that asked for it."""
    seen: set[int] = set()

    def nbytes(things: Iterable[Any]) -> int:
        fresh = {storage_key(x): x for x in tensors_in(things) if storage_key(x) not in seen}
        seen.update(fresh)
        return sum(x.numel() * x.element_size() for x in fresh.values())

    model, optimizer = subject.model, subject.optimizer
    weights = [*model.parameters(), *model.buffers()] if model is not None else []
    states = optimizer.state.values() if optimizer else ()
    kept = frames.local("all_preds", "evaluation_loop")
    held = {
        "weights": nbytes(weights),
        "gradients": nbytes(weight.grad for weight in weights if weight.is_leaf),
        "optimizer": nbytes(x for state in states for x in state.values()),
        "kept predictions": nbytes(fields_of(getattr(kept, "tensors", None)).values()),
    }
    rest = nbytes(_in_frames(frames))
    if torch.cuda.is_initialized():  # which also knows what autograd has saved
        rest = max(rest, torch.cuda.memory_allocated() - sum(held.values()))
    held["batch and activations"] = rest
    if asked := _ASKED_FOR.search(str(error)):
        held[_ASKER.get(stage, "batch and activations")] += int(float(asked[1]) * _UNITS[asked[2]])
    return {holder: amount for holder, amount in held.items() if amount}


def _in_frames(frames: Frames) -> Iterator[Any]:
    for frame in frames.all:
        if frame.f_locals is not frame.f_globals:
            yield from (x for x in frame.f_locals.values() if isinstance(x, torch.Tensor | tuple))
