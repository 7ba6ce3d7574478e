"""A row's score is read at a real token, and for a decoder at the last."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import Scoring
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule

SCORE_AT_WRONG_TOKEN = Code("score-at-wrong-token", view="Batch")


def _scoring(facts: Facts) -> Scoring | None:
    return facts.objective.scoring if facts.objective else None


@rule("each score is read at a real token", needs=_scoring)
def position(facts: Facts) -> Iterator[Finding]:
    if (scoring := _scoring(facts)) is None or not (scoring.at_padding or scoring.early):
        return
    if scoring.at_padding:
        place = f"at a padding token in {scoring.at_padding:,}"
        harm = "A row's score then depends on how much it is padded, and so on its batch."
    else:
        place = f"before the last real token in {scoring.early:,}"
        harm = "A decoder has not seen the rest of the row there, so that cannot change the score."
    cause, fix = _cause(facts, scoring)
    message = f"the score is read {place} of the {scoring.rows:,} rows of a batch"
    yield finding("warning", SCORE_AT_WRONG_TOKEN, message, cause, harm, fix=fix)


def _cause(facts: Facts, scoring: Scoring) -> tuple[str, Edit]:
    model = facts.transformer
    if model and model.causal and model.classes and model.pad_id != scoring.pad_id:
        return (
            f"The batch is padded with id {scoring.pad_id}, and the model looks for the last "
            f"token that is not its config.pad_token_id, {model.pad_id}.",
            Edit("Give the collator, the tokenizer and config.pad_token_id the same pad token."),
        )
    if scoring.pads_left:
        return (
            "The batch is padded on the left, where neither position 0 nor "
            "attention_mask.sum(1) - 1 is an end of the text.",
            Edit("Pad on the right, with padding_side='right'."),
        )
    return (
        "The batch is padded on the right, where a fixed index such as [:, -1] or [:, 0] is not "
        "the last token of each row.",
        Edit("Read each row at its last real token, at attention_mask.sum(1) - 1."),
    )
