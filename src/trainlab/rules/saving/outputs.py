"""The loaded model computes what the trained one does."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.saving import RoundTrip
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.rules.saving.layers import passed_again
from trainlab.wording import listed, quoted

AFTER = ("saving.layers",)

LOADED_MODEL_DIFFERS = Code("loaded-model-differs")


@rule(
    "the loaded model gives the outputs of the trained one",
    needs=lambda facts: facts.round_trip,
    shown=lambda facts: facts.round_trip and facts.round_trip.outputs_compared,
)
def same_outputs(facts: Facts) -> Iterator[Finding]:
    if not (trip := facts.round_trip):
        return
    if trip.refusal and trip.refusal.stage == "loading":
        message = f"the saved model does not load with {trip.loader}.from_pretrained"
        yield finding("warning", LOADED_MODEL_DIFFERS, message, trip.refusal.text)
    elif trip.output_gap:
        yield _other_outputs(trip, f"differ by up to {trip.output_gap:.2g}")
    elif trip.generation:
        first = trip.generation[0]
        message = (
            f"generation_config.{first.name} is {first.trained}, and {first.loaded} once loaded"
        )
        yield finding("note", LOADED_MODEL_DIFFERS, message)


def _other_outputs(trip: RoundTrip, differ: str) -> Finding:
    if trip.settings:
        first, *others = trip.settings
        cause = (
            "from_pretrained builds the model from its config. What is set on the object is lost, "
            "and a config that was edited afterwards takes effect only then."
        )
        advice = (
            "Pass the setting to from_pretrained, so that the model is built with it. Or make "
            f"the change in the __init__ of a subclass of {trip.loader}, and load that class."
        )
        if trip.adapter:
            cause = "No config is saved with an adapter: its base is loaded as it is on disk."
            advice = (
                "Make the same change to the base before PeftModel.from_pretrained. If it is in "
                "the config, you can save the base, and train on the model loaded from there."
            )
        return finding(
            "note" if trip.arguments else "warning",
            LOADED_MODEL_DIFFERS,
            f"{first.name} is {first.trained} in memory, and {first.loaded} after saving and "
            "loading",
            f"It also differs at {listed((x.name for x in others), 3)}." if others else None,
            cause,
            f"With the same weights, the outputs {differ}.",
            passed_again(trip),
            fix=Edit(advice),
        )
    if trip.base and (drawn := trip.base.drawn):
        modules = sorted({name.rpartition(".")[0] for name in drawn})
        return finding(
            "warning",
            LOADED_MODEL_DIFFERS,
            f"random, frozen weights are not saved with the adapter: {listed(drawn, 3)}",
            f"The base's checkpoint, {quoted(trip.base.name)}, lacks them, so each load "
            "initialises them anew, and the outputs depend on them.",
            fix=Edit(f"Add modules_to_save={modules} to the adapter's config."),
        )
    if trip.differing:
        return finding(
            "warning",
            LOADED_MODEL_DIFFERS,
            f"saving and loading does not bring back the values of {listed(trip.differing, 3)}",
            f"The outputs then {differ}.",
            "They are not in the saved file, or are initialised again after they are loaded.",
            fix=Edit(
                "Name their modules in the adapter's modules_to_save."
                if trip.adapter
                else "Look at what state_dict, the saving code and _init_weights do with them."
            ),
        )
    return finding(
        "warning",
        LOADED_MODEL_DIFFERS,
        f"after saving and loading, the model's outputs {differ}",
        "Its weights come back the same, so something else was changed in memory and is not "
        "saved, such as an unregistered tensor or an adapter's scaling.",
    )
