"""The Data view: the splits side by side, what a length limit costs, and the rows behind both."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from markupsafe import Markup
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from trainlab.facts import Facts
from trainlab.facts.chat import ServedRow
from trainlab.facts.contents import Contents, SplitContents
from trainlab.facts.data import BatchText
from trainlab.views import batch, chart, served
from trainlab.views.templating import fill, hint, not_run
from trainlab.wording import field

_MOST_SPLITS, _MOST_CLASSES, _MOST_COLUMNS, _MOST_BINS = 4, 12, 10, 60
_DASHES = ("-", "--", ":", "-.")


class Selection(NamedTuple):
    """The rows behind one figure."""

    split: str
    rows: Sequence[int] | np.ndarray
    partners: Sequence[int] = ()  # for each, the training row that it equals


class Cut(NamedTuple):
    split: str
    rows: int
    of_rows: int
    share_of_tokens: float


def render(facts: Facts) -> Markup:
    if facts.contents is None:
        if facts.crash:
            return hint("After a crash only its cause is looked for. trainlab.lab reads the data.")
        if facts.data:
            return not_run("The reading of the rows")
        return hint("Pass trainer=, or data= and eval_data=, to see what the data says.")
    first_row = Markup().join(map(served.render, served_rows(facts)[:1]))
    return first_row + overview(facts) + lengths(facts.contents)


def served_rows(facts: Facts) -> tuple[ServedRow, ...]:
    return facts.chat.examples if facts.chat else ()


def overview(facts: Facts) -> Markup:
    assert facts.contents is not None
    splits = facts.contents.splits[:_MOST_SPLITS]
    classes = _classes(splits)
    return fill(
        "data",
        splits=splits,
        classes=classes[:_MOST_CLASSES],
        more_classes=len(classes[_MOST_CLASSES:]),
        class_names=dict(enumerate(next((x.class_names for x in facts.data if x.class_names), ()))),
        measured=list(dict.fromkeys(x.field for split in splits for x in split.values)),
        comparisons={each.split: each for each in facts.contents.comparisons},
        median=np.median,
    )


def longest(contents: Contents) -> int:
    """0 if there is no text."""
    return max((int(lengths.max()) for _, lengths in _lengths(contents)), default=0)


def lengths(contents: Contents, limit: int | None = None) -> Markup:
    splits, most = list(_lengths(contents)), longest(contents)
    if not splits or all(each.min() == most for _, each in splits):
        return Markup()
    edges = np.arange(0, most + 1 + (width := most // _MOST_BINS + 1), width) - 0.5

    def draw(figure: Figure) -> None:
        axes = figure.add_axes((0.075, 0.25, 0.915, 0.7))
        for (split, each), colour, dashes in zip(
            splits, (chart.BLUE, *chart.OTHERS), _DASHES, strict=False
        ):
            shares = np.histogram(each, edges)[0] / len(each)
            axes.stairs(shares, edges, color=colour, linestyle=dashes, label=f" {split.name}")
        if limit is not None and limit < most:
            axes.axvspan(limit + 0.5, edges[-1], color=chart.MUTED, alpha=0.2, linewidth=0)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
        axes.set(xlabel="tokens in a row", xlim=(edges[0], edges[-1]))
        axes.legend()

    picture = chart.svg(draw, height=1.7, label="the lengths of each split's rows")
    if limit is None:
        return picture
    cuts = [_cut(split.name, each, limit) for split, each in splits]
    return picture + fill("truncation", limit=limit, cuts=cuts)


def selections(contents: Contents) -> dict[str, Selection]:
    """By title. Those that show a fault come first."""
    found: dict[str, Selection] = {}
    for each in contents.comparisons:
        if each.pairs and not each.same_dataset:
            rows, partners = zip(*each.pairs, strict=True)
            found[f"{each.split}: also trained on"] = Selection(each.split, rows, partners)
    for split in contents.splits:
        if split.repeats.conflicting:
            conflicting = Selection(split.name, split.repeats.conflicting)
            found[f"{split.name}: one input, several labels"] = conflicting
    for split in contents.splits:
        found[f"{split.name}: all"] = Selection(split.name, split.read)
        for text in split.texts[:1]:
            order = np.argsort(-text.lengths, kind="stable")
            found[f"{split.name}: the longest first"] = Selection(split.name, split.read[order])
        if split.classes and (labels := split.classes.of_rows) is not None:
            for label in _classes([split])[:_MOST_CLASSES]:
                rows_of_class = Selection(split.name, split.read[labels == label])
                found[f"{split.name}: class {label}"] = rows_of_class
    return found


def rows(text: BatchText) -> Markup:
    """As text, as pictures, or else as a table of their first values."""
    if text.sequences or text.pictures:
        return batch.examples(text)
    arrays = [x for x in text.fields if x.values is not None and x.shape[:1] == (len(text.rows),)]
    tables = {field(x.name): np.reshape(x.values, (len(text.rows), -1)) for x in arrays}  # type: ignore[arg-type]
    return fill("values", split=text.split, rows=text.rows, tables=tables, most=_MOST_COLUMNS)


def partners_title(train: str) -> Markup:
    return Markup('<div class="tl-title">The same inputs in {}</div>').format(train)


def _classes(splits: Sequence[SplitContents]) -> list[int]:
    return sorted({label for split in splits if split.classes for label in split.classes.counts})


def _lengths(contents: Contents) -> Iterator[tuple[SplitContents, np.ndarray]]:
    """Of each split's first text."""
    splits = contents.splits[:_MOST_SPLITS]
    return ((split, text.lengths) for split in splits for text in split.texts[:1])


def _cut(split: str, lengths: np.ndarray, limit: int) -> Cut:
    lost = np.maximum(lengths - limit, 0)
    return Cut(split, int(np.count_nonzero(lost)), len(lengths), lost.sum() / (lengths.sum() or 1))
