"""Survey one split: trace a batch, scan all the rows, then run the worst batches.

The scan only nominates rows. A fault is reported when a real batch of them shows it.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from trainlab.facts.data import IGNORED, Column, Data, TableUse
from trainlab.facts.trace import Array, DryRun, Lookup
from trainlab.probes import text
from trainlab.probes.dry_run import dry_run, with_working_layout
from trainlab.probes.rehearsal import rehearsal
from trainlab.probes.scan import Scan
from trainlab.probes.setup import name_of
from trainlab.subject import Subject
from trainlab.subject.blocks import first_values, is_plain_arrow
from trainlab.subject.fields import describe
from trainlab.subject.splits import Batch, Split

_MOST_WORST_BATCHES = 4
_DROPPED_ROWS = 256
_EDGE = 6

# Stands in for a trace when the model cannot be run.
Assume = Callable[[DryRun], tuple[Lookup, ...]]


class Survey:
    def __init__(self, subject: Subject, split: Split, assume: Assume | None = None) -> None:
        self._subject, self._assume = subject, assume
        self.split = split
        self.scans: list[Scan] = []
        self.worst: list[Batch] = []
        self.runs: list[DryRun] = []
        if split.batch_count != 0:
            self.split, first = with_working_layout(subject, split, self.run(split.batch(0)))
            self.runs.append(first)

    def run(self, rows: Batch) -> DryRun:
        run = dry_run(self._subject, self.split, rows, model=self._assume is None)
        if self._assume is None:
            return run
        trace = dataclasses.replace(run.trace, lookups=self._assume(run))
        return dataclasses.replace(run, trace=trace)

    def scan(self, seconds: float, on_rows: Callable[[int], None]) -> None:
        """Scan the stored rows and, if ids appear only in collation, the collated ones too."""
        stored = Scan(self._subject, self.split, seconds, on_rows=on_rows)
        self.scans.append(stored)
        if stored.complete:
            self.split.rows.count = stored.scanned
        fed = {x.field for x in self._lookups() if x.kind != "position" or x.field is None}
        if any(field and self.source_of(field) is None for field in fed):
            collated = Scan(self._subject, self.split, seconds, collated=True, on_rows=on_rows)
            self.scans.append(collated)

    def choose_worst(self) -> None:
        if not self.runs:
            return
        first = self.runs[0]
        rows = list(self._sure_suspects())
        if first.trace.failure is None:
            rows += self._other_suspects(first)
        self.worst = [x for x in self.split.batches_with(rows) if set(x) != set(first.rows)]
        del self.worst[_MOST_WORST_BATCHES:]

    def run_worst(self) -> None:
        batches = list(self.worst)
        count = self.split.batch_count
        if count and self.split.size_known and self.runs[0].trace.failure is None:
            last = self.split.batch(count - 1)
            if len(last) < len(self.runs[0].rows) and last not in batches:
                batches.append(last)
        self.runs += map(self.run, batches)

    def source_of(self, field: str | None) -> tuple[Scan, Column] | None:
        """The scanned column that a field of the batch is made from."""
        for scan in self.scans if field and self.runs else ():
            name = field if scan.collated else _column_behind(str(field), self.runs[0])
            if name in scan.columns:
                return scan, scan.columns[name]
        return None

    def data(self) -> Data:
        split, loader, model = self.split, self.split.loader, self._subject.model
        # Packing wants its lengths on the CPU, so a recurrent model's batch cannot move whole.
        recurrent = model and any(isinstance(x, torch.nn.RNNBase) for x in model.modules())
        lasting = loader is not None and "(" not in split.variable  # not made anew by the loop
        return Data(
            name=split.name,
            training=split.training,
            variable=split.variable,
            rows=split.rows.count,
            scanned=min((scan.scanned for scan in self.scans), default=0),
            arrow=is_plain_arrow(split.original),
            batch_size=split.batch_size if split.size_known else None,
            drop_last=split.drop_last,
            collator=split.collator and name_of(split.collator),
            movable=lasting and not (loader.num_workers or loader.pin_memory or recurrent),
            columns={k: v for scan in reversed(self.scans) for k, v in scan.columns.items()},
            dropped=self._dropped(),
        )

    def tables(self, more: Iterable[Lookup] = ()) -> list[TableUse]:
        """Each table's lookups in all runs, as one, widened by what the scan found."""
        grouped: dict[tuple[str, str, str | None], list[Lookup]] = {}
        for lookup in (*self._lookups(), *more):
            field = None if lookup.kind == "position" else lookup.field
            grouped.setdefault((lookup.table, lookup.kind, field), []).append(lookup)
        return [self._use(lookups) for lookups in grouped.values()]

    def _lookups(self) -> list[Lookup]:
        return [lookup for run in self.runs for lookup in run.trace.lookups]

    def _sure_suspects(self) -> Iterator[int]:
        """Rows that break a limit which the trace found, or that could not be read."""
        for lookup in self._lookups():
            if source := self.source_of(lookup.field):
                column, room = source[1], range(-lookup.offset, lookup.rows - lookup.offset)
                if lookup.kind == "position":
                    ends = [column.longest] if column.longest.value > room.stop else []
                else:
                    ends = [
                        end
                        for end in (column.high, column.low, column.ignored)
                        if end and end.value not in room and end.value != lookup.ignored
                    ]
                yield from (end.row for end in ends)
        for scan in self.scans:
            yield from scan.failed_rows[:1]
            for name, column in scan.columns.items():
                if column.non_finite and name in (self.split.kept_columns or scan.columns):
                    yield column.non_finite.rows[0]

    def _other_suspects(self, first: DryRun) -> list[int]:
        """Rows that go beyond the first batch, where no limit is known."""
        rows = []
        limited = {x.field for x in first.trace.lookups if x.kind != "position"}
        for field, array in first.batch.items():
            if not (source := self.source_of(field)):
                continue
            column = source[1]
            if column.longest.value != column.shortest.value:
                rows[:0] = [column.longest.row, column.shortest.row]
            values = array.values
            if column.low and column.high and values is not None and values.size:
                if column.high.value > values.max() and self._worth_running(field, limited, column):
                    rows.append(column.high.row)
                if column.low.value < values.min() and field not in limited:
                    rows.append(column.low.row)
        return rows

    def _worth_running(self, field: str, limited: set[str | None], column: Column) -> bool:
        """An id that fits its table is still worth a run if it is an added token's."""
        tokenizer = self._subject.tokenizer
        added = tokenizer is not None and column.high and column.high.value >= tokenizer.vocab_size
        return field not in limited or bool(added)

    def _use(self, lookups: list[Lookup]) -> TableUse:
        worst = max(lookups, key=lambda lookup: (bool(lookup.bad), lookup.high))
        rows, offset = worst.rows, worst.offset
        bad = tuple(sorted({index for lookup in lookups for index in lookup.bad}))
        ends = [end for lookup in lookups for end in (lookup.low, lookup.high)]
        column = offenders = None
        if source := self.source_of(worst.field):
            scan, column = source
            if worst.kind == "position":
                offenders = scan.longer(column.name, rows - offset) if bad else None
            else:
                scanned = [end.value + offset for end in (column.low, column.high) if end]
                ends += [end for end in scanned if bad or 0 <= end < rows]
                if bad:
                    ignored = worst.ignored if IGNORED + offset in bad else IGNORED
                    offenders = scan.outside(column.name, -offset, rows - offset, ignored)
        return TableUse(
            table=worst.table,
            rows=rows,
            kind=worst.kind,
            field=worst.field,
            split=self.split.name,
            low=min(ends),
            high=max(ends),
            offset=offset,
            ignored=worst.ignored,
            column=column and column.name,
            bad=bad,
            texts=self._texts(worst, [*bad, *(offenders.uses if offenders else ())]),
            offenders=offenders,
            line=worst.line,
        )

    def _texts(self, lookup: Lookup, ids: list[int]) -> dict[int, str]:
        tokenizer = self._subject.tokenizer
        if tokenizer is None or lookup.kind not in ("token", "label"):
            return {}
        if lookup.kind == "label" and lookup.rows < tokenizer.vocab_size / 2:  # classes
            return {}
        ids = [*ids, *range(lookup.rows - _EDGE, lookup.rows + _EDGE)]
        return {id_: found for id_ in ids if (found := text.text_of(tokenizer, id_))}

    def _dropped(self) -> dict[str, Array]:
        """The columns that Trainer removes before the collator sees them."""
        split = self.split
        if split.kept_columns is None:
            return {}
        if (stored := first_values(split.original, _DROPPED_ROWS, split.kept_columns)) is None:
            if not self.runs or not self.runs[0].raw:
                return {}
            with rehearsal(self._subject):
                rows = [row for row in split.rows.fetch(self.runs[0].rows) if type(row) is dict]
            names = [name for row in rows[:1] for name in row if name not in split.kept_columns]
            stored = {name: [_plain(row.get(name)) for row in rows] for name in names}
        return {name: describe(name, values) for name, values in stored.items()}


def _plain(value: Any) -> Any:
    small = isinstance(value, torch.Tensor) and value.ndim == 0
    return value.item() if small else value


def _column_behind(field: str, run: DryRun) -> str | None:
    """The column of the same name, or else the one whose values the field holds."""
    if not run.raw:
        return None
    columns = {name: array for name, array in run.raw[0].items() if array.nbytes}
    for name in (field, *(("label", "label_ids") if field == "labels" else ())):
        if name in columns and not name.startswith("["):
            return name
    if (array := run.batch.get(field)) is None or array.values is None:
        return field if field in columns else None
    held = np.unique(array.values)

    def likeness(name: str) -> tuple[float, bool]:
        parts = [row[name].values for row in run.raw if name in row]
        if any(part is None for part in parts):
            return 0, False
        stored = np.unique(np.concatenate([np.ravel(part) for part in parts]))
        shared = len(np.intersect1d(stored, held))
        return shared / max(len(stored), len(held) - 1, 1), name == field

    best = max(columns, key=likeness, default=None)
    return best if best is not None and likeness(best)[0] > 0.5 else None
