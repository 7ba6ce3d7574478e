"""Reward functions get and return what they should, and their rewards differ within a group."""

import math
from collections.abc import Iterator

from trainlab.edits import settings
from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import Groups, RewardFunction
from trainlab.facts.trace import Failure
from trainlab.finding import Finding, Severity
from trainlab.rules.objectives.completions import groups_of, sampling_of
from trainlab.rules.phrases import raised
from trainlab.rules.rule import Code, finding, rule
from trainlab.skipping import CannotCheck
from trainlab.wording import counted, listed, percent, quoted

AFTER = ("objectives.completions",)

REWARD_FUNCTION_INPUT = Code("reward-function-input")
REWARD_FUNCTION_OUTPUT = Code("reward-function-output")
REWARDS_DO_NOT_DIFFER = Code("rewards-do-not-differ")

_ENOUGH_GROUPS = 16
_DOUBT = 0.05


def _calls(facts: Facts) -> Groups | None:
    """The probe's calls of the reward functions, or else the call at which a real run failed."""
    groups = groups_of(facts) or (facts.crash.scoring if facts.crash else None)
    return groups if groups and groups.functions else None


def _failed_call(facts: Facts, _: Failure) -> object:
    return facts.crash and facts.crash.scoring


def _is_scored(facts: Facts) -> object:
    return (groups := groups_of(facts)) and groups.is_scored


@rule(
    "each reward function can read what it is given",
    needs=_calls,
    shown=_is_scored,
    explains=_failed_call,
)
def inputs(facts: Facts) -> Iterator[Finding]:
    if (groups := _calls(facts)) is None:
        return
    for function in groups.functions:
        crash = facts.crash.failure if facts.crash and not function.malformed else None
        if failure := function.failure or crash:
            problem, cause, fix = _misreading(facts, groups, function)
            message = f"the reward function {function.name} {problem}"
            at = failure.line or function.defined_at
            yield finding(
                "error", REWARD_FUNCTION_INPUT, message, cause, raised(failure), at=at, fix=fix
            )
        elif function.expects and function.is_constant:
            problem, cause, fix = _misreading(facts, groups, function)
            yield finding(
                "warning",
                REWARD_FUNCTION_INPUT,
                f"the reward function {function.name} {problem}",
                cause,
                f"It returns the same reward, {function.numbers[0]:g}, for all "
                f"{counted(len(function.numbers), 'completion')}, and others when it is given "
                f"{function.expects}.",
                at=function.defined_at,
                fix=fix,
            )


def _misreading(facts: Facts, groups: Groups, function: RewardFunction) -> tuple[str, str, Edit]:
    if function.expects == "strings":
        return (
            "takes each completion for a string, and gets a list of messages",
            "The prompts are conversational, so a completion is [{'role': ..., 'content': ...}].",
            Edit("Read the text as completion[0]['content']."),
        )
    if function.expects == "messages":
        return (
            "takes each completion for a list of messages, and gets a string",
            "The prompts are plain text, so the completions are too, and no chat template is used.",
            Edit("Use the completion as it is, or make each prompt a list of messages."),
        )
    if function.expects == "special tokens":
        return (
            "looks for special tokens, which are stripped from what it gets",
            "The trainer decodes completions with skip_special_tokens=True.",
            Edit("Decode completion_ids in the function, or add the tags as ordinary tokens."),
        )
    if function.expects == "all columns":
        return (
            "needs a column that remove_unused_columns=True drops",
            f"The trainer removes {listed(groups.dropped_columns)} before it scores.",
            Edit(code=settings.set_arguments(facts, remove_unused_columns=False), safe=True),
        )
    given = listed(("prompts", "completions", "completion_ids", *groups.columns), 12)
    call = f"The trainer calls it with keywords only: {given}, and some of its own."
    if function.lacks:
        advice = "Name each argument after a keyword or a column, and take the rest as **kwargs."
        return f"needs {listed(function.lacks)}, which it is not given", call, Edit(advice)
    advice = "Take **kwargs, and return a reward for any text that the model may write."
    form = (
        "a list of messages, with its text at [0]['content']" if groups.as_messages else "a string"
    )
    return "fails on the model's completions", f"{call} Each completion is {form}.", Edit(advice)


@rule(
    "each reward function returns a number for each completion",
    needs=_calls,
    shown=_is_scored,
    explains=_failed_call,
)
def outputs(facts: Facts) -> Iterator[Finding]:
    if (groups := _calls(facts)) is None:
        return
    for function in groups.functions:
        if fault := _bad_output(groups, function):
            severity, returned, harm = fault
            yield finding(
                severity,
                REWARD_FUNCTION_OUTPUT,
                f"the reward function {function.name} returns {returned}",
                harm,
                at=function.defined_at,
                fix=Edit(
                    "Return a list with one finite float for each completion, low for a bad one."
                ),
            )


def _bad_output(groups: Groups, function: RewardFunction) -> tuple[Severity, str, str] | None:
    if function.malformed:
        return "error", function.malformed, "The trainer needs a list of one number for each."
    among = f"of {counted(len(function.values), 'completion')}"
    if infinite := sum(map(math.isinf, function.numbers)):
        return "error", f"infinity for {infinite:,} {among}", "Their groups' advantages are NaN."
    has_nan = any(x is not None and math.isnan(x) for x in function.values)
    nothing = "NaN" if has_nan else "None"
    if function.declined and not function.numbers:
        return (
            "warning",
            f"{nothing} for every completion, with each of {counted(function.declined, 'row')}",
            "The trainer takes that for 'does not apply', so this function never adds to a reward.",
        )
    if _skips_single_answers(groups, function) and (has_nan or len(groups.functions) == 1):
        return (
            "warning",
            f"{nothing} for {len(function.values) - len(function.numbers):,} {among}",
            "The trainer takes that for 'does not apply', so a bad answer is not penalised.",
        )
    return None


def _skips_single_answers(groups: Groups, function: RewardFunction) -> bool:
    """Skipping all completions of a prompt is how a function says that it is for another task."""
    skipped = [x is None or math.isnan(x) for x in function.values]
    starts = range(0, len(skipped), groups.size)
    return any(len(set(skipped[start : start + groups.size])) > 1 for start in starts)


@rule("rewards differ within a group", needs=_is_scored)
def signal(facts: Facts) -> Iterator[Finding]:
    if (groups := groups_of(facts)) is None:
        return
    if groups.has_signal:
        yield from _idle_functions(groups)
        return
    prompts = counted(groups.count, "prompt")
    if groups.count < _ENOUGH_GROUPS and not groups.has_every_prompt:
        raise CannotCheck(f"they were equal for {prompts}, which is too few to tell")
    bound = percent(1 - _DOUBT ** (1 / groups.count))
    strength = f"By this sample, under {bound} of groups give a gradient, with 95% confidence."
    yield finding(
        "warning",
        REWARDS_DO_NOT_DIFFER,
        f"all {groups.size} completions of a prompt get the same reward, for each of {prompts} "
        "that were tried",
        f"Every advantage in such a group is zero, so it teaches nothing. {strength}",
        *_reasons(facts, groups),
        at=groups.functions[0].defined_at,
        fix=Edit(
            "Try the reward functions on a right answer. If they work, reward partial answers."
        ),
    )


def _reasons(facts: Facts, groups: Groups) -> Iterator[str]:
    texts, sampling = [each.text for each in groups.completions], sampling_of(facts)
    starts = range(0, len(texts), groups.size)
    is_repeated = all(len(set(texts[start : start + groups.size])) == 1 for start in starts)
    if is_repeated:
        yield "The completions of each prompt are identical: a higher temperature would vary them."
    for function in groups.functions[:4]:
        if function.weight == 0:
            yield f"{function.name} has the weight 0 in reward_weights."
        elif function.is_constant:
            yield f"{function.name} returns the constant {function.numbers[0]:g}."
        elif function.numbers and not is_repeated and len(groups.functions) == 1:
            yield f"{function.name} varies with the prompt, and not with the completion."
    if sampling and 2 * groups.unfinished > len(texts):
        limit = f"max_completion_length={sampling.limit}"
        yield f"{groups.unfinished:,} of {len(texts):,} were cut off at {limit}."
    yield f"One completion is {quoted(texts[0])}."


def _idle_functions(groups: Groups) -> Iterator[Finding]:
    if idle := [x.name for x in groups.functions if x.is_constant and not x.expects]:
        yield finding(
            "note",
            REWARDS_DO_NOT_DIFFER,
            f"{listed(idle)} gave one constant reward to all "
            f"{counted(len(groups.completions), 'completion')}",
            "The other reward functions carry the signal. That is usual for a goal that the "
            "model always reaches, or does not reach yet.",
        )
