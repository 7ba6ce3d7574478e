"""Find the reference model of a loss that the user wrote, by the name that they gave it."""

import inspect
from collections.abc import Mapping

from torch import nn

from trainlab.adapters.objectives import ReferenceModel

_NAMES = {"ref", "reference"}


def variables_of(step: object) -> dict[str, object]:
    if not inspect.isfunction(step):
        return {}
    found = inspect.getclosurevars(step)
    return {**found.globals, **found.nonlocals}


def reference_among(
    variables: Mapping[str, object], policy: nn.Module | None, has_trained: bool
) -> ReferenceModel | None:
    """A policy with an adapter may be its own reference, with the adapter switched off."""
    if not hasattr(policy, "generate") or hasattr(policy, "peft_config"):
        return None
    for name, thing in variables.items():
        is_named = _NAMES.intersection(name.rpartition(".")[2].split("_"))
        if is_named and isinstance(thing, nn.Module) and hasattr(thing, "generate"):
            return ReferenceModel("model", name, thing, has_trained, is_guess=True)
    return None
