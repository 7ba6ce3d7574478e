"""The labels vary, mean the same in each split, and are mixed within the batches."""

import math
from collections.abc import Iterator

import numpy as np

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.contents import Classes, SplitContents
from trainlab.finding import Finding
from trainlab.rules.data.phrases import (
    LEAST_ROWS,
    RICH_BITS,
    inputs_of,
    pairs_of,
    rows_read,
    train_of,
)
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, field, listed, percent

AFTER = ("data.inputs",)

ONE_CLASS = Code("one-class", view="Data")
CLASS_MISSING = Code("class-missing", view="Data")
CLASSES_RENUMBERED = Code("classes-numbered-differently", view="Data")
SORTED_BY_CLASS = Code("sorted-by-class", view="Data")
CONFLICTING_LABELS = Code("conflicting-labels", view="Data")
CLASS_IMBALANCE = Code("class-imbalance", view="Data")

_UNLIKELY = 1e-4  # a chance under which a split is not taken for a random draw
_DOMINANT = 0.9
_TOLD_APART = 0.7  # of the held-out rows, by the nearest class mean
_STRATIFY = Edit("Shuffle the rows before they are split, or split them with stratify.")


def _classes_of(facts: Facts) -> tuple[SplitContents, Classes] | None:
    train = train_of(facts)
    return (train, train.classes) if train and train.classes and train.classes.counts else None


def _labelled_pairs(facts: Facts) -> list[tuple[SplitContents, Classes, SplitContents, Classes]]:
    return [
        (train, train.classes, held, held.classes)
        for train, held, _ in pairs_of(facts)
        if train.classes and held.classes and len(train.classes.counts) > 1 and held.classes.counts
    ]


def _stands_for_all(split: SplitContents) -> bool:
    """The rows that were read of a stream or an endless sampler are only its first."""
    return split.total is not None


def _has_target(facts: Facts) -> bool:
    train = train_of(facts)
    if not (train and (train.target or _classes_of(facts))) or _has_other_labels(facts):
        return False
    return not (_ranks_candidates(train, train.classes) if train.classes else _is_residual(facts))


def _is_residual(facts: Facts) -> bool:
    """The loss is taken on the terms of an equation, whose right side may well be a constant."""
    calls = (call for run in facts.training_runs[:1] for call in run.trace.losses)
    return any(call.target_field and call.scores_from in ("add", "sub") for call in calls)


def _has_other_labels(facts: Facts) -> bool:
    """From another loader, or from the step itself, as with sampled negatives or a GAN's fakes."""
    calls = [call for run in facts.training_runs[:1] for call in run.trace.losses]
    repeats_a_loss = len({call.function for call in calls}) < len(calls)
    makes_targets = repeats_a_loss and any(call.target_field is None for call in calls)
    return makes_targets or bool(facts.contents and facts.contents.has_other_training)


@rule("the training rows have more than one label", needs=_has_target)
def one_class(facts: Facts) -> Iterator[Finding]:
    if (train := train_of(facts)) is None:
        return
    classes, target = train.classes, train.target
    if classes and len(classes.counts) == 1:
        name, label, rows = classes.field, f"class {min(classes.counts)}", classes.rows
    elif target and target.low == target.high and np.prod(target.shape) == 1:
        name, label, rows = target.field, f"{target.low:g}", train.sampled
    else:
        return
    yield finding(
        "warning",
        ONE_CLASS,
        f"every label in {field(name)} is the same, {label}, in all {rows_read(train, rows)}",
        "The model learns to give that one answer whatever the input, and its loss falls to zero.",
        None if _stands_for_all(train) else "If later rows have other labels, shuffle them in.",
        fix=Edit(
            "Look at the line that makes the labels, such as a comparison of a number with a "
            "string, and at any slice taken from sorted rows."
        ),
    )


def _ranks_candidates(train: SplitContents, classes: Classes) -> bool:
    """Each row holds several candidates, and may well have the right one first."""
    counts = [values.shape[0] for values in train.values if values.shape and not values.is_picture]
    lists_them = classes.choices in counts or len(train.inputs) > 1
    return lists_them and classes.of_rows is not None and list(classes.counts) == [0]


@rule(
    "a class has the same number in each split",
    needs=_labelled_pairs,
    shown=lambda facts: all(each.agreement[0] >= _TOLD_APART for *_, each in pairs_of(facts)),
)
def numbering(facts: Facts) -> Iterator[Finding]:
    for train, held, comparison in pairs_of(facts):
        as_numbered, renumbered = comparison.agreement
        gain = renumbered - as_numbered
        if renumbered >= _TOLD_APART and gain >= max(0.25, 3 / np.sqrt(held.sampled)):
            pairs = (f"{own} is {train.name}'s {x}" for own, x in comparison.renumbered.items())
            yield finding(
                "warning",
                CLASSES_RENUMBERED,
                f"the classes seem to be numbered differently in {held.name} and in {train.name}",
                f"By their inputs, {held.name}'s label {listed(pairs)}.",
                f"The nearest class mean of {train.name} gives the label of {percent(as_numbered)} "
                f"of {rows_read(held, held.sampled)}, and of {percent(renumbered)} if renumbered.",
                fix=Edit(
                    "Make the mapping from names to numbers once, and use it for every split."
                ),
            )


def _whole_pairs(facts: Facts) -> list[tuple[SplitContents, Classes, SplitContents, Classes]]:
    """With no loss over classes, as in metric learning, new identities are rightly held out."""
    return [
        (train, taught, held, tested)
        for train, taught, held, tested in _labelled_pairs(facts)
        if _stands_for_all(train) and _stands_for_all(held) and tested.rows >= LEAST_ROWS / 2
        if taught.choices or taught.counts.keys() & tested.counts.keys()
        if not (_has_other_labels(facts) or _are_positions(taught, facts))
    ]


def _are_positions(classes: Classes, facts: Facts) -> bool:
    """The labels point into the text, as an answer's start does, and no weight belongs to one."""
    head = facts.model.last_linear if facts.model else None
    widths = {
        run.batch[name].shape[-1:]
        for run in facts.training_runs
        for name in run.token_tables.keys() & run.batch.keys()
    }
    return (classes.choices,) in widths and head is not None and head.rows != classes.choices


def _may_be_placeholders(tested: Classes, facts: Facts) -> bool:
    """A test set that has no labels is given 0 or -1 throughout, and no loss is taken on it."""
    is_scored = any(run.trace.losses for run in facts.dry_runs if not run.training)
    return len(tested.counts) == 1 and max(tested.counts) <= 0 and not is_scored


@rule(
    "each split has the classes of the other",
    needs=_whole_pairs,
    shown=lambda facts: all(x[1].counts.keys() == x[3].counts.keys() for x in _whole_pairs(facts)),
)
def missing(facts: Facts) -> Iterator[Finding]:
    for train, taught, held, tested in _whole_pairs(facts):
        is_unlabelled = _may_be_placeholders(tested, facts)
        for lacking, own, having, other, harm in (
            (train, taught, held, tested, "The model is scored on classes that it never learns."),
            (held, tested, train, taught, "The score says nothing about those rows."),
        ):
            absent = sorted(other.counts.keys() - own.counts.keys())
            share = sum(other.counts[each] for each in absent) / other.total
            is_sure = own.of_rows is not None and _is_unlikely(absent, share, own, other)
            if is_sure or (absent and lacking is train and own.rows == train.total):
                yield finding(
                    "warning" if is_sure and held.is_held_out and not is_unlabelled else "note",
                    CLASS_MISSING,
                    f"{'class' if len(absent) == 1 else 'classes'} {listed(absent)} "
                    f"{'is' if len(absent) == 1 else 'are'} missing from {lacking.name}",
                    f"None of {rows_read(lacking, own.rows)} has such a label, and "
                    f"{percent(share)} of those in {having.name} do.",
                    "A random split would do that less than once in 10,000." if is_sure else None,
                    f"That is no fault if the labels of {held.name} are only placeholders."
                    if is_unlabelled
                    else harm,
                    fix=_STRATIFY,
                )
                break


def _is_unlikely(absent: list[int], share: float, own: Classes, other: Classes) -> bool:
    """That a random split leaves these classes out, where any others could have been the ones."""
    choices = math.log(math.comb(len(other.counts), len(absent)))
    return own.rows * math.log(max(1 - share, 1e-9)) + choices < math.log(_UNLIKELY)


def _in_stored_order(facts: Facts) -> tuple[SplitContents, Classes] | None:
    found = _classes_of(facts)
    return found if found and found[0].batch_size and found[1].of_rows is not None else None


@rule("the batches mix the classes", needs=_in_stored_order)
def order(facts: Facts) -> Iterator[Finding]:
    train = train_of(facts)
    classes = train.classes if train else None
    if not (train and train.batch_size and classes and classes.of_rows is not None):
        return
    labels, kinds = classes.of_rows, len(classes.counts)
    runs = 1 + int((labels[1:] != labels[:-1]).sum())
    shares = np.array(list(classes.counts.values())) / classes.total
    expected = 1 + len(labels) * (1 - shares @ shares)
    batches_in_a_run = (train.total or len(labels)) / runs / train.batch_size
    # In time order a class lasts a while too, but it comes back.
    if kinds > 1 and runs == kinds and expected > 4 * runs and batches_in_a_run >= 1:
        loader = train.variable.removesuffix(".dataset")
        yield finding(
            "warning",
            SORTED_BY_CLASS,
            f"{train.name} is sorted by class, and is not shuffled",
            f"In {rows_read(train)} the label changes {counted(runs - 1, 'time')}. In a random "
            f"order it would about {expected - 1:,.0f} times.",
            f"Most batches of {train.batch_size:,} hold one class. The model leans to the last.",
            fix=Edit(
                f"Make {loader} with shuffle=True. Shuffle a stream's rows before they are read."
            ),
        )


def _has_one_label_each(facts: Facts) -> bool:
    found = _classes_of(facts)
    return bool(found and found[1].of_rows is not None and found[0].bits >= RICH_BITS)


@rule("no input that was read has two labels", needs=_has_one_label_each)
def conflicts(facts: Facts) -> Iterator[Finding]:
    train = train_of(facts)
    if train and (repeats := train.repeats).conflicting:
        share = repeats.conflicting_count / len(train.read)
        yield finding(
            "warning" if share >= 0.2 else "note",
            CONFLICTING_LABELS,
            f"{repeats.conflicting_count:,} of {rows_read(train)} ({percent(share)}) have the same "
            "input as a row with a different label",
            f"Rows {listed(repeats.conflicting[:2])} have identical {inputs_of(train)}. No model "
            "can get all such duplicates right, so the loss has a floor.",
            fix=Edit(
                "Look for a merge that repeated rows, or a truncation that cut what tells them "
                "apart. If a row truly has several labels, train with a multi-label loss."
            ),
        )


def _is_balanced(facts: Facts) -> bool:
    found = _classes_of(facts)
    if found is None:
        return False
    classes = found[1]
    is_evened_out = classes.drawn is not None and max(classes.drawn.values()) < _DOMINANT
    return is_evened_out or max(classes.counts.values()) < _DOMINANT * classes.total


@rule("no class has nine in ten of the labels", needs=_classes_of, shown=_is_balanced)
def imbalance(facts: Facts) -> Iterator[Finding]:
    if (found := _classes_of(facts)) is None:
        return
    train, classes = found
    label = max(classes.counts, key=classes.counts.__getitem__)
    share = classes.counts[label] / classes.total
    if share < 1 and not _is_balanced(facts) and classes.of_rows is not None:
        yield finding(
            "note",
            CLASS_IMBALANCE,
            f"class {label} has {percent(share)} of {rows_read(train, classes.rows)}",
            f"A model that always gives it has an accuracy of {percent(share)} on them.",
            fix=Edit(
                "Judge by F1 or by each class's recall, and consider weights for the classes."
            ),
        )
