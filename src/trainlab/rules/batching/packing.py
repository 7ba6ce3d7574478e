"""The texts that are packed into one row do not see each other."""

from collections.abc import Iterator

from trainlab.edits import settings
from trainlab.edits.edit import Edit
from trainlab.edits.statements import assignments
from trainlab.facts import Facts
from trainlab.facts.batching import Packing
from trainlab.facts.data import IGNORED
from trainlab.finding import Finding
from trainlab.rules.phrases import batch_of
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import percent

PACKED_TEXTS_SEE_EACH_OTHER = Code("packed-texts-see-each-other", view="Batch")

_MARKED = "The position_ids mark where each begins, but"


@rule(
    "the texts of a packed row do not see each other",
    needs=lambda facts: facts.batching and facts.batching.packing,
)
def packing(facts: Facts) -> Iterator[Finding]:
    packed = facts.batching.packing if facts.batching else None
    if packed is None or not packed.leak:
        return
    may_be_meant = packed.marked_by == "collator" and not _are_conversations(facts)
    cause, fix = _cause_and_fix(facts, packed)
    yield finding(
        "note" if may_be_meant else "warning",
        PACKED_TEXTS_SEE_EACH_OTHER,
        f"{packed.texts:,} texts are packed into one row, and each attends to those before it",
        cause,
        f"In a batch of {batch_of(facts.training_runs[0])}, changing the first text moved the "
        f"others' hidden states up to {percent(packed.leak)} as far as its own. The model learns "
        "from a context that it never has when it is served.",
        "That is usual in pre-training." if may_be_meant else None,
        fix=fix,
    )


def _are_conversations(facts: Facts) -> bool:
    """Their prompts are masked, or they hold several special tokens, as turns do."""
    run, special = facts.training_runs[0], facts.tokenizer.markers if facts.tokenizer else ()
    for array in (x for x in run.raw[0].values() if x.values is not None and x.is_numeric):
        values = array.values.ravel().tolist()  # type: ignore[union-attr]
        are_ids = len(set(values)) > 2
        if values.count(IGNORED) > 1 or (are_ids and sum(x in special for x in values) > 2):
            return True
    return False


def _cause_and_fix(facts: Facts, packed: Packing) -> tuple[str, Edit]:
    if packed.marked_by != "positions":
        return "Nothing in the batch tells the model where a text begins.", Edit(
            "Pass position_ids that start again at 0 with each text, and no attention_mask, as "
            "DataCollatorWithFlattening does. In TRL, use packing_strategy='bfd'."
        )
    if not facts.transformer:
        return "The position_ids start again with each text, and the attention does not.", Edit(
            "Mask the attention between the texts, or do not pack them."
        )
    if packed.has_open_mask:
        advice = "Leave the attention_mask out of a packed batch"
        advice += ", and set config.use_cache = False." if packed.has_cache else "."
        return f"{_MARKED} transformers reads those only with no attention_mask.", Edit(advice)
    if packed.has_cache:
        cause = f"{_MARKED} transformers reads those only with no cache."
        code = assignments(settings.config_of(facts), use_cache=False)
        if facts.training and facts.training.sets_cache:
            code += "\n" + settings.set_arguments(facts, use_cache=False)
        return cause, Edit("Turn the key-value cache off for training.", code)
    return f"{_MARKED} {facts.transformer.kind} reads across them.", Edit(
        "Use an attention that keeps packed texts apart, such as flash_attention_2, or do not pack."
    )
