"""Explain a crash: recover the objects from its traceback, and examine them as `check` would."""

import sys
import traceback
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trainlab.diagnosis import Diagnosis, Progress

_SPEAK_FOR_TORCH = ("trainlab.simulated_gpu", "trainlab.watching")


def last_error() -> BaseException | None:
    """The exception being handled, or else the last that ended a cell."""
    return sys.exception() or getattr(sys, "last_value", None)


def concerns_training(error: BaseException) -> bool:
    """Quick. It is false for trainlab's own errors, other than those that stand for torch's."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if "torch" not in sys.modules or not frames or isinstance(error, NameError | ImportError):
        return False
    from trainlab.probes.crash import mismatched_in
    from trainlab.subject.wreck import Wreck, module_of

    raiser = module_of(frames[-1])
    if raiser.startswith("trainlab.") and not raiser.startswith(_SPEAK_FOR_TORCH):
        return False
    wreck = Wreck(error)
    return wreck.concerns_training() or bool(mismatched_in(error, wreck))


def diagnose_crash(error: BaseException, progress: "Progress | None" = None) -> "Diagnosis":
    """By the first reading of the traceback that names a cause, or else repeats the failure."""
    from trainlab.diagnosis import Diagnosis, Options
    from trainlab.probes.crash import read_crash
    from trainlab.subject.wreck import Wreck

    wreck = Wreck(error)
    tried = []
    for given in wreck.readings():
        crash = read_crash(error, wreck, given.subject())
        diagnosis = Diagnosis(given, Options(), progress, crash)
        named = all(finding.code != "step-failed" for finding in diagnosis.report.findings)
        if named or any(each.error == crash.failure.error for each in diagnosis.facts.failures):
            return diagnosis
        tried.append(diagnosis)
    return tried[0]
