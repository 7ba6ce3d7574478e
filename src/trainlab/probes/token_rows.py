"""Find the special tokens in the batches whose rows were never trained, and cannot be."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from trainlab.facts.setup import Model, Tokenizer, UntrainedRow
from trainlab.facts.trace import DryRun
from trainlab.inspection import model_parts
from trainlab.inspection.fields import is_readable
from trainlab.probes.probe import Context, probe
from trainlab.skipping import CannotCheck

_SAMPLED_ROWS = 512
_MOST_TOKENS, _MOST_RIVALS = 64, 2048
_NEAR = 0.05  # of the usual distance


@probe("untrained_rows", needs=("model", "tokenizer", "dry_runs"), check="the tokens' rows")
def find_untrained_rows(
    context: Context, model: Model | None, tokenizer: Tokenizer | None, runs: Sequence[DryRun]
) -> tuple[UntrainedRow, ...] | None:
    live = context.subject.model
    if not (model and model.tokens and model.trainable and tokenizer):
        return None
    if context.reason_not_to_run or context.subject.has_set_up_hooks:  # which may unfreeze them
        return None
    grids = (x.grid(name) for x in runs if x.training for name in x.token_tables)
    seen = {int(id_) for grid in grids if grid is not None for id_ in np.unique(grid)}
    used = sorted(seen & tokenizer.markers.keys() - {tokenizer.pad_id})[:_MOST_TOKENS]
    if not used:
        return None
    found = list(_untrained(model.tokens.name, model_parts.token_table(live), used, tokenizer))
    if model.head and model.generates and not model.tied:
        found += _untrained(model.head.name, model_parts.output_head(live), used, tokenizer)
    return tuple(found)


def _untrained(
    name: str, layer: Any, used: Sequence[int], tokenizer: Tokenizer
) -> Iterator[UntrainedRow]:
    """Pre-training leaves the row of a token that it never met at zero, or like its fellows."""
    weight = layer.weight.detach()
    is_own = {getattr(layer, "padding_idx", None), *_trainable_among(layer, used)}
    frozen = [id_ for id_ in used if id_ < len(weight) and id_ not in is_own]
    if not frozen:
        return
    if not (is_readable(layer.weight) and weight.is_floating_point()):
        raise CannotCheck(f"the values of {name} cannot be read")
    sample = weight[:: max(1, len(weight) // _SAMPLED_ROWS)].float()
    near = _NEAR * float((sample - sample.mean(0)).norm(dim=1).median())
    spare = range(tokenizer.size, len(weight))
    rivals = [id_ for id_ in (*tokenizer.markers, *spare) if id_ < len(weight)][-_MOST_RIVALS:]
    others = weight[rivals].float()
    for id_ in frozen:
        row = weight[id_].float()
        distances = (others - row).norm(dim=1).tolist()
        twins = sum(x < near for x, rival in zip(distances, rivals, strict=True) if rival != id_)
        if (is_zero := float(row.norm()) < near) or twins:
            yield UntrainedRow(id_, name, is_zero, twins)


def _trainable_among(layer: torch.nn.Module, ids: Collection[int]) -> Collection[int]:
    """PEFT can train a few rows of a table, which it lists for each adapter."""
    if not any(weight.requires_grad for weight in layer.parameters()):
        return ()
    listed = (vars(module).get("token_indices") for module in layer.modules())
    chosen = [id_ for x in listed if isinstance(x, dict) for own in x.values() for id_ in own]
    return chosen or ids
