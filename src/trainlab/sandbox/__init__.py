"""Run the user's code and leave no trace.

| what the code may change      | how it is kept                                    | where        |
| attributes and containers     | remembered by reference, and put back             | `snapshot`   |
| the values of tensors         | copied just before a write                        | `tensors`    |
| the values of NumPy arrays    | copied if small, and otherwise read-only          | `arrays`     |
| files                         | written to a temporary overlay                    | `file_calls` |
| iterators, queues, open files | replaced by stand-ins, which refuse or do nothing | `stand_ins`  |

Nothing here forks or knows a device, and every patch leaves other threads alone.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as modules
from torch.optim import optimizer as optimizers

from trainlab.sandbox import process_state, stand_ins, tensors
from trainlab.sandbox.arrays import Arrays
from trainlab.sandbox.file_calls import overlays
from trainlab.sandbox.object_graph import reach
from trainlab.sandbox.overlay import Overlay
from trainlab.sandbox.per_thread import PerThread
from trainlab.sandbox.refusal import refusals_reported, refuse
from trainlab.sandbox.silence import silence
from trainlab.sandbox.snapshot import Snapshot
from trainlab.sandbox.workers import worker_infos
from trainlab.simulated_gpu import on_this_thread

# Comparing a larger record after every run would cost more than the runs. It waits for the end.
_LARGEST_COMPARED_OFTEN = 2_000_000

_running: "PerThread[Sandbox]" = PerThread()


class Sandbox:
    """Any number of runs on the objects that `roots` lead to, each from the same state.

    Use it in a `with` block, and change none of those objects between runs.
    """

    def __init__(self, roots: Mapping[str, object]) -> None:
        self.left_out: dict[str, None] = {}  # the files and trackers that a run did not write to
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
        with refusals_reported(), contextlib.ExitStack() as stack:
            stack.enter_context(_running.holding(self))
            stack.enter_context(on_this_thread())
            stack.enter_context(process_state.settings_kept())
            stack.enter_context(process_state.random_state_kept())
            stack.enter_context(process_state.not_compiling())
            stack.enter_context(silence())
            stack.enter_context(worker_infos.holding([]))
            if torch.is_inference_mode_enabled():  # around the call of `check`, not around training
                stack.enter_context(torch.inference_mode(False))
            # On a GPU, backward hooks would otherwise run on a thread of autograd's.
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            log = tensors.WriteLog(snapshot.instances(torch.nn.Parameter), arrays)
            stack.callback(_insist, snapshot.restore_versions, _LARGEST_COMPARED_OFTEN)
            stack.callback(_insist, snapshot.restore, _LARGEST_COMPARED_OFTEN)
            stack.callback(_insist, arrays.restore)
            stack.callback(_insist, log.restore)
            self._put_in_stand_ins(stack)
            self._start_afresh()
            overlay = Overlay()
            stack.callback(overlay.discard)
            with overlays.holding(overlay), log, tensors.Escapes(log, arrays, snapshot):
                yield

    def remember(self) -> None:
        """Take the snapshot now, and not at the first run. Closing restores it."""
        _ = self._state

    def instances(self, kinds: tuple[type, ...]) -> list[Any]:
        """The objects of these classes that a run can reach."""
        return list(itertools.chain.from_iterable(map(self._state[0].instances, kinds)))

    @functools.cached_property
    def _state(self) -> tuple[Snapshot, Arrays]:
        for patched in (overlays, worker_infos):  # patching is slow, so all runs share it
            self._closing.enter_context(patched.holding(None))
        snapshot = Snapshot([*self._roots.values(), *_global_hooks()])
        self._closing.callback(_insist, snapshot.restore_versions)
        self._closing.callback(_insist, snapshot.restore)
        arrays = Arrays(snapshot.instances(np.ndarray))
        self._closing.callback(_insist, arrays.unlock)
        arrays.lock()
        return snapshot, arrays

    def _put_in_stand_ins(self, cleanup: contextlib.ExitStack) -> None:
        snapshot, _ = self._state
        maker = stand_ins.StandIns(cleanup, self.left_out.setdefault)
        made = {
            key: maker.make(thing, self._name_of([thing]))
            for key, thing in snapshot.unrestorable.items()
        }
        for thing in snapshot.substitute(made):
            if stand_ins.must_not_be_used(thing):
                refuse(stand_ins.reason_against(thing, self._name_of([thing])))

    def _start_afresh(self) -> None:
        """Set the user's gradients aside, so that a backward pass does not add to them."""
        snapshot, _ = self._state
        with torch._C.DisableTorchFunction():
            for tensor in snapshot.instances(torch.Tensor):
                if tensor.requires_grad and tensor.is_leaf:
                    tensor.grad = None
        for optimizer in snapshot.instances(torch.optim.Optimizer):
            tensors.idle_if_costly(optimizer)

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


def disown(error: BaseException) -> None:
    """End the run with `CannotCheck` if the sandbox caused this error, and not the user's code."""
    if (sandbox := _running.value) is not None:
        sandbox._state[1].disown(error, sandbox._name_of)


def _global_hooks() -> list[object]:
    """torch calls these for every module and optimizer, though none of them refers to the hooks."""
    registries = (
        hooks
        for owner in (modules, optimizers)
        for name, hooks in vars(owner).items()
        if name.startswith("_global_") and isinstance(hooks, dict)
    )
    return [hook for hooks in registries for hook in hooks.values()]


def _insist(restore: Callable[..., None], *arguments: Any) -> None:
    """An interrupt that lands in the middle of restoring must not leave it half done."""
    try:
        restore(*arguments)
    except KeyboardInterrupt:
        restore(*arguments)
        raise
