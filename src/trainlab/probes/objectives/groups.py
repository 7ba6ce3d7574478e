"""Have the policy write groups of completions, until their rewards are seen to differ."""

import dataclasses
import random
import time
from collections.abc import Iterator, Sequence

from trainlab.adapters.objectives import Generated, Generator
from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.facts.objectives import Completion, Groups, RewardFunction
from trainlab.probes.objectives import rewards
from trainlab.probes.probe import Context
from trainlab.skipping import CannotCheck
from trainlab.tracing.failures import failure_from
from trainlab.wording import counted, duration

CHECK = "the completions and their rewards"
_COMPLETIONS_AT_ONCE = 32
_MOST_PROMPTS = 16
_SCANS = 4  # the time for generating, in units of `scan_seconds`
_MORE_ROOM, _LEAST_ROOM = 4, 128  # times the limit, and in tokens


def sample_groups(context: Context, generator: Generator, split: Split) -> Groups:
    sampler = _Sampler(context, generator, split)
    groups, limit = Groups(sampler.size), sampler.sampling.limit
    try:
        for rows in sampler.prompts():
            generated = sampler.generate(rows, limit)
            groups = sampler.with_scores(groups, rows, generated)
            if generated.interrupted:
                context.skip(f"the rest of {CHECK}" if groups.count else CHECK, sampler.why_ended())
            has_shown_all = groups.has_signal and not sampler.masks_all_of(groups)
            if has_shown_all or generated.interrupted or not groups.is_scored:
                return groups
        if limit and 2 * groups.unfinished > len(groups.completions):
            groups = dataclasses.replace(groups, with_more_room=sampler.with_more_room(limit))
    except _GenerationFails as error:
        return dataclasses.replace(groups, failure=error.args[0])
    return groups


class _GenerationFails(Exception):
    """Its argument is the `Failure`."""


class _Sampler:
    def __init__(self, context: Context, generator: Generator, split: Split) -> None:
        self._context, self._generator, self._split = context, generator, split
        self._seconds = _SCANS * context.scan_seconds
        self._deadline = time.monotonic() + self._seconds
        self.sampling = generator.sampling()
        self.size = self.sampling.group_size

    def prompts(self) -> Iterator[Sequence[int]]:
        """Rows from all over the data, which may be sorted by difficulty."""
        count = self._split.rows.count or _MOST_PROMPTS
        rows = random.Random(0).sample(range(count), min(count, _MOST_PROMPTS))
        at_once = max(1, _COMPLETIONS_AT_ONCE // self.size)
        return (rows[start : start + at_once] for start in range(0, len(rows), at_once))

    def generate(self, rows: Sequence[int], limit: int | None) -> Generated:
        subject, split = self._context.subject, self._split
        self._context.progress("Generating completions", 0.5)
        with rehearsal(subject):
            subject.set_mode(training=True)
            batch = split.collate(split.rows.fetch(self._repeated(rows)))
            seconds = max(self._deadline - time.monotonic(), 0)
            try:
                return self._generator.generate(batch, seconds, limit)
            except CannotCheck:
                raise
            except Exception as error:  # noqa: BLE001  It becomes a finding.
                failure = failure_from(error, "the forward pass")
        if failure.out_of_memory:
            raise CannotCheck("generating ran out of memory")
        raise _GenerationFails(failure)

    def with_scores(self, groups: Groups, rows: Sequence[int], generated: Generated) -> Groups:
        """Of completions that were interrupted, only a function's faults are kept."""
        with rehearsal(self._context.subject):
            dropped = rewards.dropped_columns(self._split, self._repeated(rows), generated)
        call = rewards.Call(self._context, generated, dropped)
        new = [] if generated.interrupted else generated.completions
        functions = [call.score(reward) for reward in self._generator.rewards()]
        before = groups.functions or [None] * len(functions)
        return Groups(
            self.size,
            completions=(*groups.completions, *new),
            functions=tuple(map(_joined, before, functions, [len(new)] * len(functions))),
            as_messages=call.as_messages,
            columns=tuple(x for x in self._columns() if x in generated.keywords),
            dropped_columns=tuple(dropped),
            has_every_prompt=groups.count + len(new) // self.size == self._split.rows.count,
        )

    def with_more_room(self, limit: int) -> tuple[Completion, ...]:
        rows = next(self.prompts())[:2]
        return tuple(self.generate(rows, max(_MORE_ROOM * limit, _LEAST_ROOM)).completions)

    def masks_all_of(self, groups: Groups) -> bool:
        return self.sampling.masks_unfinished and groups.unfinished == len(groups.completions)

    def why_ended(self) -> str:
        if time.monotonic() > self._deadline:
            return f"generating was stopped after {duration(self._seconds)}; raise scan_seconds"
        limit = counted(self.sampling.limit or 0, "token")
        return f"the model has too few positions for a prompt and {limit}"

    def _repeated(self, rows: Sequence[int]) -> list[int]:
        return [row for row in rows for _ in range(self.size)]

    def _columns(self) -> Sequence[str]:
        return getattr(self._split.original, "column_names", None) or ()


def _joined(before: RewardFunction | None, now: RewardFunction, kept: int) -> RewardFunction:
    values = (*(before.values if before else ()), *now.values[:kept])
    return dataclasses.replace(
        now, values=values, expects=now.expects or (before.expects if before else None)
    )
