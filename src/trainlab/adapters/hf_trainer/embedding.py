"""Read the datasets and the losses of sentence-transformers' trainers."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from trainlab.adapters.hf_trainer.libraries import classes_from, comes_from
from trainlab.adapters.objectives import EmbeddingLoss
from trainlab.facts.objectives import LossKind

_PACKAGE = "sentence_transformers"
# A loss says nothing of what it expects, so the library's own are listed. Subclasses follow them.
_KINDS: dict[str, LossKind] = {
    "MultipleNegativesRankingLoss": "in-batch",
    "MultipleNegativesSymmetricRankingLoss": "in-batch",
    "CachedMultipleNegativesRankingLoss": "in-batch",
    "CachedMultipleNegativesSymmetricRankingLoss": "in-batch",
    "MegaBatchMarginLoss": "in-batch",
    "TripletLoss": "triplet",
    "BatchAllTripletLoss": "by class",
    "BatchHardTripletLoss": "by class",
    "BatchSemiHardTripletLoss": "by class",
    "CosineSimilarityLoss": "cosine",
    "OnlineContrastiveLoss": "binary",
    "ContrastiveLoss": "probability",
    "CoSENTLoss": "ranked",
}


def training_sets(trainer: Any, data: object) -> Mapping[str, object] | None:
    """These trainers take a dict of datasets, and train on all of them."""
    return data if comes_from(trainer, _PACKAGE) and isinstance(data, Mapping) else None


def loss_for(trainer: Any, name: str) -> EmbeddingLoss | None:
    """`name` is the dataset's, if there are several."""
    is_usual = type(trainer.data_collator).__module__.startswith(_PACKAGE)
    if not (comes_from(trainer, _PACKAGE) and is_usual):
        return None
    loss: Any = trainer.loss[name] if isinstance(trainer.loss, Mapping) else trainer.loss
    while isinstance(getattr(loss, "loss", None), nn.Module):  # as MatryoshkaLoss wraps one
        loss = loss.loss
    labels = tuple(trainer.data_collator.valid_label_columns)
    kind, title = _kind_of(loss), type(loss).__name__
    both_ways = "Symmetric" in title or "doc_to_query" in getattr(loss, "directions", ())
    return EmbeddingLoss(title, kind, both_ways, labels, ("dataset_name",))


def _kind_of(loss: object) -> LossKind:
    if comes_from(loss, f"{_PACKAGE}.cross_encoder"):  # which has other losses of the same names
        return "other"
    if not isinstance(getattr(loss, "cos_score_transformation", nn.Identity()), nn.Identity):
        return "other"
    names = (cls.__name__ for cls in classes_from(loss, _PACKAGE))
    return next((_KINDS[name] for name in names if name in _KINDS), "other")
