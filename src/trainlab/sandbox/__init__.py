"""Run the user's code and leave no trace.

| what the code may change      | how it is kept                             | where           |
| attributes and containers     | remembered by reference, and put back      | `snapshot`      |
| the values of tensors         | copied just before a write                 | `tensors`       |
| the values of NumPy arrays    | copied if small, and otherwise read-only   | `arrays`        |
| files                         | written to a temporary overlay             | `file_calls`    |
| iterators, queues, open files | stand-ins refuse, or do nothing            | `stand_ins`     |
| threads, programs, handlers   | refused, run on this thread, or dropped    | `process_calls` |

Nothing here forks or knows a device, and every patch leaves other threads alone.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from trainlab.sandbox import other_threads, process_calls, process_state, stand_ins, tensors
from trainlab.sandbox.arrays import Arrays
from trainlab.sandbox.file_calls import overlays
from trainlab.sandbox.finalizers import finalizers_dropped
from trainlab.sandbox.object_graph import reach
from trainlab.sandbox.overlay import Overlay
from trainlab.sandbox.per_thread import PerThread
from trainlab.sandbox.refusal import refusals_reported, refuse
from trainlab.sandbox.silence import silence
from trainlab.sandbox.snapshot import Snapshot
from trainlab.sandbox.workers import worker_infos
from trainlab.simulated_gpu import on_this_thread
from trainlab.skipping import CannotCheck
from trainlab.wording import clipped

# Comparing a larger record after every run would cost more than the runs. It waits for the end.
_LARGEST_COMPARED_OFTEN = 2_000_000

_running: "PerThread[_Run]" = PerThread()


@dataclasses.dataclass
class _Run:
    sandbox: "Sandbox"
    overlay: Overlay = dataclasses.field(default_factory=Overlay)
    idled: bool = False  # an optimizer has stepped over nothing
    unprepared: bool = False  # a set-up call was stopped


class Sandbox:
    """Any number of runs on the objects that `roots` lead to, each from the same state.

    Use it in a `with` block, and change none of those objects between runs.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.left_out: dict[str, str] = {}  # what the runs went on without, and why
        self._roots = roots
        self._closing = contextlib.ExitStack()

    def __enter__(self) -> "Sandbox":
        return self

    def __exit__(self, *_: object) -> None:
        self._closing.close()

    @contextlib.contextmanager
    def run(self) -> Iterator[None]:
        """Whatever the block does is taken back, also after an interrupt.

        It raises `CannotCheck` if the block was about to do what cannot be taken back.
        """
        snapshot, arrays = self._state
        run = _Run(self)
        # It unwinds upwards. Objects are put back after the modes have ended, and while the
        # overlay still stands, since dropping what the run made may close and flush its files.
        with refusals_reported(), contextlib.ExitStack() as stack:
            stack.enter_context(_running.holding(run))
            stack.enter_context(_thread_isolated())
            stack.callback(run.overlay.discard)
            log = tensors.WriteLog(snapshot.instances(torch.nn.Parameter), arrays)
            cleanup = stack.enter_context(contextlib.ExitStack())
            substitutes = self._stand_ins(cleanup)
            stack.enter_context(overlays.holding(run.overlay))
            stack.callback(_uninterrupted, snapshot.restore_versions, _LARGEST_COMPARED_OFTEN)
            stack.callback(_uninterrupted, snapshot.restore, _LARGEST_COMPARED_OFTEN)
            stack.callback(_uninterrupted, arrays.restore)
            stack.callback(_uninterrupted, log.restore)
            self._prepare(substitutes)
            with log, tensors.UndispatchedChanges(log, arrays, snapshot):
                yield

    def remember(self) -> None:
        """Take the snapshot now, and not at the first run. Closing restores it."""
        _ = self._state

    def instances(self, kinds: tuple[type, ...]) -> list[Any]:
        """The objects of these classes that a run can reach."""
        return list(itertools.chain.from_iterable(map(self._state[0].instances, kinds)))

    @functools.cached_property
    def _state(self) -> tuple[Snapshot, Arrays]:
        # Patching is slow, so all runs share it.
        for patched in (overlays, worker_infos, process_calls.patches):
            self._closing.enter_context(patched.holding(None))
        snapshot = Snapshot([*self._roots.values(), *_global_hooks()])
        self._closing.enter_context(finalizers_dropped(snapshot.instances(type)))
        self._closing.callback(_uninterrupted, snapshot.restore_versions)
        self._closing.callback(_uninterrupted, snapshot.restore)
        arrays = Arrays(snapshot.instances(np.ndarray), other_threads.in_use())
        self._closing.callback(_uninterrupted, arrays.unlock)
        arrays.lock()
        return snapshot, arrays

    def _stand_ins(self, cleanup: contextlib.ExitStack) -> dict[int, Any]:
        def note_dropped(name: str) -> None:
            self.left_out[f"what is written to {name}"] = (
                "it was dropped, as it cannot be taken back"
            )

        maker = stand_ins.StandIns(cleanup, note_dropped)
        unrestorable = self._state[0].unrestorable
        return {key: maker.make(x, self._name_of([x])) for key, x in unrestorable.items()}

    def _prepare(self, substitutes: Mapping[int, Any]) -> None:
        """Every change made here is taken back with the run's own."""
        snapshot, _ = self._state
        for thing in snapshot.substitute(substitutes):
            if stand_ins.must_not_be_used(thing):
                refuse(stand_ins.reason_against(thing, self._name_of([thing])))
        with torch._C.DisableTorchFunction():
            for tensor in snapshot.instances(torch.Tensor):
                if tensor.requires_grad and tensor.is_leaf:
                    tensor.grad = None  # or a backward pass would add to the user's gradient
        for optimizer in snapshot.instances(torch.optim.Optimizer):
            idle_if_costly(optimizer)
        if pillow := sys.modules.get("PIL.Image"):
            for picture in snapshot.instances(pillow.Image):
                picture.readonly = 1  # Pillow then copies the pixels before it draws on them

    def _name_of(self, things: Sequence[Any]) -> str:
        """The user's expression for one of these, if there is one."""
        paths = [self._paths[id(thing)] for thing in things if id(thing) in self._paths]
        kind = type(things[0]).__name__ if things else "tensor"
        return " or ".join(paths[:3]) or f"an object of the class {kind}"

    @functools.cached_property
    def _paths(self) -> dict[int, str]:
        return {id(thing): path for path, thing in reach(self._roots)}


def is_running() -> bool:
    """Whether the caller is inside a sandbox, and so no part of the user's training."""
    return _running.value is not None


def idle_if_costly(optimizer: torch.optim.Optimizer) -> None:
    """For the rest of this run. The sandbox does it itself for those that were there before."""
    run = _running.value
    tensors.idle_if_costly(optimizer, lambda: setattr(run, "idled", True))


@contextlib.contextmanager
def optional(name: str) -> Iterator[None]:
    """For a set-up call. If it is stopped, the run goes on without the rest of it."""
    try:
        with refusals_reported():
            yield
    except CannotCheck as reason:
        if run := _running.value:
            run.unprepared, run.sandbox.left_out[name] = True, str(reason)


def refuse_if_own_doing(error: BaseException, in_optimizer: bool = False) -> None:
    """End the run with `CannotCheck` if the sandbox may have caused this error."""
    if (run := _running.value) is None:
        return
    raised = f"{type(error).__name__}: {clipped(str(error), 100)}"
    _, arrays = run.sandbox._state
    if arrays.has_forbidden(error):
        name = run.sandbox._name_of(arrays.large)
        refuse(f"it would write into {name}, and the arrays are too large to put back")
    with overlays.holding(None):
        if run.overlay.has_hidden(error):
            refuse(f"native code looks for a file that was written only in the sandbox: {raised}")
    if str(Path(__file__).parents[1]) in str(error):  # as when TorchScript compiles a hook
        refuse(f"it does not run under trainlab's tracer: {raised}")
    if run.idled and (in_optimizer or isinstance(error, KeyError)):
        refuse(f"it may need a real step of an optimizer that is too large for one: {raised}")
    if run.unprepared and isinstance(error, AttributeError | LookupError | NameError | TypeError):
        refuse(f"it may need the set-up call that was stopped: {raised}")


@contextlib.contextmanager
def _thread_isolated() -> Iterator[None]:
    """Everything about a run that concerns no object of the user's."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(on_this_thread())
        stack.enter_context(process_state.settings_kept())
        stack.enter_context(process_state.random_state_kept())
        stack.enter_context(process_state.not_compiling())
        stack.enter_context(process_calls.process_kept())
        stack.enter_context(silence())
        stack.enter_context(worker_infos.holding([]))
        if torch.is_inference_mode_enabled():  # around the call of `check`, not around training
            stack.enter_context(torch.inference_mode(False))
        # On a GPU, backward hooks would otherwise run on a thread of autograd's.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _global_hooks() -> list[object]:
    """torch calls these for every module and optimizer, though none of them refers to the hooks."""
    registries = (
        hooks
        for owner in (modules, optimizers)
        for name, hooks in vars(owner).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    )
    return [hook for hooks in registries for hook in hooks.values()]


def _uninterrupted(restore: Callable[..., None], *arguments: Any) -> None:
    """An interrupt that lands in the middle of restoring must not leave it half done."""
    try:
        restore(*arguments)
    except KeyboardInterrupt:
        restore(*arguments)
        raise
