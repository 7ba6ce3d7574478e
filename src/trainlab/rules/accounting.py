"""Which errors a rule's finding accounts for. Any other is reported as `step-failed`."""

import re
from collections.abc import Callable
from typing import TypeAlias

from trainlab.facts import Facts
from trainlab.facts.data import TableUse
from trainlab.facts.trace import Failure, IndexKind, Stage
from trainlab.rules.phrases import failed_runs

Accounts: TypeAlias = Callable[[Facts, Failure], object]

# A real run's error has no operands to read, so here torch's words are all that there is.
_FOR_A_TARGET = re.compile(r"Target -?\d+ is out of bounds")
_FOR_AN_INDEX = re.compile(
    r"index out of range in self|out of (bounds|DATA bounds|range)\b.|Class values must be"
    r"|range of \[0, |valid range|device-side assert|embedding_bag"
)


def first_failure(facts: Facts, failure: Failure) -> bool:
    """For a rule that reads the first dry run that failed."""
    return any(failure == first for _, first in list(failed_runs(facts))[:1])


def mixed_devices(_: Facts, failure: Failure) -> bool:
    return failure.mixes_devices


def failure_in(*stages: Stage) -> Accounts:
    return lambda _, failure: failure.stage in stages


def failure_from(*functions: str) -> Accounts:
    """For errors whose traceback has a function with one of these in its qualified name."""
    return lambda _, failure: any(x in name for x in functions for name in failure.raised_in)


def failure_of_a_loss(facts: Facts, failure: Failure) -> bool:
    return any(failure.operation == call.function for x in facts.traces for call in x.losses)


def bad_index(*kinds: IndexKind) -> Accounts:
    def accounts(facts: Facts, failure: Failure) -> bool:
        uses = [use for use in facts.tables if use.bad and use.kind in kinds]
        lost = facts.crash is not None and facts.crash.cuda_lost and failure is facts.crash.failure
        return any(lost or _raises(facts, use, failure) for use in uses)

    return accounts


def _raises(facts: Facts, use: TableUse, failure: Failure) -> bool:
    if _FOR_A_TARGET.search(failure.text):
        return use.kind == "label"
    if _FOR_AN_INDEX.search(failure.text):
        return True
    # A table that is too short is often met as a size, and some models check the ids themselves.
    traces = (trace for trace in facts.traces if trace.failure == failure)
    same_run = any(lookup.bad for trace in traces for lookup in trace.lookups)
    sizes = {use.rows, use.capacity} & set(map(int, re.findall(r"\d+", failure.text)))
    if use.kind == "position":
        return bool(sizes) or (same_run and failure.operation is not None)
    return bool(sizes) and failure.error == "ValueError"
