"""Turn an exception and its frames into the facts of a crash, without running anything."""

import dataclasses
import linecache
import re

import torch
from torch._utils import ExceptionWrapper
from torch.utils.data.dataloader import _BaseDataLoaderIter

from trainlab.adapters.subject import Subject
from trainlab.crash import memory
from trainlab.crash.frames import Frames
from trainlab.facts.crash import Crash, Mismatched
from trainlab.facts.trace import Failure, Stage
from trainlab.finding import TrainingStopped
from trainlab.inspection.fields import fields_of, tensors_in
from trainlab.inspection.stack import variable_in
from trainlab.source import Line, Site, is_library, label_of
from trainlab.tracing.failures import failure_from
from trainlab.wording import clipped

_PRINTED_FRAME = re.compile(r'File "(.+)", line (\d+), in (\S+)')
_SIZE_MISMATCH = re.compile(r"size mismatch for (\S+): .*?Size\(\[(.*?)\]\).*?Size\(\[(.*?)\]\)")


def read_crash(error: BaseException, frames: Frames, subject: Subject) -> Crash:
    stage = _stage(frames)
    failure = failure_from(error, stage)
    worker_traceback = _worker_traceback(frames)
    if worker_traceback is not None:
        failure = _located_in_worker(failure, worker_traceback)
    guard_finding = error.finding if isinstance(error, TrainingStopped) else None
    return Crash(
        failure,
        step=frames.library.step if frames.library else None,
        callers=_users_lines(error),
        in_worker=worker_traceback is not None,
        cuda_lost=_cuda_is_lost(error),
        memory=memory.bytes_by_use(error, stage, frames, subject) if failure.out_of_memory else {},
        batch_shape=_batch_shape(frames),
        mismatched=mismatched_shapes(error, frames),
        join=frames.join,
        scoring=frames.library.scoring if frames.library else None,
        stopped_for=guard_finding.code if guard_finding else None,
    )


def mismatched_shapes(error: BaseException, frames: Frames) -> Mismatched:
    """The saved shape and the model's shape of each weight that could not be loaded."""
    shapes = {}
    # `load_state_dict` keeps them only as text.
    for key, saved, expected in _SIZE_MISMATCH.findall(str(error)):
        shapes[key] = _parse_shape(saved), _parse_shape(expected)
    # transformers 5 leaves them out of the message, and keeps them in a local variable.
    loading_info = variable_in(reversed(frames.all), "loading_info")
    for key, saved, expected in sorted(getattr(loading_info, "mismatched_keys", ())):
        shapes[key] = tuple(saved), tuple(expected)
    return shapes


def _users_lines(error: BaseException) -> tuple[Line, ...]:
    lines, entry = [], error.__traceback__
    while entry is not None:
        if not is_library(entry.tb_frame.f_code.co_filename):
            lines.append(Site(entry.tb_frame.f_code, entry.tb_lasti).line)
        entry = entry.tb_next
    return tuple(lines)


def _parse_shape(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


def _batch_shape(frames: Frames) -> tuple[int, ...]:
    """The shape of the first tensor in the batch that failed."""
    batch = frames.library.batch if frames.library else None
    if batch is None and (call := frames.module_call()):
        batch = (call.args, *call.kwargs.values())
    first = next(tensors_in(fields_of(batch).values()), None)
    return () if first is None else tuple(first.shape)


def _stage(frames: Frames) -> Stage:
    stack = frames.stack
    if loader := stack.owner(_BaseDataLoaderIter):
        reading = stack.method_calls(loader._dataset, "__getitem__", "__getitems__")
        return "reading rows" if reading else "collating"
    if frames.library and frames.library.stage:
        return frames.library.stage
    if stack.calls_of(torch.autograd.backward, torch.autograd.grad):
        return "the backward pass"
    if stack.owner(torch.optim.Optimizer):
        return "the optimizer step"
    return "the forward pass" if frames.module_call() else "training"


def _worker_traceback(frames: Frames) -> str | None:
    """The traceback that a DataLoader worker sent, which crosses processes as text."""
    wrapper = frames.stack.owner(ExceptionWrapper)
    # `DataParallel` and the thread that pins memory use this wrapper too.
    if wrapper is not None and "DataLoader worker" in wrapper.where:
        return wrapper.exc_msg
    return None


def _located_in_worker(failure: Failure, traceback: str) -> Failure:
    """The failure, with the stage, message and line that it had in the worker."""
    frames = _PRINTED_FRAME.findall(traceback)
    message = traceback.strip().splitlines()[-1].removeprefix(f"{failure.error}: ")
    reading = any(function in ("__getitem__", "__getitems__") for *_, function in frames)
    stage: Stage = "reading rows" if reading else "collating"
    line = failure.line
    for file, number, function in frames:
        if not is_library(file):
            source = clipped(linecache.getline(file, int(number)), 160)
            line = Line(label_of(file), int(number), function, source)
    return dataclasses.replace(failure, stage=stage, text=clipped(message), line=line, variables=())


def _cuda_is_lost(error: BaseException) -> bool:
    """Whether a device-side assert has made every later CUDA call in this process fail."""
    if "device-side assert" in str(error):
        return True
    try:  # the assert often surfaces later, as an error of cuBLAS or cuDNN
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
    except RuntimeError:
        return True
    return False
