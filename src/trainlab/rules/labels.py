"""The right labels count, in the right places, and padding is masked."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trainlab.facts import Facts
from trainlab.facts.data import IGNORED
from trainlab.facts.trace import DryRun, LossCall
from trainlab.finding import Finding, Fix
from trainlab.fixes import data as data_fixes
from trainlab.rules.phrases import batch_of, can_edit_data, ran
from trainlab.rules.rule import finding, rule
from trainlab.wording import counted, quoted, snippet

_ENOUGH_TARGETS = 8  # to tell a shift from a coincidence
_ENOUGH_TO_MASK = 100  # tokens, of which random masking is all but sure to choose one


class _Sequences(NamedTuple):
    """A batch whose loss has a target for each token."""

    run: DryRun
    call: LossCall | None  # None if the loss is fused, or not one of torch's
    field: str
    labels: np.ndarray
    ids: np.ndarray | None  # the inputs, if they line up with the labels
    mask: np.ndarray | None

    @property
    def counted(self) -> np.ndarray:
        ignored = self.call.ignored if self.call else IGNORED
        return (self.labels != ignored) & (self.labels != IGNORED)


def _grid(run: DryRun, field: str | None) -> np.ndarray | None:
    array = run.batch.get(field or "")
    return array.values if array and len(array.shape) == 2 and not array.is_float else None


def _token_field(run: DryRun) -> str:
    return next((x.field for x in run.trace.lookups if x.kind == "token" and x.field), "input_ids")


def _class_losses(run: DryRun) -> list[LossCall]:
    calls = (call for call in run.trace.losses if call.function in ("cross_entropy", "nll_loss"))
    return [call for call in calls if not call.target.is_float and call.target.values is not None]


def _sequences(facts: Facts) -> Iterator[_Sequences]:
    two_sided = bool(facts.model and facts.model.generates and not facts.model.causal)
    for run in facts.dry_runs:
        call = next(iter(_class_losses(run)), None)
        field = (call.target_field if call else None) or "labels"
        labels = _grid(run, field)
        if labels is None or run.trace.failure or run.trace.loss is None:
            continue
        ids, mask = (
            grid if grid is not None and grid.shape == labels.shape and not two_sided else None
            for grid in (_grid(run, _token_field(run)), _grid(run, "attention_mask"))
        )
        yield _Sequences(run, call, field, labels, ids, mask)


def _has_sequences(facts: Facts) -> bool:
    return next(_sequences(facts), None) is not None


@rule(
    "there is one label for each token",
    "labels-not-aligned",
    view="Batch",
    needs=lambda facts: ran(facts) and any(_class_losses(run) for run in facts.dry_runs),
    crashes=True,
)
def alignment(facts: Facts) -> Iterator[Finding]:
    if facts.model and facts.model.generates and not facts.model.causal:
        return
    for run in facts.dry_runs:
        field = _token_field(run)
        ids, call = _grid(run, field), next(iter(_class_losses(run)), None)
        labels = _grid(run, call.target_field if call else None)
        if ids is None or call is None or labels is None or ids.shape[1] < 3:
            continue
        scored = np.prod(call.scores.shape) // call.scores.shape[min(1, len(call.scores.shape) - 1)]
        if scored not in (ids.size, ids.size - len(ids)) or len(labels) != len(run.raw):
            continue
        for row, raw, collated in zip(run.rows, run.raw, labels, strict=True):
            tokens, tags = raw.get(field), raw.get(str(call.target_field))
            if not (tokens and tags and tags.values is not None and len(tags.shape) == 1):
                continue
            # A collator that aligns the labels itself does not leave them as they were stored.
            as_stored = any(
                np.array_equal(part, tags.values)
                for part in (collated[: tags.shape[0]], collated[-tags.shape[0] :])
            )
            if as_stored and len(tokens.shape) == 1 and tokens.shape != tags.shape:
                yield _misaligned(facts, run, row, tags.shape[0], tokens.shape[0])
                return


def _misaligned(facts: Facts, run: DryRun, row: int, labels: int, tokens: int) -> Finding:
    cause = "Tags are given per word, and the tokenizer adds special tokens and splits words."
    code = snippet("""
        owners = encoded.word_ids()
        labels = [-100 if word is None else tags[word] for word in owners]
    """)
    if facts.model and facts.model.generates:
        cause = "A decoder-only model reads prompt and answer as one sequence."
        code = "input_ids = prompt + answer\nlabels = [-100] * len(prompt) + answer"
    return finding(
        "error",
        "labels-not-aligned",
        f"the labels do not line up with the tokens: {run.split} row {row:,} has "
        f"{counted(labels, 'label')} for {counted(tokens, 'token')}",
        cause,
        None if run.trace.failure else "Padding makes the shapes agree, so nothing is raised.",
        fix=Fix(code),
    )


@rule(
    "each position is scored on the next token",
    "labels-shifted-twice",
    "labels-not-shifted",
    view="Batch",
    needs=_has_sequences,
)
def shift(facts: Facts) -> Iterator[Finding]:
    for run in facts.training_runs[:1]:
        field = "decoder_input_ids" if "decoder_input_ids" in run.batch else _token_field(run)
        ids = _grid(run, field)
        shifts = {_shift_of(call, ids): call for call in _class_losses(run) if ids is not None}
        left_to_right = field == "decoder_input_ids" or (facts.model and facts.model.causal)
        if 1 in shifts:
            return
        if 2 in shifts:
            yield finding(
                "error",
                "labels-shifted-twice",
                "the labels are shifted twice, so the model learns the token after the next one",
                "They are already one step ahead of the inputs in the data, and the loss shifts "
                "them again itself. The loss falls, and generated text skips every second token.",
                at=shifts[2].line,
                fix=Fix("labels = input_ids  # the model shifts them"),
            )
        elif 0 in shifts and left_to_right and "perm_mask" not in run.batch:
            yield finding(
                "error",
                "labels-not-shifted",
                f"each position is scored on the token that it reads from {field}, not the next",
                "The model learns to copy its input. The loss falls to zero and nothing is learned.",
                at=shifts[0].line,
                fix=Fix(
                    "# Leave decoder_input_ids out: the model shifts the labels to make them."
                    if field == "decoder_input_ids"
                    else "cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())"
                ),
            )


def _shift_of(call: LossCall, ids: np.ndarray | None) -> int | None:
    """How far ahead of each input position its target lies, if exactly one distance fits."""
    targets = call.target.values
    if ids is None or targets is None or targets.size not in (ids.size, ids.size - len(ids)):
        return None
    targets = targets.reshape(len(ids), -1)
    fitting = []
    for distance in (0, 1, 2):
        ahead = ids[:, distance:][:, : targets.shape[1]]
        wanted = targets[:, : ahead.shape[1]]
        scored = wanted != call.ignored
        if scored.sum() >= _ENOUGH_TARGETS and (ahead == wanted)[scored].mean() > 0.95:
            fitting.append(distance)
    return fitting[0] if len(fitting) == 1 else None


def nothing_counts(run: DryRun) -> bool:
    calls = _class_losses(run)
    return bool(calls) and all(np.all(call.target.values == call.ignored) for call in calls)


@rule("some labels count in the loss", "no-labels-counted", view="Batch", needs=_has_sequences)
def any_counted(facts: Facts) -> Iterator[Finding]:
    batches = [each for each in _sequences(facts) if each.run.training]
    empty = [
        each
        for each in batches
        if (nothing_counts(each.run) or not each.counted.any())
        and (each.labels.size >= _ENOUGH_TO_MASK or each.field in each.run.raw[0])
    ]
    if empty:
        everywhere = len(empty) == len(batches)
        yield finding(
            "error" if everywhere else "warning",
            "no-labels-counted",
            f"every label is -100 in a batch of {batch_of(empty[0].run)}, so its loss is "
            f"{empty[0].run.trace.loss:.3g} and teaches nothing",
            "This happens when truncation cuts off the answer, or when the marker that starts the "
            "answer is not found in the tokens.",
            fix=Fix("# Raise max_length, or check where the labels are set to -100."),
        )


@rule(
    "the end-of-sequence token is a target",
    "eos-never-a-target",
    view="Batch",
    needs=lambda facts: _has_sequences(facts) and facts.tokenizer and facts.tokenizer.eos,
)
def stop_token(facts: Facts) -> Iterator[Finding]:
    tokenizer = facts.tokenizer
    if tokenizer is None or tokenizer.pad_id != tokenizer.eos_id:
        return
    ends = taught = 0
    for each in _sequences(facts):
        if each.run.training and each.ids is not None and each.mask is not None:
            real = (each.ids == tokenizer.eos_id) & (each.mask == 1)
            ends += int((real[:, 1:] & each.counted[:, :-1]).sum())
            taught += int((each.labels == tokenizer.eos_id).sum())
    if ends and not taught and facts.model and facts.model.causal:
        name = facts.names.tokenizer
        yield finding(
            "warning",
            "eos-never-a-target",
            f"the eos token {quoted(str(tokenizer.eos))} is also the pad token, and every one is "
            "masked to -100",
            f"All {ends:,} real ends of text in the batches that ran are left out of the loss with "
            "the padding, so the model never learns to stop.",
            fix=Fix(
                f"{name}.pad_token = ...  # a token that the text never uses, such as unk_token"
            ),
        )


@rule("padding is left out of the loss", "padding-in-loss", view="Batch", needs=_has_sequences)
def padding_in_loss(facts: Facts) -> Iterator[Finding]:
    pad = facts.tokenizer.pad_id if facts.tokenizer else None
    for each in _sequences(facts):
        call, counts = each.call, each.counted
        if call is None or not call.reduced or call.target.values is None:
            continue
        over_tokens = (
            facts.tokenizer and max(call.scores.shape[1:], default=0) >= facts.tokenizer.base_size
        )
        trailing = np.cumprod(each.labels[:, ::-1] == pad, axis=1)[:, ::-1] == 1
        padding = trailing & bool(over_tokens) if each.mask is None else each.mask == 0
        wasted, scored = (
            int((padding & counts).sum()),
            int((call.target.values != call.ignored).sum()),
        )
        # One pad a row may stand for the end of text, and a shift may drop one target a row.
        if wasted <= len(each.labels) or scored < counts.sum() - len(each.labels):
            continue
        stored = each.field in each.run.raw[0] and can_edit_data(facts)
        distinct = facts.tokenizer and pad != facts.tokenizer.eos_id and over_tokens
        code = "labels = [-100 if keep == 0 else label for label, keep in zip(labels, mask)]"
        if distinct:
            code = f"labels = [-100 if id_ == {facts.names.tokenizer}.pad_token_id else id_ for id_ in labels]"
        yield finding(
            "warning",
            "padding-in-loss",
            f"padding counts in the loss: {wasted:,} of {int(counts.sum()):,} labels in a batch of "
            f"{batch_of(each.run)}",
            f"The labels are padded with a real id. The loss skips only {call.ignored}, so it "
            "measures in part how well the model predicts padding.",
            at=call.line,
            fix=Fix(
                code,
                data_fixes.ignore_label(each.field, pad)
                if stored and distinct and pad is not None
                else None,
            ),
        )
        return


@rule(
    "padding is hidden from attention",
    "padding-attended",
    view="Batch",
    needs=lambda facts: ran(facts) and facts.model and "attention_mask" in facts.model.arguments,
)
def attention(facts: Facts) -> Iterator[Finding]:
    model, tokenizer = facts.model, facts.tokenizer
    if not (model and tokenizer and tokenizer.masks) or tokenizer.pad_id in (
        None,
        tokenizer.eos_id,
    ):
        return
    for run in facts.dry_runs if facts.loop in ("trainer", "step") else ():
        ids, mask = _grid(run, _token_field(run)), _grid(run, "attention_mask")
        given = run.trace.inputs
        if ids is None or not given or not run.trace.sound or "position_ids" in given:
            continue
        pads = ids == tokenizer.pad_id
        # A causal model never looks right, so only padding on the left can reach it.
        at_edge = pads[:, 0] if model.causal else pads[:, 0] | pads[:, -1]
        passed = (
            "attention_mask" in given or f"[{model.arguments.index('attention_mask')}]" in given
        )
        unmasked = mask is not None and mask.shape == ids.shape and mask[pads].all()
        if at_edge.any() and pads.sum() > len(ids) / 2 and (not passed or unmasked):
            yield finding(
                "warning",
                "padding-attended",
                "the attention_mask is 1 on padding, so the model attends to it"
                if passed
                else "the model gets padded ids and no attention_mask, so it attends to the padding",
                f"A batch of {batch_of(run)} holds {counted(int(pads.sum()), 'pad token')}. A "
                "row's result changes with the length of the others in its batch.",
                fix=Fix(f"attention_mask=input_ids != {facts.names.tokenizer}.pad_token_id"),
            )
            return


RULES = (alignment, shift, any_counted, stop_token, padding_in_loss, attention)
