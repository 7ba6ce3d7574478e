"""The dataset, Trainer and collator hand the model the columns, shapes and types that it needs."""

import re
from collections.abc import Iterator

import numpy as np

from trainlab.facts import Facts
from trainlab.facts.data import Data
from trainlab.facts.trace import Array, DryRun, Failure
from trainlab.finding import Finding, Fix
from trainlab.fixes import data as data_fixes
from trainlab.fixes import settings
from trainlab.rules.phrases import batch_of, can_edit_data, failed_runs, for_each_split, raised, ran
from trainlab.rules.rule import finding, rule
from trainlab.wording import counted, listed, quoted

_STACKING_COLLATORS = ("default_data_collator", "default_collate", "DefaultDataCollator")
_LABEL_COLUMNS = ("labels", "label", "label_ids")
_UNEVEN = r"equal size|same (length|size)|sequence of length|inhomogeneous|not resizable|must match"


def _collates(facts: Facts) -> bool:
    return any(data.collator for data in facts.data) and bool(facts.dry_runs)


@rule(
    "Trainer keeps the columns that training needs",
    "labels-missing",
    "needed-column-dropped",
    "data-not-tokenized",
    view="Batch",
    needs=lambda facts: facts.loop == "trainer" and facts.dry_runs,
    crashes=True,
)
def columns(facts: Facts) -> Iterator[Finding]:
    for run, failure in list(failed_runs(facts))[:1]:
        data, arguments = facts.split(run.split), facts.model.arguments if facts.model else ()
        kept = [name for name in (run.raw[0] if run.raw else ()) if name not in data.dropped]
        texts = [name for name, array in data.dropped.items() if array.dtype == "str"]
        wanted = [
            x for x in data.dropped if failure.error == "KeyError" and failure.text == repr(x)
        ]
        if wanted:
            yield _needed_column(facts, failure, wanted[0])
        elif texts and "input_ids" in arguments and not set(kept) - set(_LABEL_COLUMNS):
            yield finding(
                "error",
                "data-not-tokenized",
                f"the {data.name} rows hold the text column {quoted(texts[0])} and no input_ids",
                "Trainer drops every column that the model's forward does not take, so no input "
                "is left. A collator that tokenizes needs remove_unused_columns=False.",
                fix=Fix(
                    for_each_split(
                        facts,
                        f"map(lambda rows: {facts.names.tokenizer}(rows[{texts[0]!r}], "
                        "truncation=True), batched=True)",
                    )
                ),
            )
        elif data.dropped and not kept:
            yield _needed_column(facts, failure, *data.dropped)
        elif _lacks_labels(facts, run, failure):
            yield _missing_labels(facts, data, run)


def _needed_column(facts: Facts, failure: Failure, *dropped: str) -> Finding:
    # Further on, the columns that this lets through may reach a model that refuses them.
    safe = failure.stage in ("reading rows", "collating") and failure.error == "KeyError"
    return finding(
        "error",
        "needed-column-dropped",
        f"Trainer drops {listed(map(quoted, dropped))}, which {failure.stage} needs",
        "It keeps only the columns that are named as arguments of the model's forward.",
        at=failure.line,
        fix=Fix(
            f"{facts.names.trainer}.args.remove_unused_columns = False",
            settings.set_arguments(remove_unused_columns=False) if safe else None,
        ),
    )


def _lacks_labels(facts: Facts, run: DryRun, failure: Failure) -> bool:
    training, model = facts.training, facts.model
    if not (training and model and run.training and run.batch) or run.trace.losses:
        return False
    if "labels" in run.batch or "labels" not in (*model.arguments, *training.label_names):
        return False
    if training.custom_loss:
        return failure.error == "KeyError" and "label" in failure.text
    return re.search(r"loss|label|decoder_input|scalar outputs", failure.text) is not None


def _missing_labels(facts: Facts, data: Data, run: DryRun) -> Finding:
    model, names = facts.model, facts.names
    assert model is not None
    passed_on = {k: v for k, v in run.batch.items() if k not in model.arguments}
    others = {**data.dropped, **passed_on}
    likely = [name for name, array in others.items() if _could_be_labels(array, model.classes)]
    evidence = f"The batch has {listed(run.batch)}."
    if data.dropped:
        evidence += f" Trainer dropped {listed(data.dropped, 6)}, which forward does not take."
    if likely and not model.generates:
        sure = len(likely) == 1 and can_edit_data(facts) and model.classes is not None
        fix = Fix(
            for_each_split(facts, f"rename_column({likely[0]!r}, 'labels')")
            if data.arrow
            else f"# Rename the key {likely[0]!r} to 'labels' in each row.",
            data_fixes.rename(likely[0], "labels") if sure else None,
        )
        message = f"the model gets no labels: they seem to be in the column {quoted(likely[0])}"
    else:
        message = "the model gets no labels, so it returns no loss"
        fix = Fix("# Rename the column of targets to 'labels', and make it numbers.")
        if model.causal and model.generates:
            collator = f"DataCollatorForLanguageModeling({names.tokenizer}, mlm=False)"
            fix = Fix(f"{names.trainer}.data_collator = {collator}  # copies input_ids to labels")
        elif model.generates:
            fix = Fix(f"{names.tokenizer}(texts, text_target=targets)  # makes the labels")
    return finding("error", "labels-missing", message, evidence, fix=fix)


def _could_be_labels(array: Array, classes: int | None) -> bool:
    values = array.values
    if values is None or not values.size:
        return array.dtype == "list"  # a ragged column: tags for each token
    if classes is None or classes == 1:
        return classes is None or array.is_float
    return bool(np.all((values == np.floor(values)) & (values >= -1) & (values < classes)))


@rule(
    "rows can be collated",
    "ragged-batch",
    "no-pad-token",
    "text-in-batch",
    view="Batch",
    needs=_collates,
    crashes=True,
)
def collating(facts: Facts) -> Iterator[Finding]:
    tokenizer, names = facts.tokenizer, facts.names
    for run, failure in list(failed_runs(facts))[:1]:
        data = facts.split(run.split)
        kept = {
            name: x for row in run.raw[:1] for name, x in row.items() if name not in data.dropped
        }
        ragged = [x for x in kept if len({row[x].shape for row in run.raw if x in row}) > 1]
        ragged = [name for name in ragged if kept[name].nbytes]
        texts = [name for name, array in kept.items() if array.dtype == "str"]
        if "padding token" in failure.text:
            in_config = failure.stage != "collating"
            code = f"{names.tokenizer}.pad_token = {names.tokenizer}.eos_token"
            repair = None
            if in_config:
                code = f"{names.model}.config.pad_token_id = {names.tokenizer}.pad_token_id"
                known = tokenizer is not None and tokenizer.pad_id is not None
                repair = (
                    settings.set_config(pad_token_id=tokenizer.pad_id)
                    if tokenizer and known
                    else None
                )
            yield finding(
                "error",
                "no-pad-token",
                "the model's config has no pad_token_id, so it cannot find the end of each row"
                if in_config
                else "the tokenizer has no pad token, and the collator pads",
                raised(failure),
                at=failure.line,
                fix=Fix(code, repair),
            )
        elif failure.stage != "collating":
            continue
        elif texts and re.search(
            r"'str'|\bstr\b|" + "|".join(f"`{re.escape(x)}`" for x in texts), failure.text
        ):
            labelled = [name for name in texts if name in _LABEL_COLUMNS]
            call = (
                f"class_encode_column({labelled[0]!r})" if labelled else f"remove_columns({texts})"
            )
            yield finding(
                "error",
                "text-in-batch",
                f"the column {quoted((labelled or texts)[0])} holds text, and {data.collator} can "
                "make tensors of numbers only",
                raised(failure),
                at=failure.line,
                fix=Fix(for_each_split(facts, call)),
            )
        elif ragged and re.search(_UNEVEN, failure.text):
            yield _ragged(facts, data, run, failure, ragged)


def _ragged(facts: Facts, data: Data, run: DryRun, failure: Failure, ragged: list[str]) -> Finding:
    stacks = data.collator in _STACKING_COLLATORS
    labels = [name for name in ragged if name in _LABEL_COLUMNS]
    named = [name for name in ragged if f"`{name}`" in failure.text]
    name = (named or (labels if labels and not stacks else ragged))[0]
    shapes = sorted({row[name].shape for row in run.raw if name in row})
    lengths = [shape[0] if len(shape) == 1 else shape for shape in (shapes[0], shapes[-1])]
    tokenizer, names = facts.tokenizer, facts.names
    fix = Fix("torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)  # in a collate_fn")
    if len(shapes[0]) > 2:
        fix = Fix("# Resize or crop every row to one shape, or pad them in a collate_fn.")
    elif "input_ids" in run.raw[0]:
        kind = "DataCollatorForSeq2Seq" if labels else "DataCollatorWithPadding"
        target = f"{names.trainer}.data_collator" if facts.loop == "trainer" else "collate_fn"
        replaceable = stacks or data.collator == "DataCollatorWithPadding"
        padded = set(ragged) <= {"input_ids", "attention_mask", "token_type_ids", "labels"}
        sure = replaceable and padded and tokenizer and tokenizer.pad and facts.loop == "trainer"
        fix = Fix(
            f"{target} = {kind}({names.tokenizer})", settings.set_collator(kind) if sure else None
        )
    column = data.columns.get(name)
    return finding(
        "error",
        "ragged-batch",
        f"{name} has rows of different lengths, and {data.collator} does not pad it",
        f"In a batch of {batch_of(run)} it runs from {lengths[0]} to {lengths[1]}.",
        "The first rows agree, as they do after padding=True in a batched map, which pads each "
        "chunk to its own longest row."
        if column and run is not facts.dry_runs[0] and run.split == facts.dry_runs[0].split
        else None,
        at=failure.line,
        fix=fix,
    )


@rule(
    "inputs have the axes and types that the model takes",
    "extra-batch-axis",
    "input-dtype",
    view="Batch",
    needs=ran,
    crashes=True,
)
def inputs(facts: Facts) -> Iterator[Finding]:
    for run, failure in list(failed_runs(facts))[:1]:
        if failure.stage != "the forward pass" or failure.mixes_devices:
            return
        doubled = [array for array in run.batch.values() if _has_extra_axis(array, run)]
        if doubled and facts.split(run.split).collator:
            array = doubled[0]
            yield finding(
                "error",
                "extra-batch-axis",
                f"{array.name} has the shape {array.shape}: each row brings a batch axis of its own",
                'A tokenizer or processor called with return_tensors="pt" on one example returns '
                f"{array.shape[1:]}, and the collator adds another axis.",
                at=failure.line,
                fix=Fix(
                    "{name: value.squeeze(0) for name, value in encoded.items()}  # in each row"
                ),
            )
        elif mistyped := _mistyped(failure):
            name, has, wants = mistyped
            yield finding(
                "error",
                "input-dtype",
                f"{name} is {has}, and {failure.module or failure.operation} takes {wants}",
                "NumPy and pandas make float64 by default." if has == "float64" else None,
                raised(failure),
                at=failure.line,
                fix=Fix(f"{name} = {name}.to(torch.{wants})"),
            )


def _has_extra_axis(array: Array, run: DryRun) -> bool:
    """Ids take two axes and pictures four. A single channel is no extra axis."""
    if array.shape[1:2] != (1,):
        return False
    usual = 2 if "int" in array.dtype and "label" not in array.name else 4
    as_called = run.trace.inputs.get(array.name, array)
    return len(as_called.shape) == usual + 1


def _mistyped(failure: Failure) -> tuple[str, str, str] | None:
    """The input's name, its dtype and the one that the layer wants."""
    weights = [x for x in failure.operands if x.root == "parameter"]
    given = [x for x in failure.operands if x.root == "batch" and not x.learned]
    if not (weights and given and re.search(r"type", failure.text)):
        return None
    wants = "int64" if str(failure.operation).startswith("embedding") else weights[0].array.dtype
    has = given[0].array.dtype
    return (given[0].label, has, wants) if has != wants else None


@rule(
    "the last, smaller batch runs",
    "last-batch-fails",
    view="Batch",
    needs=lambda facts: ran(facts) and any(data.batch_size for data in facts.data),
    crashes=True,
)
def last_batch(facts: Facts) -> Iterator[Finding]:
    for run, failure in failed_runs(facts):
        first = next(other for other in facts.dry_runs if other.split == run.split)
        data = facts.split(run.split)
        if len(run.rows) >= len(first.rows) or not all(
            other.trace.sound for other in facts.dry_runs if other is not run
        ):
            continue
        if any(lookup.bad for lookup in run.trace.lookups) or failure.stage == "reading rows":
            continue
        squeezes = [event for event in run.trace.squeezes if event not in first.trace.squeezes]
        cause, fix = raised(failure), Fix("x.view(x.size(0), -1)  # take the size from the batch")
        if squeezes:
            cause = f"squeeze() removes the batch axis too: {squeezes[0].detail}."
            fix = Fix("x.squeeze(-1)  # name the axis, or use x.flatten(1)")
        elif failure.operation == "batch_norm":
            cause = f"BatchNorm in {failure.module} cannot take statistics over a single example."
            fix = Fix("DataLoader(..., drop_last=True)")
            if facts.loop == "trainer":
                fix = Fix(f"{facts.names.trainer}.args.dataloader_drop_last = True")
        elif str(len(first.rows)) not in failure.text and len(run.rows) > 1:
            continue  # nothing ties the failure to the batch's size
        yield finding(
            "error",
            "last-batch-fails",
            f"the last {run.split} batch has only {counted(len(run.rows), 'row')}, and fails",
            f"{data.rows:,} rows do not divide into batches of {data.batch_size}.",
            cause,
            at=squeezes[0].line if squeezes else failure.line,
            fix=fix,
        )


RULES = (columns, collating, inputs, last_batch)
