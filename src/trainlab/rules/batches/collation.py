"""The collator can make one batch of tensors from the rows."""

from collections.abc import Iterator

from trainlab.edits import data as data_edits
from trainlab.edits import settings, tables
from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.containers import NotRows
from trainlab.facts.data import Data
from trainlab.facts.trace import DryRun, Failure
from trainlab.finding import Finding
from trainlab.rules.accounting import first_failure
from trainlab.rules.batches.columns import LABEL_COLUMNS
from trainlab.rules.measurements import BATCHES, FORWARD_PASS
from trainlab.rules.phrases import batch_of, failed_runs, raised
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, field, listed, quoted

AFTER = ("batches.columns",)

RAGGED_BATCH = Code("ragged-batch", view="Batch")
NO_PAD_TOKEN = Code("no-pad-token", view="Batch")
TEXT_IN_BATCH = Code("text-in-batch", view="Batch")
LISTS_IN_BATCH = Code("lists-in-batch", view="Batch")

_STACKING_COLLATORS = ("default_data_collator", "default_collate", "DefaultDataCollator")
_PADDED_COLUMNS = {"input_ids", "attention_mask", "token_type_ids", "labels"}


def _collates(facts: Facts) -> bool:
    return any(data.collator for data in facts.data) and bool(facts.dry_runs)


@rule(
    "the rows that were tried can be collated",
    needs=_collates,
    rests_on=BATCHES,
    explains=first_failure,
)
def collating(facts: Facts) -> Iterator[Finding]:
    for run, failure in list(failed_runs(facts))[:1]:
        data = facts.split(run.split)
        first_row = run.raw[0] if run.raw else {}
        kept = {name: array for name, array in first_row.items() if name not in data.dropped}
        ragged = [name for name in kept if kept[name].nbytes and len(_shapes_of(name, run)) > 1]
        texts = [name for name, array in kept.items() if array.dtype == "str"]
        blamed = failure.message.quoted.intersection(kept)
        if any(isinstance(x, NotRows) and x.split == run.split for x in facts.containers):
            return  # what the collator got are no rows
        if failure.is_about("no pad token"):
            yield _no_pad_token(facts, failure)
        elif failure.stage != "collating" or run.fails_on_missing:
            continue
        elif facts.objective and facts.objective.embedding_tasks:
            continue  # such a trainer's collator tokenizes, so its rows are meant to hold text
        elif texts and (failure.is_about("text") or blamed.intersection(texts)):
            yield _text_in_batch(facts, data, failure, texts)
        elif ragged and failure.is_about("uneven rows"):
            if blamed and blamed.isdisjoint(ragged):
                return  # the collator pads these, and fails on another column
            yield _ragged(facts, data, run, failure, ragged)


def _shapes_of(name: str, run: DryRun) -> list[tuple[int, ...]]:
    return sorted({row[name].shape for row in run.raw if name in row})


def _no_pad_token(facts: Facts, failure: Failure) -> Finding:
    tokenizer = facts.tokenizer
    message = "the model's config has no pad_token_id, so it cannot find the end of each row"
    if failure.stage == "collating":
        message = "the tokenizer has no pad token, and the collator pads"
    if tokenizer is None:
        fix = Edit("Give the tokenizer a pad_token, and set config.pad_token_id to its id.")
    elif tokenizer.pad_id is None:
        fix = Edit(code=tables.give_pad_token(facts))
    else:
        fix = Edit(code=settings.copy_pad_token(facts), safe=facts.transformer is not None)
    return finding("error", NO_PAD_TOKEN, message, raised(failure), at=failure.line, fix=fix)


def _text_in_batch(facts: Facts, data: Data, failure: Failure, texts: list[str]) -> Finding:
    labels = [name for name in texts if name in LABEL_COLUMNS]
    return finding(
        "error",
        TEXT_IN_BATCH,
        f"the column {quoted((labels or texts)[0])} holds text, and {data.collator} can make "
        "tensors of numbers only",
        raised(failure),
        at=failure.line,
        fix=data_edits.number_classes(facts, labels[0])
        if labels
        else data_edits.remove_columns(facts, texts),
    )


def _ragged(facts: Facts, data: Data, run: DryRun, failure: Failure, ragged: list[str]) -> Finding:
    stacks = data.collator in _STACKING_COLLATORS
    labels = [name for name in ragged if name in LABEL_COLUMNS]
    named = [name for name in ragged if name in failure.message.quoted]
    name = (named or (labels if labels and not stacks else ragged))[0]
    shapes = _shapes_of(name, run)
    lengths = [shape[0] if len(shape) == 1 else shape for shape in (shapes[0], shapes[-1])]
    fix = Edit("Pad the rows in a collate_fn, with torch.nn.utils.rnn.pad_sequence.")
    if len(shapes[0]) > 2:
        fix = Edit("Resize or crop every row to one shape, or pad them in a collate_fn.")
        if shapes[0][1:] == shapes[-1][1:]:
            fix = Edit('Open each picture with .convert("RGB"), so that all have 3 channels.')
    elif "input_ids" in run.raw[0]:
        fix = _padding_collator(facts, data, ragged)
    late = run is not facts.dry_runs[0] and run.split == facts.dry_runs[0].split
    return finding(
        "error",
        RAGGED_BATCH,
        f"{field(name)} has rows of different lengths, and {data.collator} does not pad it",
        f"In a batch of {batch_of(run)} it runs from {lengths[0]} to {lengths[1]}.",
        "The first rows agree, as they do after padding=True in a batched map, which pads each "
        "chunk to its own longest row."
        if late and name == "input_ids"
        else None,
        at=failure.line,
        fix=fix,
    )


def _padding_collator(facts: Facts, data: Data, ragged: list[str]) -> Edit:
    kind = "DataCollatorWithPadding"
    if any(name in LABEL_COLUMNS for name in ragged):
        classifies = facts.model and facts.model.classes
        kind = "DataCollatorForTokenClassification" if classifies else "DataCollatorForSeq2Seq"
    if others := [name for name in ragged if name not in _PADDED_COLUMNS]:
        return Edit(f"Pad {listed(others)} in a collator of your own: {kind} pads only the usual.")
    replaceable = data.collator in (*_STACKING_COLLATORS, "DataCollatorWithPadding")
    can_pad = facts.tokenizer is not None and facts.tokenizer.pad_id is not None
    return settings.set_collator(facts, kind, sure=replaceable and can_pad)


@rule(
    "the model takes each field in the form that the collator gives it",
    needs=_collates,
    rests_on=FORWARD_PASS,
    explains=first_failure,
)
def stacking(facts: Facts) -> Iterator[Finding]:
    for run, failure in list(failed_runs(facts))[:1]:
        for name, stored in run.raw[0].items() if run.raw and failure.is_about("list") else ():
            if stored.shape and f"{name}[0]" in run.batch:
                numeric = [key for key, array in run.raw[0].items() if array.is_numeric]
                yield finding(
                    "error",
                    LISTS_IN_BATCH,
                    f"{name} is a list of {counted(stored.shape[0], 'tensor')}, and not one tensor",
                    "The rows hold Python lists, which torch's collator takes apart by place.",
                    raised(failure),
                    at=failure.line,
                    fix=data_edits.read_as_tensors(facts, name, numeric),
                )
                return
