"""A loss over sentence embeddings gets the columns, labels and negatives that it expects."""

import re
from collections.abc import Callable, Iterator

from trainlab.edits import settings
from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.objectives import EmbeddingTask, LossKind
from trainlab.finding import Finding
from trainlab.rules.accounting import failure_in
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, listed, percent, quoted

EMBEDDING_COLUMNS = Code("embedding-columns")
EMBEDDING_LABELS = Code("embedding-labels")
FALSE_NEGATIVES = Code("false-negatives")
NOTHING_TO_CONTRAST = Code("nothing-to-contrast")

_MANY, _WORTH_A_NOTE = 0.1, 0.02
_ROLES = ("anchor", "positive", "negative")
# A name is only a hint, so a column with none of these words keeps its place.
_WORDS = (
    {"anchor", "query", "question"},
    {"positive", "pos", "answer", "passage", "document", "context", "entailment"},
    {"negative", "neg", "contradiction"},
)
_NOT_TEXT = {"id", "ids", "idx", "index", "uuid", "qid", "pid"}
_RANGES: dict[LossKind, tuple[int, int]] = {
    "cosine": (-1, 1),
    "probability": (0, 1),
    "binary": (0, 1),
}


def _tasks(facts: Facts, *kinds: LossKind) -> list[EmbeddingTask]:
    tasks = facts.objective.embedding_tasks if facts.objective else ()
    return [task for task in tasks if not kinds or task.kind in kinds]


def _has(*kinds: LossKind) -> Callable[[Facts], object]:
    return lambda facts: _tasks(facts, *kinds)


def _words(column: str) -> list[str]:
    return re.findall("[a-z]+", column.lower())


def _role(column: str) -> int | None:
    """`negative_passage` is a negative, and `positive_question` a positive."""
    return max((x for x, words in enumerate(_WORDS) if words & set(_words(column))), default=None)


def _select(task: EmbeddingTask, inputs: list[str]) -> Edit:
    columns = [*inputs, *filter(None, [task.label])]
    if "[" in task.variable:  # the trainer has marked the rows of each of several datasets
        return Edit(f"Make the trainer again, with that dataset's select_columns({columns!r}).")
    return Edit(code=f"{task.variable} = {task.variable}.select_columns({columns!r})")


@rule(
    "the loss gets its columns in the order that their names suggest",
    needs=_has(),
    explains=failure_in("collating"),
)
def columns(facts: Facts) -> Iterator[Finding]:
    for task in _tasks(facts):
        ids = [x for x in task.inputs if _NOT_TEXT.intersection(_words(x)[-1:])]
        if stray := list(dict.fromkeys([*task.numeric, *ids])):
            fix = _select(task, [x for x in task.inputs if x not in stray])
            if task.label is None and task.kind not in ("in-batch", "triplet") and not ids:
                fix = Edit(f"If {stray[0]} is the label, rename it to 'label' or 'score'.")
            yield finding(
                "error" if task.numeric and facts.failures else "warning",
                EMBEDDING_COLUMNS,
                f"{task.loss} gets the column {listed(map(quoted, stray))} as a text to embed",
                "Every column that is not named label or score is an input, in this order: "
                f"{listed(task.inputs, 8)}.",
                fix=fix,
            )
        elif task.kind in ("in-batch", "triplet"):
            yield from _misordered(task)


def _misordered(task: EmbeddingTask) -> Iterator[Finding]:
    roles = {name: role for name in task.inputs if (role := _role(name)) is not None}
    if len(roles) < len(task.inputs):
        wrong = [name for name in task.inputs[:2] if roles.get(name) == 2]
        ordered = sorted(task.inputs, key=lambda name: roles.get(name) == 2)
    else:
        ordered = sorted(task.inputs, key=roles.__getitem__)
        wrong = [name for name, due in zip(task.inputs, ordered, strict=True) if name != due]
    if wrong and list(task.inputs) != ordered and not (task.symmetric and len(task.inputs) == 2):
        taken = (f"{quoted(x)} as the {_ROLES[min(task.inputs.index(x), 2)]}" for x in wrong)
        yield finding(
            "warning",
            EMBEDDING_COLUMNS,
            f"the columns seem to be in the wrong order: {task.loss} takes {listed(taken)}",
            "It goes by their order and ignores their names: anchor, positive, then negatives.",
            fix=_select(task, ordered),
        )


@rule(
    "the labels are what the embedding loss expects",
    needs=lambda facts: any(x.label_counts and x.kind != "other" for x in _tasks(facts)),
)
def labels(facts: Facts) -> Iterator[Finding]:
    for task in _tasks(facts):
        if task.label_counts and (fault := _bad_labels(task)):
            message, harm, advice = fault
            yield finding("warning", EMBEDDING_LABELS, message, harm, fix=Edit(advice))


def _bad_labels(task: EmbeddingTask) -> tuple[str, str, str] | None:
    counts, column = task.label_counts, f"the column {quoted(str(task.label))}"
    low, high, total = min(counts), max(counts), sum(counts.values())
    if task.kind == "in-batch" and set(counts) in ({0, 1}, {-1, 1}):
        return (
            f"{task.loss} ignores {column}, and trains every pair as a positive",
            f"{counts[low]:,} of {counted(total, 'pair')} are labelled {low:g}, and are pulled "
            "together too.",
            "Keep only the positive pairs, or use a loss that reads labels, such as CoSENTLoss.",
        )
    if task.kind in _RANGES:
        least, most = _RANGES[task.kind]
        is_binary = task.kind == "binary"
        bad = [
            x
            for x in counts
            if (x not in (0, 1) if is_binary else not least - 1e-3 <= x <= most + 1e-3)
        ]
        if bad:
            expected = "of 0 or 1" if is_binary else f"from {least} to {most}"
            return (
                f"{task.loss} expects labels {expected}, and {column} runs from {low:g} to "
                f"{high:g}",
                f"{sum(counts[x] for x in bad):,} of {counted(total, 'label')} are outside that "
                "range, where the loss cannot be met, or means something else.",
                f"Scale the labels to lie between 0 and 1: divide them by {high:g}."
                if task.kind == "cosine" and low >= 0
                else "Label a similar pair 1, and a dissimilar pair 0.",
            )
    if low == high and task.kind in (*_RANGES, "ranked", "by class"):
        return (
            f"every label in {column} is {low:g}, so {task.loss} has nothing to tell apart",
            "The loss is zero, or is least when all texts are embedded alike.",
            "Add pairs with other labels. For positives alone, use MultipleNegativesRankingLoss.",
        )
    return None


@rule(
    "no negative is a duplicate of a positive",
    needs=lambda facts: any(x.rows for x in _tasks(facts, "in-batch", "triplet")),
)
def duplicates(facts: Facts) -> Iterator[Finding]:
    for task in _tasks(facts, "in-batch", "triplet"):
        if task.rows and (share := task.own_negatives / task.rows) >= _WORTH_A_NOTE:
            yield finding(
                "warning" if share >= _MANY else "note",
                FALSE_NEGATIVES,
                f"the negative is a duplicate of the positive in {task.own_negatives:,} of "
                f"{counted(task.rows, 'row')} ({percent(share)})",
                f"{task.loss} is asked to rank a text above itself.",
                fix=Edit("Leave a row's positive out when you mine its negatives."),
            )
        if task.rows and (share := task.false_negatives / task.rows) >= _WORTH_A_NOTE:
            code = settings.set_arguments(facts, batch_sampler="no_duplicates")
            yield finding(
                "warning" if share >= _MANY else "note",
                FALSE_NEGATIVES,
                f"{task.false_negatives:,} of {counted(task.rows, 'row')} ({percent(share)}) meet "
                "a duplicate of a positive among their in-batch negatives",
                f"{task.loss} takes the other rows' texts in a batch of {task.batch_size} for "
                "wrong answers. Anchors or positives repeat, so right ones such as "
                f"{quoted(task.example)} are pushed away.",
                fix=Edit("Use BatchSamplers.NO_DUPLICATES.", code, safe=True),
            )


@rule("a batch holds something to contrast each row with", needs=_has("in-batch", "by class"))
def contrast(facts: Facts) -> Iterator[Finding]:
    for task in _tasks(facts):
        if task.kind == "in-batch" and task.batch_size == 1 and len(task.inputs) == 2:
            yield finding(
                "error",
                NOTHING_TO_CONTRAST,
                f"each batch has one row, so {task.loss} has no in-batch negatives",
                "The loss is zero and gives no gradient. Gradient accumulation adds no negatives.",
                fix=Edit(
                    "Raise per_device_train_batch_size. CachedMultipleNegativesRankingLoss fits a "
                    "large batch into little memory."
                ),
            )
        elif task.kind == "by class" and 2 * task.alone > task.rows:
            code = settings.set_arguments(facts, batch_sampler="group_by_label")
            yield finding(
                "warning",
                NOTHING_TO_CONTRAST,
                f"{task.alone:,} of {counted(task.rows, 'row')} have no other row with their label "
                f"in their batch of {task.batch_size}",
                f"{task.loss} finds its positives within the batch, so these anchors have none.",
                fix=Edit(
                    "Use BatchSamplers.GROUP_BY_LABEL, with two rows or more of each label.", code
                ),
            )
