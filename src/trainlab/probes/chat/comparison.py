"""Hold a sample of the training rows against what the model will be served."""

import collections
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.facts.chat import Aspect, Chat, Difference, Kind, Preparation, Tally
from trainlab.facts.data import IGNORED, Token
from trainlab.facts.setup import Model, Training
from trainlab.facts.trace import DryRun
from trainlab.probes.chat import answers, cuts, prompts, roles, sample, template
from trainlab.probes.chat.examples import served_row
from trainlab.probes.chat.rows import Row, Speller
from trainlab.probes.chat.turns import Format
from trainlab.probes.probe import Context, probe
from trainlab.probes.splits import Surveys

_ROWS, _ROWS_IF_SPARING = 48, 16
_MOST_CONVERSATIONS = 96  # a packed row may hold hundreds
_EXAMPLES = 3
_COMPARISONS: Mapping[Aspect, Callable[[Format, Row], list[Difference] | None]] = {
    "tokenizer": prompts.in_tokenizer,
    "start": prompts.in_start,
    "roles": roles.in_roles,
    "format": prompts.in_format,
    "prompt": prompts.in_prompt,
    "mask": answers.in_mask,
    "end": answers.in_end,
}


@probe(
    "chat",
    needs=("surveys", "model", "training"),
    check="the rows as they will be served",
    doing="Comparing the rows with what will be served",
    cost=3,
)
def compare_with_serving(
    context: Context, surveys: Surveys, model: Model | None, training: Training | None
) -> Chat | None:
    subject = context.subject
    survey = next((x for x in surveys.values() if x.split.training and x.runs), None)
    writer = next((x for x in (model, *model.inner) if x.generates), None) if model else None
    if survey is None or writer is None or subject.tokenizer is None or subject.model is None:
        return None
    if (fields := _fields_in(survey.runs[0], writer, training)) is None:
        return None
    with rehearsal(subject):
        stops = _stop_tokens(subject.model, subject.tokenizer, training)
        return _compare(context, survey.split, fields, stops)


def _fields_in(run: DryRun, model: Model, training: Training | None) -> sample.Fields | None:
    """None unless the batch's tokens are what the model learns to write."""
    losses = (x for x in run.trace.losses if x.function in ("cross_entropy", "nll_loss"))
    loss = next(losses, None)
    labels = loss.target_field if loss and loss.target_field in run.batch else "labels"
    ignored = loss.ignored if loss and loss.ignored is not None else IGNORED
    ids = next(iter(run.token_tables), "input_ids")
    if labels == ids and "labels" in run.batch:
        labels = "labels"
    if run.trace.failure or (
        labels not in run.batch and (training or not loss or not model.causal)
    ):
        return None
    if not model.causal:
        return sample.Fields(str(labels), str(labels), ignored, is_target=True)
    fits = (
        ids in run.batch
        and run.batch.get(str(labels), run.batch[ids]).shape == run.batch[ids].shape
    )
    return sample.Fields(ids, str(labels), ignored) if fits else None


def _stop_tokens(model: Any, tokenizer: Any, training: Training | None) -> tuple[int, ...]:
    """Those of `generate` after training. Empty if it stops on strings, which are not followed."""
    configs = (getattr(module, "generation_config", None) for module in model.modules())
    config = next(filter(None, configs), None)
    if getattr(config, "stop_strings", None):
        return ()
    own = getattr(config, "eos_token_id", None)
    aligned = tokenizer.eos_token_id if training and training.aligns_tokens else None
    ids = (aligned, *(own if isinstance(own, list | tuple) else [own]))
    return tuple(dict.fromkeys(int(id_) for id_ in ids if id_ is not None))


def _compare(
    context: Context, split: Split, fields: sample.Fields, stops: Sequence[int]
) -> Chat | None:
    subject = context.subject
    speller = Speller(subject.tokenizer)
    batches = sample.spread_batches(split, _ROWS_IF_SPARING if context.sparing else _ROWS)
    found = sample.collate(split, batches, fields, speller, stops)
    if not found.rows:
        return None
    rows = found.rows[:: -(-len(found.rows) // _MOST_CONVERSATIONS)]
    has_template = getattr(subject.tokenizer, "chat_template", None) and not fields.is_target
    learnt = template.learn(speller) if has_template else None
    if has_template and learnt is None:
        context.skip(
            "the chat format", "the chat template marks no answer in a conversation of texts"
        )
    preparation = subject.preparation()
    format_ = Format(speller, learnt, stops, rows, preparation or Preparation(), fields.is_target)

    def collate(numbers: list[int]) -> Sequence[Row]:
        return sample.collate(split, [(x,) for x in numbers], fields, speller, stops).rows

    lengths = cuts.stored_lengths(split.original, fields.ids, format_)
    is_cut = format_.form != "plain" and not format_.are_blocks
    compared, differences = _tally(format_)
    differing = {tally.row for tally in differences.values()}
    shown = sorted(rows, key=lambda row: row.number not in differing and not format_.lost_end(row))
    examples = (served_row(format_, split.name, row) for row in shown[: 2 * _EXAMPLES] if is_cut)
    end = format_.end
    return Chat(
        examples=tuple(itertools.islice(filter(None, examples), _EXAMPLES)),
        split=split.name,
        form=format_.form,
        whole=sum(map(len, batches)) == split.rows.count and len(rows) == len(found.rows),
        packed=found.packed or format_.are_blocks,
        markers=format_.markers if format_.form == "prompted" else (),
        stops={id_: speller.decode([id_]) for id_ in stops},
        end=None if end is None else Token(end, speller.decode([end])),
        end_tokens=format_.end_tokens,
        is_chat_model=format_.turn_end in stops,
        compared=compared,
        differences=differences,
        stored=found.stored,
        limit=format_.limit,
        preparation=preparation,
        cuts=cuts.measure(format_, split.original, lengths, collate) if is_cut else None,
    )


def _tally(format_: Format) -> tuple[dict[Aspect, int], dict[Kind, Tally]]:
    compared: dict[Aspect, int] = {}
    tallies: dict[Kind, Tally] = {}
    for aspect, compare in _COMPARISONS.items():
        results = [(row, x) for row in format_.rows if (x := compare(format_, row)) is not None]
        compared[aspect] = len(results)
        by_kind = collections.defaultdict(list)
        for row, differences in results:
            for difference in differences:
                by_kind[difference.kind].append((difference, row.number))
        for kind, found in by_kind.items():
            first = max(found, key=lambda pair: pair[0].inner)
            tallies[kind] = Tally(*first, len(found), len(results))
    return compared, tallies
