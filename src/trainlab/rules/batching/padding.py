"""Padding is on the left for generating, and in training it does not change a row."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.edits.statements import assignments
from trainlab.facts import Facts
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, percent

PADDING_CHANGES_ROW = Code("padding-changes-row", view="Batch")
GENERATES_AFTER_PADDING = Code("generates-after-padding", view="Batch")


@rule(
    "padding on the left does not change a row's output",
    needs=lambda facts: facts.batching and facts.batching.left_padding,
)
def left_padding(facts: Facts) -> Iterator[Finding]:
    padding = facts.batching.left_padding if facts.batching else None
    if padding is None or not padding.change:
        return
    model = facts.transformer
    has_prefix = model is not None and model.adapter is not None and model.adapter.adds_tokens
    cause = None
    if model and model.positions:
        cause = (
            f"{model.positions.name} is a table of absolute positions, and the pads shift each "
            "token along it. A row that is served alone begins at the table's first position."
        )
    elif has_prefix:
        cause = "The pads come between the adapter's virtual tokens and the row."
    advice = "Pad on the right for training, and on the left only for generating."
    can_switch = facts.tokenizer and facts.tokenizer.pads_left and not padding.is_stored
    yield finding(
        "note" if has_prefix else "warning",  # PEFT's own recipe for those pads on the left
        PADDING_CHANGES_ROW,
        "the training rows are padded on the left, and that changes the model's output",
        cause,
        f"With {counted(padding.pads, 'pad token')} before it, a row's hidden states move by "
        f"{percent(padding.change)} of their size.",
        fix=Edit(advice, assignments(facts.names.tokenizer, padding_side="right"))
        if can_switch
        else Edit(advice),
    )


@rule(
    "no prompt for generate() ends in padding",
    needs=lambda facts: any(trace.prompts for trace in facts.traces),
)
def generation(facts: Facts) -> Iterator[Finding]:
    batches = (trace.prompts for trace in facts.traces if trace.prompts)
    if prompts := next((x for x in batches if x.right_padded), None):
        can_switch = facts.tokenizer and not facts.tokenizer.pads_left
        yield finding(
            "warning",
            GENERATES_AFTER_PADDING,
            f"generate() gets prompts that are padded on the right: {prompts.right_padded:,} of "
            f"{prompts.count:,} in a batch end in padding",
            "A decoder-only model goes on from the last position, so those answers follow a pad "
            "token, and not their prompt.",
            at=prompts.line,
            fix=Edit(
                "Pad the prompts on the left: "
                + (
                    f"set {facts.names.tokenizer}.padding_side = 'left' before they are padded."
                    if can_switch
                    else "they were padded before the tokenizer's padding_side was set, or by hand."
                )
            ),
        )
