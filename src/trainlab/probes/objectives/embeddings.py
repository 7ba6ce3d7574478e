"""Read what the batches of an embedding model hold, as its loss will take them."""

import collections
import dataclasses
import itertools
import numbers
from collections.abc import Sequence
from typing import Any, TypeAlias

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.adapters.subject import Subject
from trainlab.facts.objectives import EmbeddingTask
from trainlab.probes.survey import Survey

_Batches: TypeAlias = Sequence[Sequence[Any]]  # of rows, or of one part of each row

_MOST_ROWS = 5000


def read_task(subject: Subject, survey: Survey) -> EmbeddingTask | None:
    """Its figures are for the first batches that the trainer's sampler draws."""
    split = survey.split
    if not survey.runs[0].raw or (loss := subject.embedding_loss(split.name)) is None:
        return None
    with rehearsal(subject):
        first: Any = split.rows.fetch(split.batch(0))[0]
        is_light = all(isinstance(x, str | numbers.Real) for x in first.values())
        batches = _first_batches(split) if is_light else []  # pictures are slow to read
    label = next((name for name in loss.label_columns if name in first), None)
    inputs = tuple(name for name in first if name not in (label, *loss.own_columns))
    task = EmbeddingTask(
        split.variable,
        loss.name,
        loss.kind,
        loss.symmetric,
        inputs,
        numeric=tuple(name for name in inputs if isinstance(first[name], numbers.Real)),
        label=label,
        batch_size=split.batch_size,
        rows=sum(map(len, batches)),
    )
    if label:
        task = _with_labels(task, [[row[label] for row in batch] for batch in batches])
    if loss.kind in ("in-batch", "triplet") and len(inputs) > 1:
        texts = [[tuple(row[name] for name in inputs) for row in batch] for batch in batches]
        task = _with_negatives(task, texts)
    return task


def _first_batches(split: Split) -> list[list[Any]]:
    most = max(1, _MOST_ROWS // split.batch_size)
    batches = list(map(split.batch, range(min(split.batch_count or most, most))))
    rows = iter(split.rows.fetch([row for batch in batches for row in batch]))
    return [list(itertools.islice(rows, len(batch))) for batch in batches]


def _with_labels(task: EmbeddingTask, batches: _Batches) -> EmbeddingTask:
    labels = (x for batch in batches for x in batch if isinstance(x, int | float))
    alone = sum(list(collections.Counter(batch).values()).count(1) for batch in batches)
    return dataclasses.replace(task, label_counts=dict(collections.Counter(labels)), alone=alone)


def _with_negatives(task: EmbeddingTask, batches: _Batches) -> EmbeddingTask:
    found = [x for batch in batches if task.kind == "in-batch" for x in _false_negatives(batch)]
    return dataclasses.replace(
        task,
        false_negatives=len(found),
        example=str(collections.Counter(found).most_common(1)[0][0]) if found else "",
        own_negatives=sum(row[1] in row[2:] for batch in batches for row in batch),
    )


def _false_negatives(batch: Sequence[tuple[str, ...]]) -> list[str]:
    """For each row that has one, a text of another row which is right for its anchor too."""
    candidates = collections.Counter(text for row in batch for text in row[1:])
    right = collections.defaultdict(list)
    for anchor, positive, *_ in batch:
        right[anchor].append(positive)
    found = []
    for anchor, *own in batch:
        found += [x for x in (*right[anchor], anchor) if candidates[x] > own.count(x)][:1]
    return found
