"""The model can be saved, under the keys that loading looks for."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.saving import Refusal, RoundTrip
from trainlab.finding import Finding, Severity
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import listed, quoted

SAVING_FAILS = Code("saving-fails")
SAVED_THROUGH_WRAPPER = Code("saved-through-wrapper")


@rule("the model can be saved", needs=lambda facts: facts.round_trip)
def saves(facts: Facts) -> Iterator[Finding]:
    if not (trip := facts.round_trip):
        return
    if trip.refusal and trip.refusal.stage == "saving":
        yield _cannot_save(facts, trip.refusal)
    if trip.wrapper:
        yield _wrapped(facts, trip)


def _cannot_save(facts: Facts, refusal: Refusal) -> Finding:
    model, message, fix = facts.names.model, "saving the model raises", None
    if refusal.of_generation_config:
        message = f"{model}.generation_config cannot be saved, so saving the model raises"
        fix = Edit(
            "Make its settings agree: temperature, top_p and top_k need do_sample=True. "
            "Or pass them to generate() instead."
        )
    elif refusal.shared:
        message = f"{listed(refusal.shared)} are one tensor, so saving the model raises"
        fix = Edit(
            "Declare the tie in _tied_weights_keys of a PreTrainedModel, or keep the layer under "
            "one name. For a plain module, override the Trainer's _save to call torch.save."
        )
    when = "The run ends at its first checkpoint." if refusal.during_run else None
    severity: Severity = "error" if refusal.during_run else "warning"
    return finding(severity, SAVING_FAILS, message, refusal.text, when, fix=fix)


def _wrapped(facts: Facts, trip: RoundTrip) -> Finding:
    advice = "Give the Trainer the bare model. torch_compile=True in its arguments compiles it."
    if "base_model" in trip.wrapper:
        advice = (
            "Call get_peft_model once, and not on a model that has an adapter. Merge or unload "
            "the first adapter, or use add_adapter."
        )
    elif not trip.by_trainer:
        advice = "Add the adapter to the bare model, and wrap or compile it afterwards."
    return finding(
        "warning",
        SAVED_THROUGH_WRAPPER,
        f"the model is saved through a wrapper, which puts {quoted(trip.wrapper)} into its keys",
        "The adapter's weights are not saved under the names that loading looks for, so it comes "
        "back untrained."
        if trip.adapter
        else "from_pretrained matches none of these keys, and initialises every weight at random.",
        fix=Edit(advice),
    )
