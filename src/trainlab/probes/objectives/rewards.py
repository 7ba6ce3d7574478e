"""Call a reward function as the trainer does and, if that goes wrong, as it may expect."""

import copy
import dataclasses
import inspect
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from trainlab.adapters.objectives import Generated, Reward
from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.facts.objectives import CallForm, RewardFunction
from trainlab.inspection.blocks import is_plain_arrow
from trainlab.probes.probe import Context
from trainlab.skipping import CannotCheck
from trainlab.source import definition_of
from trainlab.tracing.failures import failure_from
from trainlab.wording import counted


def dropped_columns(split: Split, rows: Sequence[int], generated: Generated) -> dict[str, Any]:
    """These rows' values, in the columns that the trainer removes before it scores."""
    if split.kept_columns is None or not is_plain_arrow(split.original):
        return {}
    given = {*split.kept_columns, *generated.keywords}
    return {name: x for name, x in split.original[list(rows)].items() if name not in given}


class Call:
    """One batch of completions, to be scored."""

    def __init__(self, context: Context, generated: Generated, dropped: Mapping[str, Any]) -> None:
        self._context, self._generated, self._dropped = context, generated, dropped
        self._keywords = generated.keywords
        self.as_messages = not isinstance(self._keywords["completions"][0], str)

    def score(self, reward: Reward) -> RewardFunction:
        """It has no values and no fault if the sandbox cannot run it."""
        unscored = RewardFunction(reward.name, reward.weight, definition_of(reward.original))
        check = f"the reward function {reward.name}"
        return self._context.attempt(check, self._diagnosed, reward, unscored) or unscored

    def _diagnosed(self, reward: Reward, unscored: RewardFunction) -> RewardFunction:
        found = self._called(reward, unscored, {})
        if isinstance(reward.original, nn.Module) or not (found.failure or found.is_constant):
            return found
        for form, changes in self._other_forms():
            other = self._called(reward, unscored, changes)
            if other.numbers and (found.failure or _is_better(other, found, form)):
                return dataclasses.replace(found, expects=form)
        return dataclasses.replace(found, lacks=_missing(reward.original, self._keywords))

    def _called(
        self, reward: Reward, unscored: RewardFunction, changes: Mapping[str, Any]
    ) -> RewardFunction:
        # A function may write into its lists, and the next call needs them as they were.
        keywords = {
            name: copy.deepcopy(value) if name in ("prompts", "completions") else value
            for name, value in {**self._keywords, **changes}.items()
        }
        with rehearsal(self._context.subject):
            try:
                returned = reward.function(**keywords)
                returned = list(returned) if isinstance(returned, Iterator) else returned
            except CannotCheck:
                raise
            except Exception as error:  # noqa: BLE001  It becomes a finding.
                failure = failure_from(error, "the forward pass")
                if failure.out_of_memory:
                    raise CannotCheck("it ran out of memory") from None
                return dataclasses.replace(unscored, failure=failure)
            return _with_values(unscored, returned, len(keywords["completions"]))

    def _other_forms(self) -> Iterator[tuple[CallForm, Mapping[str, Any]]]:
        completions = self._keywords["completions"]
        if self._dropped:
            yield "all columns", self._dropped
        if self.as_messages:
            texts = [turns[-1].get("content") or "" for turns in completions]
            yield "strings", {"completions": texts}
        else:
            texts = completions
            yield "messages", {"completions": _as_messages(texts)}
        whole = [completion.text for completion in self._generated.completions]
        if whole != texts:
            yield (
                "special tokens",
                {"completions": _as_messages(whole) if self.as_messages else whole},
            )


def _is_better(other: RewardFunction, constant: RewardFunction, form: CallForm) -> bool:
    """Any function that counts characters notices special tokens, so they must raise a reward."""
    if form == "special tokens":
        return max(other.numbers) > constant.numbers[0]
    return form != "messages" and set(other.numbers) != set(constant.numbers)


def _as_messages(texts: Sequence[str]) -> list[list[dict[str, str]]]:
    return [[{"role": "assistant", "content": text}] for text in texts]


def _with_values(unscored: RewardFunction, returned: Any, wanted: int) -> RewardFunction:
    try:
        values = tuple(map(_number, returned))
    except (TypeError, ValueError, RuntimeError):
        return dataclasses.replace(unscored, malformed=reprlib.repr(returned))
    if len(values) != wanted:
        malformed = f"{counted(len(values), 'reward')} for {counted(wanted, 'completion')}"
        return dataclasses.replace(unscored, malformed=malformed)
    return dataclasses.replace(unscored, values=values)


def _number(value: Any) -> float | None:
    if isinstance(value, str):  # `float` would take "1.0", and the trainer does not
        raise TypeError(value)
    return None if value is None else float(value)


def _missing(function: Any, keywords: Mapping[str, object]) -> tuple[str, ...]:
    parameters = inspect.signature(function).parameters.values()
    named = (x for x in parameters if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
    return tuple(x.name for x in named if x.default is x.empty and x.name not in keywords)
