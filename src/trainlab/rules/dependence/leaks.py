"""A prediction reads no later position and no other example."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.edits.patches import calls, constructors
from trainlab.facts import Facts
from trainlab.facts.dependence import Leak, Operation, Sight
from trainlab.finding import Finding
from trainlab.rules.batches.inputs import time_axis
from trainlab.rules.dependence.phrases import OF_ATTENTION, named, sights, size_of
from trainlab.rules.rule import Code, finding, rule

SEES_THE_FUTURE = Code("sees-the-future")
EXAMPLES_MIXED = Code("examples-mixed")

_RECURRENT = ["RNN", "LSTM", "GRU"]
_OVER_A_LIST = ("kl_div", "cross_entropy", "nll_loss")  # given one score for each example
_RESHAPING = (
    "view and reshape keep the values in their order and only cut them up anew. Swap axes with "
    "transpose or permute first, and then reshape."
)


def _is_causal_to_the_end(facts: Facts) -> bool:
    """A module that the step calls later was not tested, and may look ahead."""
    last = facts.dependence.sights[-1] if facts.dependence else None
    return last is not None and "future" in last.tested and last.future is None


@rule(
    "no next-token prediction depends on a later position",
    needs=lambda facts: sights(facts, "future"),
    shown=_is_causal_to_the_end,
)
def future(facts: Facts) -> Iterator[Finding]:
    for sight in sights(facts, "future"):
        if (leak := sight.future) and (cause := leak.cause):
            yield finding(
                "note" if leak.through_summary else "error",
                SEES_THE_FUTURE,
                f"{sight.module} is trained to predict the next position, and sees the future: "
                f"later positions reach earlier ones through {named(cause)}",
                "With only the later positions of a batch changed, the predictions before them "
                f"move by up to {size_of(leak)} of the largest change. A causal model's stay.",
                "They pass through a summary of the whole sequence, as is right in an autoencoder."
                if leak.through_summary
                else "It can read its target, so the loss falls and what it generates is poor.",
                at=cause.line,
                fix=_made_causal(facts, cause),
            )
            return


def _made_causal(facts: Facts, cause: Operation) -> Edit:
    if cause.bidirectional:
        return Edit(f"Build {cause.layer} without bidirectional=True, and halve what it feeds.")
    if cause.kind == "convolution":
        return Edit(
            f"Pad on the left only: build {cause.layer} with padding=0, and give it "
            "F.pad(x, ((kernel_size - 1) * dilation, 0))."
        )
    if cause.kind == "reshape":
        return Edit(_RESHAPING)
    if cause.name == "multi_head_attention_forward":
        return Edit(
            "Pass a causal mask, as attn_mask, mask, src_mask or tgt_mask: "
            "nn.Transformer.generate_square_subsequent_mask(length). A mask of booleans is True "
            "where attention is forbidden, and a mask of floats is added to the scores."
        )
    if cause.kind not in OF_ATTENTION:
        return Edit("Compute it for each position alone, or over the positions up to it.")
    if cause.line is None and facts.transformer:
        return Edit("Load the model with is_decoder=True, or take one that is a decoder.")
    return Edit(
        "Mask the scores above the diagonal with -inf, before a softmax over the last axis. "
        "scaled_dot_product_attention does so with is_causal=True, or with a mask of booleans "
        "that is True where attention is allowed.",
        patch=calls.switch_on(cause.line, ["scaled_dot_product_attention"], "is_causal"),
    )


def _is_a_slip(sight: Sight, cause: Operation) -> bool:
    """Contrastive losses, graphs and batch statistics mix examples by design, in other ways."""
    if cause.kind in ("attention", "recurrence"):
        if cause.name == "scaled_dot_product_attention":
            return False
        # A table's model may attend over the rows on purpose, as `x[None]` with `batch_first`.
        is_meant = cause.kind == "attention" and not cause.time_first and len(cause.shape) == 3
        return not _is_one_sequence(cause) or (sight.rows_are_examples and not is_meant)
    if cause.kind in ("reduction", "normalisation"):
        return sight.rows_are_examples and sight.has_labels
    return cause.kind in ("reshape", "softmax")


def _is_one_sequence(cause: Operation) -> bool:
    return len(cause.shape) < 3 or 1 in cause.shape[:2]


def _may_be_meant(facts: Facts, leak: Leak) -> str | None:
    if leak.standardises:
        return "It standardises each feature over the batch, which is right for a BatchNorm."
    calls = (call for trace in facts.traces for call in trace.losses)
    is_listwise = all(x.function in _OVER_A_LIST or x.target_are == "probabilities" for x in calls)
    if leak.compares_scores and is_listwise:
        return "It compares one score of each example, which is right if a batch is a list to rank."
    return None


def _is_told_already(facts: Facts) -> bool:
    over_batch = any(call.over_batch for trace in facts.traces for call in trace.losses)
    return over_batch or bool(time_axis.needs(facts) and list(time_axis.find(facts)))


@rule(
    "no example's output depends on another example, in eval mode",
    needs=lambda facts: sights(facts, "examples"),
    shown=lambda facts: not any(x.examples for x in sights(facts, "examples")),
)
def examples(facts: Facts) -> Iterator[Finding]:
    for sight in () if _is_told_already(facts) else sights(facts, "examples"):
        if (leak := sight.examples) and (cause := leak.cause) and _is_a_slip(sight, cause):
            purpose = _may_be_meant(facts, leak)
            yield finding(
                "note" if purpose else "warning",
                EXAMPLES_MIXED,
                f"{named(cause)} mixes the examples of a batch",
                "With only the first example changed, in eval mode, the outputs of the others "
                f"move by up to {size_of(leak)} of the largest change. So a prediction depends on "
                "which rows share its batch.",
                purpose,
                at=cause.line,
                fix=None if purpose else _kept_apart(facts, cause),
            )
            return


def _kept_apart(facts: Facts, cause: Operation) -> Edit:
    if cause.kind == "reshape":
        return Edit(_RESHAPING)
    if cause.kind not in ("attention", "recurrence"):
        return Edit("It runs over the batch axis. Name the axis of features or positions in dim=.")
    if _is_one_sequence(cause):
        return Edit(
            f"{cause.layer} reads the whole batch as one sequence. Give it (batch, time, "
            "features), with batch_first=True."
        )
    layers, wanted = [*_RECURRENT, "MultiheadAttention"], cause.time_first
    patch = constructors.set_argument(facts.model, cause.layer, layers, None, "batch_first", wanted)
    advice = f"It takes the batch axis for time. Pass batch_first={wanted} where it is built."
    return Edit(advice, patch=patch)
