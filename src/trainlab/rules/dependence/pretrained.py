"""A part that is meant to be pretrained is not random."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.dependence import RandomPart
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted

AFTER = ("dependence.inputs",)

PRETRAINED_PART_RANDOM = Code("pretrained-part-random")

_MOST_RANDOM_LAYERS = 4  # as features. Each of torch's draws shrinks the signal by half or so


@rule(
    "a pretrained model holds its checkpoint's weights",
    needs=lambda facts: facts.dependence,
    shown=lambda facts: facts.dependence and facts.dependence.holds_checkpoint,
)
def pretrained(facts: Facts) -> Iterator[Finding]:
    for part in facts.dependence.random_parts[:1] if facts.dependence else ():
        yield _not_loaded(part) if part.checkpoint else _frozen(part)


def _not_loaded(part: RandomPart) -> Finding:
    cause, advice = _cause_and_advice(part)
    from_scratch = part.history == "never loaded" and part.pretrains and not part.frozen
    return finding(
        "note" if from_scratch else "warning",
        PRETRAINED_PART_RANDOM,
        f"{part.name} has random weights, and not the pretrained ones of {part.checkpoint}",
        cause,
        f"{counted(part.matrices, 'matrix', 'matrices')} that were compared with the checkpoint's "
        "are unrelated to them, and are distributed as a fresh draw is.",
        "They are frozen, so they stay random." if part.frozen else None,
        "That is right if you mean to pretrain from scratch." if from_scratch else None,
        fix=Edit(advice),
    )


def _cause_and_advice(part: RandomPart) -> tuple[str, str]:
    if part.history == "overwritten":
        return (
            "They were loaded and then initialised again, as by apply(init) on the whole model.",
            "Initialise only the new layers, as in self.head.apply(init).",
        )
    if part.history == "never loaded":
        return (
            "from_config and a model's constructor load no weights, and load_state_dict with "
            "strict=False skips the keys whose names differ.",
            f"Build it with from_pretrained({part.checkpoint!r}).",
        )
    if part.attribute:
        return (
            f"from_pretrained matches keys by name. It looks for the backbone under the attribute "
            f"{part.expected_attribute}, and the model keeps it under {part.attribute}.",
            f"Rename self.{part.attribute} to self.{part.expected_attribute}.",
        )
    return (
        "from_pretrained matched none of their keys, and initialised them as missing.",
        "Load the backbone by itself with from_pretrained, and hand it to your model.",
    )


def _frozen(part: RandomPart) -> Finding:
    may_be_meant = part.matrices <= _MOST_RANDOM_LAYERS
    return finding(
        "note" if may_be_meant else "warning",
        PRETRAINED_PART_RANDOM,
        f"{counted(part.matrices, 'frozen layer')} of {part.name} still have their random initial "
        "weights, so pretrained ones may never have been loaded",
        "They are most of the model, and each lies within the very bounds that torch draws from. "
        "load_state_dict with strict=False skips the keys whose names differ, as by a prefix.",
        "This is a suspicion, since no checkpoint is known.",
        "A few random layers may be meant, as random features." if may_be_meant else None,
        fix=Edit(
            "Load the checkpoint with strict=True, or look at the missing_keys that "
            "load_state_dict returns. If there is no checkpoint, do not freeze these layers."
        ),
    )
