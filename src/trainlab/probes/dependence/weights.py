"""Find the parts of a model that ought to be pretrained, and hold random weights."""

import math
from collections.abc import Iterator

import torch
import transformers
from torch import nn

from trainlab.checkpoints.sources import weights_of
from trainlab.checkpoints.weight_files import StoredWeights
from trainlab.facts.dependence import Dependence, RandomPart
from trainlab.inspection import model_parts
from trainlab.inspection.fields import is_readable
from trainlab.wording import submodule

_MOST_MATRICES = 12
_SAMPLED = 4096  # values of each
_FEWEST_VALUES = 64
_RELATED = 0.5  # fine-tuning leaves a correlation near 1, and a new draw one near 0
_MOST_OF = 0.7  # drawing the top layers anew is a known way to fine-tune
_FEWEST_FROZEN = 2  # one frozen random layer is a random projection


def random_parts(model: nn.Module, name: str) -> Dependence:
    if model_parts.is_sharded(model):
        return Dependence()
    with torch.no_grad():
        compared = list(_compared_with_checkpoints(model, name))
        if None in compared:  # beside a part that was loaded, a random one is meant to be new
            return Dependence(holds_checkpoint=True)
        return Dependence(random_parts=tuple(filter(None, compared)) or _frozen(model, name))


def _compared_with_checkpoints(model: nn.Module, name: str) -> Iterator[RandomPart | None]:
    """For each innermost model of transformers whose checkpoint is on disk. None if it holds it."""
    models = {k: x for k, x in model.named_modules() if isinstance(x, transformers.PreTrainedModel)}
    for path, part in models.items():
        if any(x is not part and x in models.values() for x in part.modules()):
            continue
        outer_path, outer = next((k, x) for k, x in models.items() if part in x.modules())
        checkpoint = part.config.name_or_path or outer.config.name_or_path
        if (stored := weights_of(checkpoint)) is None:
            continue
        matrices = _spread_over(_matrices(part))
        likeness = {key: _likeness(key, weight, stored) for key, weight in matrices.items()}
        known = {key: value for key, value in likeness.items() if value is not None}
        drawn = [k for k, x in known.items() if x < _RELATED and _is_a_draw(matrices[k])]
        if not known:
            continue
        if len(drawn) < _MOST_OF * len(known):
            yield None
            continue
        was_loaded = any("_weight_conversions" in vars(x) for x in (part, outer))
        was_filled = all(getattr(matrices[key], "_is_hf_initialized", False) for key in drawn)
        attribute = path.removeprefix(outer_path).strip(".")
        is_renamed = attribute.isidentifier() and not hasattr(outer, outer.base_model_prefix)
        yield RandomPart(
            submodule(name, path),
            len(drawn),
            frozen=not any(weight.requires_grad for weight in matrices.values()),
            checkpoint=checkpoint,
            history="overwritten" if was_filled else "missed" if was_loaded else "never loaded",
            attribute=attribute if is_renamed else None,
            expected_attribute=outer.base_model_prefix if is_renamed else None,
            pretrains=model_parts.output_head(outer) is not None,
        )


def _matrices(part: nn.Module) -> dict[str, torch.Tensor]:
    """The layers' weights, by the names that they have without an adapter."""
    tables = {id(x.weight) for x in part.modules() if isinstance(x, nn.Embedding | nn.EmbeddingBag)}
    return {
        name.replace(".base_layer", ""): weight
        for name, weight in part.named_parameters()
        if is_readable(weight) and weight.is_floating_point() and "lora_" not in name
        if weight.ndim > 1 and weight.numel() >= _FEWEST_VALUES and id(weight) not in tables
    }


def _spread_over(matrices: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    stride = math.ceil(len(matrices) / _MOST_MATRICES) or 1
    return dict(list(matrices.items())[::stride])


def _sample(weight: torch.Tensor) -> torch.Tensor:
    return weight.flatten()[:_SAMPLED].float().cpu()


def _likeness(name: str, weight: torch.Tensor, stored: StoredWeights) -> float | None:
    """Its highest correlation with a stored tensor of its name and shape, under any prefix."""
    keys = (key for key in stored if f".{key}".endswith(f".{name}"))
    alike = (_sample(stored[key]) for key in keys if stored.shape(key) == weight.shape)
    return max((float(torch.cosine_similarity(_sample(weight), x, 0)) for x in alike), default=None)


def _is_a_draw(weight: torch.Tensor) -> bool:
    """Whether its tails are no heavier than a normal distribution's, as trained weights' are."""
    values = _sample(weight)
    kurtosis = values.pow(4).mean() / values.square().mean().square()
    return bool(kurtosis < 3 + 4 * math.sqrt(24 / len(values)))


def _frozen(model: nn.Module, name: str) -> tuple[RandomPart, ...]:
    """The frozen layers, if they are most of the model and as torch's constructors left them."""
    layers = {
        path: layer
        for path, layer in model.named_modules()
        if isinstance(layer, nn.Linear | nn.modules.conv._ConvNd)
        if is_readable(layer.weight) and isinstance(layer.weight, nn.Parameter)
    }
    frozen = {path: layer for path, layer in layers.items() if not layer.weight.requires_grad}
    sizes = [sum(x.weight.numel() for x in group.values()) for group in (frozen, layers)]
    if not _FEWEST_FROZEN <= len(frozen) < len(layers) or sizes[0] <= sizes[1] / 2:
        return ()
    if not all(_is_as_built(layer.weight) for layer in frozen.values()):
        return ()
    holders = (k for k, x in model.named_modules() if set(frozen.values()) <= set(x.modules()))
    shared = max(holders, key=len)
    return (RandomPart(submodule(name, shared), len(frozen), frozen=True),)


def _is_as_built(weight: torch.Tensor) -> bool:
    """torch draws uniformly up to 1 / sqrt(fan_in), and a few updates take a weight past that."""
    bound, values = weight[0].numel() ** -0.5, _sample(weight).abs()
    return bool(0.9 * bound < values.max() <= bound * (1 + 1e-6))
