"""Find what `compute_metrics` was written for, by changing one thing about its input at a time."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from trainlab.facts.data import IGNORED
from trainlab.subject.trainer import with_predictions

Cure: TypeAlias = Literal["padding", "label padding", "first output", "token ids"]


def find(compute_metrics: Callable[[Any], Any], result: Any, tokenizer: Any) -> Cure | None:
    pad = getattr(tokenizer, "pad_token_id", None) or 0
    for cure, predictions, labels in _variants(result.predictions, result.label_ids, pad):
        try:
            compute_metrics(with_predictions(result, predictions, labels))
        except Exception:  # noqa: BLE001  That was not the cause; the first error is reported.
            continue
        return cure
    return None


def broadcast(
    compute_metrics: Callable[[Any], Any], result: Any
) -> tuple[str, float, float] | None:
    """A metric that scores perfect predictions otherwise as a column than as a row."""
    predictions, labels = result.predictions, result.label_ids
    if not (isinstance(labels, np.ndarray) and isinstance(predictions, np.ndarray)):
        return None
    if labels.ndim != 1 or predictions.shape != (len(labels), 1):
        return None
    row = labels.astype(predictions.dtype)
    try:
        as_column, again, as_row = (
            compute_metrics(with_predictions(result, perfect.copy(), labels))
            for perfect in (row[:, None], row[:, None], row)
        )
        for name, value in as_column.items():
            if value == again[name] and not np.isclose(value, as_row[name], equal_nan=True):
                return name, float(value), float(as_row[name])
    except Exception:  # noqa: BLE001  It was written for a column, or its values are no numbers.
        return None
    return None


def _variants(predictions: Any, labels: Any, pad: int) -> Iterator[tuple[Cure, Any, Any]]:
    def padded(ids: Any) -> bool:
        return isinstance(ids, np.ndarray) and ids.dtype.kind == "i" and IGNORED in ids

    def cleared(ids: Any) -> Any:
        return np.where(ids == IGNORED, pad, ids) if padded(ids) else ids

    if padded(predictions):
        yield "padding", cleared(predictions), labels
    if padded(labels):
        yield "label padding", cleared(predictions), cleared(labels)
    if isinstance(predictions, tuple) and predictions:
        predictions = predictions[0]
        yield "first output", predictions, labels
    if (
        isinstance(predictions, np.ndarray)
        and predictions.dtype.kind == "f"
        and predictions.ndim > 1
    ):
        yield "token ids", predictions.argmax(-1), labels
