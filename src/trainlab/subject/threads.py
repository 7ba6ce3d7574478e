"""Find out whether another thread is training the subject."""

import sys
import threading
import time

from trainlab.skipping import CannotCheck
from trainlab.source import is_library, module_of, outward
from trainlab.subject import Subject

_LOOKS, _SECONDS_BETWEEN_LOOKS = 10, 0.002
_AT_WORK = ("torch.", "transformers.trainer")


def require_idle(subject: Subject) -> None:
    """Putting back objects that are in use would undo the other thread's work."""
    for _ in range(_LOOKS):
        stacks = sys._current_frames()
        del stacks[threading.get_ident()]
        frames = [frame for innermost in stacks.values() for frame in outward(innermost)]
        at_work = [frame for frame in frames if module_of(frame).startswith(_AT_WORK)]
        owners = {id(frame.f_locals.get("self")) for frame in at_work} - {id(None)}
        parts = subject.model.modules() if owners and subject.model is not None else ()
        if not owners.isdisjoint(map(id, (subject.trainer, subject.optimizer, *parts))):
            raise CannotCheck("another thread is running this model: check it when that has ended")
        if not at_work and all(is_library(frame.f_code.co_filename) for frame in frames):
            return
        time.sleep(_SECONDS_BETWEEN_LOOKS)
