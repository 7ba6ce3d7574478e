"""Read what the batches of an embedding model hold, as its loss will take them."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from trainlab.adapters.splits import Batch, Split
from trainlab.adapters.subject import Subject
from trainlab.facts.objectives import EmbeddingTask
from trainlab.inspection.blocks import is_plain_arrow
from trainlab.skipping import CannotCheck

_MOST_ROWS = 20_000


def read_task(subject: Subject, split: Split) -> EmbeddingTask | None:
    if (loss := subject.embedding_loss(split.name, split.original)) is None:
        return None
    dataset = split.original
    if not (hasattr(dataset, "data") and split.sampled):
        raise CannotCheck("the batches of a stream are not drawn in advance")
    kinds = {name: getattr(kind, "dtype", "") for name, kind in dataset.features.items()}
    numeric = [name for name, kind in kinds.items() if kind.startswith(("int", "float", "bool"))]
    task = EmbeddingTask(
        split.variable,
        loss.name,
        loss.kind,
        loss.symmetric,
        loss.inputs,
        numeric=tuple(name for name in loss.inputs if name in numeric),
        label=loss.label,
        batch_size=split.batch_size,
    )
    if not is_plain_arrow(dataset):  # a transform decides what the loss gets
        raise CannotCheck("the dataset has a transform")
    batches = split.sampled[: max(1, _MOST_ROWS // split.batch_size)]
    if loss.label in numeric:
        labels = dataset.select_columns(loss.label).with_format("arrow")[:][0].to_pylist()
        counts = collections.Counter(label for label in labels if label is not None)
        task = dataclasses.replace(task, label_counts=dict(counts))
        if loss.kind == "by class":
            return _with_classes(task, [[labels[row] for row in batch] for batch in batches])
    has_texts = len(loss.inputs) > 1 and all("string" in kinds[name] for name in loss.inputs)
    if loss.kind in ("in-batch", "triplet") and has_texts:
        return _with_negatives(task, dataset, batches)
    return task


def _with_classes(task: EmbeddingTask, batches: Sequence[Sequence[Hashable]]) -> EmbeddingTask:
    alone = sum(list(collections.Counter(batch).values()).count(1) for batch in batches)
    return dataclasses.replace(task, rows=sum(map(len, batches)), alone=alone)


def _with_negatives(task: EmbeddingTask, dataset: Any, batches: Sequence[Batch]) -> EmbeddingTask:
    numbers = [row for batch in batches for row in batch]
    table = dataset.select_columns(task.inputs).with_format("arrow")[numbers]
    rows = list(zip(*(table[name].to_pylist() for name in task.inputs), strict=True))
    remaining = iter(rows)
    grouped = ([next(remaining) for _ in batch] for batch in batches)
    found = [x for batch in grouped for x in _false_negatives(batch) if task.kind == "in-batch"]
    return dataclasses.replace(
        task,
        rows=len(rows),
        false_negatives=len(found),
        example=str(collections.Counter(found).most_common(1)[0][0]) if found else "",
        own_negatives=sum(positive in negatives for _, positive, *negatives in rows),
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
