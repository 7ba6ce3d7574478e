"""Find why `compute_metrics` raised, by changing one thing about its input at a time."""

from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeAlias

import numpy as np

from trainlab.facts.data import IGNORED
from trainlab.subject.trainer import with_predictions

Cure: TypeAlias = Literal["padding", "label padding", "first output", "token ids"]


def find(compute_metrics: Callable[[Any], Any], result: Any, tokenizer: Any) -> Cure | None:
    pad = getattr(tokenizer, "pad_token_id", None) or 0
    for cure, predictions, labels in _variants(result.predictions, result.label_ids, pad):
        if cure == "token ids" and _takes_argmax(compute_metrics):
            continue
        try:
            compute_metrics(with_predictions(result, predictions, labels))
        except Exception:  # noqa: BLE001  That was not the cause; the first error is reported.
            continue
        return cure
    return None


def _takes_argmax(function: Callable[[Any], Any]) -> bool:
    """Then it was written for scores, though it may run on ids too."""
    return "argmax" in getattr(getattr(function, "__code__", None), "co_names", ())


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
