"""Generated completions can vary, and can finish."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import Groups, Sampling
from trainlab.facts.trace import Failure
from trainlab.finding import Finding, Severity
from trainlab.rules.phrases import raised
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, listed, quoted

SAMPLING_CANNOT_VARY = Code("sampling-cannot-vary")
GENERATION_FAILS = Code("generation-fails")
COMPLETIONS_CUT = Code("completions-cut")
COMPLETIONS_PASS_END = Code("completions-pass-end")


def sampling_of(facts: Facts) -> Sampling | None:
    return facts.objective.sampling if facts.objective else None


def groups_of(facts: Facts) -> Groups | None:
    return facts.objective.groups if facts.objective else None


def _has_completions(facts: Facts) -> object:
    return (groups := groups_of(facts)) and groups.completions


def _zero_temperature(facts: Facts, failure: Failure) -> object:
    """The trainer divides the logits by it."""
    sampling = sampling_of(facts)
    return (
        sampling
        and "temperature" in str(sampling.greedy_by)
        and failure.error in ("ZeroDivisionError", "ValueError")
    )


@rule(
    "the completions of one prompt are sampled, and so can differ",
    needs=sampling_of,
    explains=_zero_temperature,
)
def variety(facts: Facts) -> Iterator[Finding]:
    sampling, groups = sampling_of(facts), groups_of(facts)
    if sampling and sampling.greedy_by and not (groups and groups.has_signal):
        yield finding(
            "error",
            SAMPLING_CANNOT_VARY,
            f"{sampling.greedy_by} makes generation greedy, so the {sampling.group_size} "
            "completions of a prompt are identical",
            "They get the same reward, every advantage is zero, and nothing is learnt.",
            fix=Edit(f"Make the trainer again without {sampling.greedy_by}. Its defaults sample."),
        )


@rule("the trainer can generate", needs=groups_of)
def generation(facts: Facts) -> Iterator[Finding]:
    if (groups := groups_of(facts)) and (failure := groups.failure):
        message = "the trainer cannot generate completions for its prompts"
        yield finding("error", GENERATION_FAILS, message, raised(failure), at=failure.line)


@rule("generation stops at the end of a turn", needs=_has_completions)
def stopping(facts: Facts) -> Iterator[Finding]:
    completions = groups.completions if (groups := groups_of(facts)) else ()
    passed = [each.passed_end for each in completions if each.passed_end]
    if 2 * len(passed) > len(completions):
        yield finding(
            "warning",
            COMPLETIONS_PASS_END,
            f"generation does not stop at {quoted(passed[0])}, which ends a turn in the chat "
            "template",
            f"{len(passed):,} of {counted(len(completions), 'completion')} wrote it and went on, "
            "since it is not the eos token. What follows it is scored and trained on too.",
            fix=Edit(
                f"Set the tokenizer's eos_token to {passed[0]!r}, and make the trainer again."
            ),
        )


@rule("completions can finish", needs=_has_completions)
def length(facts: Facts) -> Iterator[Finding]:
    sampling, groups = sampling_of(facts), groups_of(facts)
    if not (sampling and groups and groups.is_cut):
        return
    message = (
        f"max_completion_length={sampling.limit} cuts off {groups.unfinished:,} of "
        f"{counted(len(groups.completions), 'completion')} before they finish"
    )
    room, fix = _more_room(groups)
    severity: Severity = "warning"
    if sampling.masks_unfinished:
        harm = (
            "mask_truncated_completions=True leaves those out of the loss: they give no gradient."
        )
    elif groups.gains_from_room:
        harm = (
            f"Cut short, all completions of a prompt get the same reward from "
            f"{listed(x.name for x in groups.functions)}, so every advantage is zero. One ends "
            f"{quoted(groups.completions[0].text[-50:])}."
        )
    else:
        severity, harm = "note", "The reward functions see only how an answer begins."
    yield finding(severity, COMPLETIONS_CUT, message, harm, room, fix=fix)


def _more_room(groups: Groups) -> tuple[str | None, Edit]:
    longer = groups.with_more_room.completions if groups.with_more_room else ()
    lengths = [each.tokens for each in longer if each.finished]
    if 2 * len(lengths) < len(longer) or not longer:
        return None, Edit(
            "Raise max_completion_length, or see that the model writes its eos token."
        )
    return (
        f"With more room, {len(lengths)} of {len(longer)} finished, within "
        f"{counted(max(lengths), 'token')}.",
        Edit(f"Make the trainer again with max_completion_length={2 * max(lengths)}."),
    )
