"""Find the weights that are tied on one side of the round trip only."""

from collections.abc import Collection, Iterator

import torch
import transformers

from trainlab.facts.saving import Tie
from trainlab.probes.checkpoint_weights import is_equal
from trainlab.probes.saving.layers import Comparison, shared_names

# Since version 5, the loader leaves two weights apart if the file has other values for each.
_LOADER_ALWAYS_TIES = transformers.__version__.startswith("4.")


def ties_of_model(comparison: Comparison, keys: Collection[str]) -> Iterator[Tie]:
    """`keys` are those of the saved file."""
    tensors = comparison.tensors
    tied = shared_names(comparison.built)
    for first, *others in tied:
        for name in others:
            if first in tensors and name in tensors and _will_differ(tensors[first], tensors[name]):
                yield Tie("untied", name, first, _LOADER_ALWAYS_TIES)
    declared = {name for group in tied for name in group}
    saved_as = {id(tensor): name for name, tensor in tensors.items() if name in keys}
    for name, tensor in tensors.items():
        if name not in keys and name not in declared and id(tensor) in saved_as:
            yield Tie("dropped", name, saved_as[id(tensor)])


def ties_under_adapter(comparison: Comparison) -> Iterator[Tie]:
    for group in shared_names(comparison.built):
        if len({id(comparison.tensors.get(name)) for name in group}) > 1:
            continue
        paths = [name.rpartition(".")[0] for name in group]
        wrappers = {path: comparison.wrappers.get(path) for path in paths}
        for path, wrapper in wrappers.items():
            partner = next((other for other in paths if other != path), path)
            if hasattr(wrapper, "lora_A"):
                yield Tie("adapted", path, partner)
                break
            if hasattr(wrapper, "modules_to_save") and not _share(wrapper, wrappers[partner]):
                yield Tie("copied", path, partner, loses_weights=False)
                break


def _will_differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.data_ptr() == second.data_ptr():
        return False
    return first.requires_grad or second.requires_grad or not is_equal(first, second.cpu())


def _share(first: torch.nn.Module | None, second: torch.nn.Module | None) -> bool:
    """Whether two wrappers train the same weight, as with `ensure_weight_tying`."""
    ours, theirs = (
        {x.data_ptr() for x in getattr(each, "modules_to_save", torch.nn.Module()).parameters()}
        for each in (first, second)
    )
    return not ours.isdisjoint(theirs)
