"""Hold the weights in memory against those on disk, a piece at a time."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import torch

from trainlab.checkpoints.history import UnreadableRun
from trainlab.checkpoints.saved_adapter import PEFT_PREFIX, adapter_saving, has_adapter
from trainlab.checkpoints.saved_layout import Slot, renamed_slots, slots_in, tensors_of
from trainlab.checkpoints.sources import json_in
from trainlab.checkpoints.stored_layout import layout_of
from trainlab.checkpoints.weight_files import TOKEN_TABLE, StoredWeights, weights_in
from trainlab.facts.checkpoints import Checkpoint, Layout, Match, Misfit, Saving, Shape

_PIECE = 1 << 18  # elements


def saving_of(model: torch.nn.Module, reloads: bool) -> Saving:
    """Renamed keys take a while to find, and matter only if a Trainer `reloads` them."""
    if has_adapter(model):
        return adapter_saving(model, tensors_of(model))
    if hasattr(model, "from_pretrained"):
        return Saving("pretrained", _renamed(renamed_slots(model)) if reloads else {})
    return Saving("state dict")


def matches_of(
    model: torch.nn.Module, checkpoints: Iterable[Checkpoint], best_step: int | None
) -> tuple[Match, ...]:
    """The checkpoint that the model equals, if any, and then the best, however it compares."""
    found: list[Match] = []
    layouts: dict[tuple[str, ...], list[Slot]] = {}
    for checkpoint in sorted(checkpoints, key=lambda each: (each.step != best_step, -each.step)):
        if not checkpoint.path or (stored := weights_in(checkpoint.path)) is None:
            continue
        keys = tuple(stored)
        if keys not in layouts:
            layouts[keys] = sorted(slots_in(model, stored), key=_likeliest_to_differ)
        slots = layouts[keys]
        if checkpoint.step != best_step and (not slots or _differing(slots[0], stored)):
            continue
        match = _match(model, slots, stored, checkpoint.step, checkpoint.path)
        if match.whole:
            return (match, *found)
        if checkpoint.step == best_step:
            found.append(match)
    return tuple(found)


def is_readable(model: torch.nn.Module) -> bool:
    """False if some weights are offloaded, or spread over processes."""
    return not any(each.is_meta or hasattr(each, "device_mesh") for each in model.parameters())


def misfit_of(folder: Path, model: torch.nn.Module | None) -> Misfit | None:
    """From the file's header alone."""
    if (stored := weights_in(folder)) is None:
        return None
    if model is None:
        config = json_in(folder / "config.json")
        shapes = dict(_against_config(stored, config.get("vocab_size")))
        misfit = Misfit(folder, "config", shapes, stored.prefix if config else "")
    else:
        shapes = dict(_against_model(stored, model))
        misfit = Misfit(folder, "model", shapes, stored.prefix if slots_in(model, stored) else "")
    if misfit.prefix:
        return replace(misfit, layout=layout_if_readable(folder, model))
    return misfit if misfit.shapes else None


def layout_if_readable(folder: Path, model: torch.nn.Module | None) -> Layout | None:
    try:
        return layout_of(folder, model)
    except UnreadableRun:  # rotated away since it was listed
        return None


def _likeliest_to_differ(slot: Slot) -> tuple[bool, bool]:
    """A trained matrix differs between any two checkpoints. A frozen one or a bias may not."""
    tensor = next(iter(slot.tensors.values()))
    return not tensor.requires_grad, tensor.dim() < 2


def _match(
    model: torch.nn.Module, slots: list[Slot], stored: StoredWeights, step: int, path: Path
) -> Match:
    differing = [name for slot in slots if _differing(slot, stored) for name in slot.tensors]
    compared = {id(tensor) for slot in slots for tensor in slot.tensors.values()}
    equal = len(compared) - len(differing)
    if not (stored.is_adapter and has_adapter(model)):
        never_saved = getattr(model, "_keys_to_ignore_on_save", None) or ()
        differing += [
            name
            for name, parameter in model.named_parameters()
            if parameter.requires_grad and id(parameter) not in compared and name not in never_saved
        ]
    cast = any(
        next(iter(slot.tensors.values())).dtype != stored[slot.keys[0]].dtype for slot in slots[:1]
    )
    renamed = {} if stored.is_adapter else _renamed(slots)
    return Match(step, path, equal, tuple(differing), renamed, cast)


def _renamed(slots: Iterable[Slot]) -> dict[str, str]:
    return {name: slot.keys[0] for slot in slots for name in slot.tensors if name not in slot.keys}


def _differing(slot: Slot, stored: StoredWeights) -> bool:
    return not all(is_equal(tensor, stored[key]) for key, tensor in slot.as_saved().items())


def is_equal(live: torch.Tensor, saved: torch.Tensor) -> bool:
    """Whether one is the other, rounded to its dtype. Stops at the first piece that is not."""
    if live.shape != saved.shape:
        return False
    pieces = zip(live.reshape(-1).split(_PIECE), saved.reshape(-1).split(_PIECE), strict=True)
    return all(_same(ours.cpu(), theirs) or _same(theirs, ours.cpu()) for ours, theirs in pieces)


def _same(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    other = other.to(tensor.dtype)
    return torch.equal(tensor, other) or (
        tensor.is_floating_point()
        and torch.allclose(tensor.double(), other.double(), rtol=0, atol=0, equal_nan=True)
    )


def _against_model(
    stored: StoredWeights, model: torch.nn.Module
) -> Iterator[tuple[str, tuple[Shape, Shape]]]:
    tensors = tensors_of(model)
    key_of = {
        name: slot.keys[0]
        for slot in slots_in(model, stored)
        if not slot.convert
        for name in slot.tensors
    }
    if stored.is_adapter and not has_adapter(model):  # the base that it is to be loaded onto
        key_of |= {key.removeprefix(PEFT_PREFIX).replace(".base_layer", ""): key for key in stored}
    for name, key in key_of.items():
        tensor = tensors.get(name)
        # A subclass is packed or sharded, and its shape is not the weight's.
        if type(tensor) in (torch.nn.Parameter, torch.Tensor) and tensor is not None:
            saved, wanted = stored.shape(key), tuple(tensor.shape)
            if saved != wanted:
                yield name, (saved, wanted)


def _against_config(
    stored: StoredWeights, vocab_size: object
) -> Iterator[tuple[str, tuple[Shape, Shape]]]:
    # Some models add rows of their own, so one tensor that fits clears the whole file.
    if not isinstance(vocab_size, int) or any(vocab_size in stored.shape(key) for key in stored):
        return
    for key in filter(TOKEN_TABLE.search, stored):
        yield key, (stored.shape(key), (vocab_size, *stored.shape(key)[1:]))
