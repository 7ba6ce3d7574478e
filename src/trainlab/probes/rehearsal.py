"""Run the user's code in the sandbox, with the subject set up as its training would set it up."""

import contextlib
from collections.abc import Iterator

import torch

from trainlab.facts.trace import Failure
from trainlab.probes.failures import failure_from
from trainlab.sandbox import Sandbox, is_running, other_threads
from trainlab.sandbox.per_thread import PerThread
from trainlab.skipping import CannotCheck
from trainlab.subject import Subject, anatomy, trainer

_shared: PerThread[tuple[Subject, Sandbox]] = PerThread()


@contextlib.contextmanager
def sharing_a_sandbox(subject: Subject) -> Iterator[Sandbox]:
    """The subject's rehearsals in this block start from one snapshot, which is slow to take."""
    if (shared := _shared.value) and shared[0] is subject and not is_running():
        yield shared[1]
        return
    with Sandbox(subject.roots()) as sandbox, _shared.holding((subject, sandbox)):
        yield sandbox


@contextlib.contextmanager
def rehearsal(subject: Subject, *, training: bool = True) -> Iterator[Failure | None]:
    """Whatever the block does is taken back. It gets the failure of the set-up, if that raised.

    Unless `training`, a Trainer that has trained is left as its run left it.
    """
    require_idle(subject)
    with sharing_a_sandbox(subject) as sandbox, sandbox.run():
        for module in sandbox.snapshot.instances(torch.nn.Module):
            if isinstance(module, anatomy.PARALLEL_WRAPPERS):  # no threads and no collectives
                vars(module)["forward"] = module.module.__call__
        yield None if subject.trainer is None else _set_up_trainer(subject, training)


def require_idle(subject: Subject) -> None:
    """Putting back objects that are in use would undo the other thread's work."""
    used = other_threads.in_use()
    parts = subject.model.modules() if used and subject.model is not None else ()
    if not used.isdisjoint(map(id, (subject.trainer, subject.optimizer, *parts))):
        raise CannotCheck("another thread is running this model: check it when that has ended")


def _set_up_trainer(subject: Subject, training: bool) -> Failure | None:
    trainer.isolate(subject.trainer)
    try:
        if subject.asked and (training or not trainer.has_begun(subject.trainer)):
            trainer.begin_training(subject.trainer)
    except CannotCheck:
        raise
    except Exception as error:  # noqa: BLE001  A dry run reports it.
        return failure_from(error, "setting up training")
    return None
