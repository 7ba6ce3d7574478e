"""The reference model is the policy's starting point, and stays that."""

from collections.abc import Iterator

from trainlab.edits import objectives
from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import Reference
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, quoted

AFTER = ("objectives.pairs",)

REFERENCE_DIFFERS = Code("reference-differs")
REFERENCE_NOT_FROZEN = Code("reference-not-frozen")
DROPOUT_IN_POLICY = Code("dropout-in-policy")
BETA_NOT_POSITIVE = Code("beta-not-positive")

_LEAST_NOISE = 1e-3


def _reference(facts: Facts) -> Reference | None:
    return facts.objective.reference if facts.objective else None


@rule("beta is above zero", needs=lambda facts: (x := _reference(facts)) and x.beta is not None)
def beta(facts: Facts) -> Iterator[Finding]:
    reference, trainer = _reference(facts), facts.names.trainer
    if reference and reference.beta is not None and reference.beta <= 0:
        effect = "turned round" if reference.beta else "zero, and the loss cannot move"
        yield finding(
            "error",
            BETA_NOT_POSITIVE,
            f"beta is {reference.beta:g}, so the gradient of every preference is {effect}",
            "In this loss beta multiplies the whole margin over the reference. It is not the "
            "weight of a separate penalty, as it is in GRPO.",
            fix=Edit("0.1 is usual.", f"{trainer}.beta = {trainer}.args.beta = 0.1"),
        )


@rule(
    "the reference model shares no trained weight with the policy",
    needs=lambda facts: (x := _reference(facts)) and x.kind == "model",
)
def frozen(facts: Facts) -> Iterator[Finding]:
    if (reference := _reference(facts)) and reference.shared:
        yield finding(
            "error",
            REFERENCE_NOT_FROZEN,
            f"the reference {reference.variable} is not frozen: it shares "
            f"{counted(len(reference.shared), 'trained weight')} with the policy",
            f"{reference.shared[0]} is the same tensor in both, so each update moves the reference "
            "too. The margin between them stays at zero, and nothing holds the policy back.",
            fix=objectives.copy_as_reference(facts, reference),
        )


@rule(
    "the reference model is the policy's starting point",
    needs=lambda facts: (x := _reference(facts)) and x.gap is not None,
)
def starting_point(facts: Facts) -> Iterator[Finding]:
    reference = _reference(facts)
    if reference and reference.gap is not None and reference.gap > reference.rounding:
        message, cause, fix = _cause_of_gap(facts, reference)
        yield finding(
            "warning",
            REFERENCE_DIFFERS,
            message,
            f"Before any step their log-probabilities differ by {reference.gap:.2g} a token, "
            "where they should match. The policy is measured against the wrong model.",
            cause,
            fix=fix,
        )


def _cause_of_gap(facts: Facts, reference: Reference) -> tuple[str, str, Edit]:
    if reference.kind == "stored":
        return (
            "the precomputed reference log-probabilities are not the policy's",
            "They came from another ref_model, or from the policy before it was changed.",
            Edit("Make the trainer again from the model as it is now, with no ref_model."),
        )
    if reference.kind == "adapter off":
        return (
            "the reference is the base model without the adapter, and the adapter is not blank",
            "The trainer switches the adapter off to get its reference, and so loses what the "
            "adapter has learnt in SFT, or took from the base when it was initialised.",
            Edit("Merge the adapter with merge_and_unload(), and train a new, plain one on top."),
        )
    if reference.kind == "adapter copy":
        return (
            "the reference is a stale copy of the adapter",
            "The trainer copied the adapter when it was made, and the adapter has changed since.",
            Edit("Make the trainer after the adapter is loaded or trained."),
        )
    source = quoted(reference.checkpoint)
    if facts.model and facts.model.checkpoint == reference.checkpoint:
        if facts.model.adapter:
            return (
                f"the reference {reference.variable} is the base model, without the adapter that "
                "the policy starts from",
                f"It was loaded from {source}, and lacks what the adapter has learnt, as in SFT.",
                Edit("Pass no ref_model, or one that has the adapter merged into it."),
            )
        return (
            f"the reference {reference.variable} has the weights from before the policy's "
            "earlier training or change",
            f"Both name {source}. A reference that is loaded from that name_or_path, as TRL's "
            "is by default, lacks all that was done to the model in memory, such as SFT or a "
            "merge.",
            objectives.copy_into_reference(
                facts, reference, sure=reference.variable.startswith(facts.names.trainer)
            ),
        )
    return (
        f"the reference {reference.variable} is not the model that the policy starts from",
        f"It was loaded from {source}. If that is meant, ignore this finding.",
        objectives.copy_into_reference(facts, reference, sure=False),
    )


@rule(
    "dropout does not set the policy apart from its reference",
    needs=lambda facts: (x := _reference(facts)) and x.dropout_gap is not None,
)
def dropout(facts: Facts) -> Iterator[Finding]:
    reference = _reference(facts)
    if reference and (noise := reference.dropout_gap or 0) > _LEAST_NOISE:
        yield finding(
            "note" if reference.beta is None else "warning",  # a penalty bears noise better
            DROPOUT_IN_POLICY,
            "dropout is on in the policy, and makes it differ from the reference by chance",
            f"With the same weights, training mode moves a log-probability by {noise:.2g} a token. "
            "The loss takes that noise for a change of the policy.",
            fix=objectives.disable_dropout(facts),
        )
