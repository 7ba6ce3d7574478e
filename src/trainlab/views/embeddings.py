"""The Embeddings view: each table's rows against the ids that reach it."""

from collections.abc import Mapping, Sequence

from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator

from trainlab.facts import Facts
from trainlab.facts.data import Histogram, TableUse
from trainlab.views import chart
from trainlab.views.templating import fill, hint, visible
from trainlab.wording import counted

_MOST_TABLES = 40
_EDGE_IDS = 5  # on each side of the table's end
_FLOOR = 0.6  # of the logarithmic axis, so that a single use shows


def picture(facts: Facts) -> Markup:
    worst = next((use for use in facts.tables if is_overrun(use)), None)
    return tables(facts) + (bad_ids(worst) if worst else Markup())


def tables(facts: Facts) -> Markup:
    if not facts.tables:
        return hint(_lacking(facts))
    uses = sorted(facts.tables, key=lambda use: not is_overrun(use))
    return fill(
        "tables",
        uses=[(use, _verdict(use)) for use in uses[:_MOST_TABLES]],
        left_out=len(uses[_MOST_TABLES:]),
        several_splits=len({use.split for use in uses}) > 1,
        tied=facts.model.head.name if facts.model and facts.model.tied and facts.model.head else "",
    )


def bad_ids(use: TableUse) -> Markup:
    """The ids that have no row, or the lengths that are too long, with their text and count."""
    if not is_overrun(use):
        return Markup()
    counts: Mapping[int, int | None] = (
        use.offenders.uses if use.offenders else dict.fromkeys(use.bad)
    )
    commonest = sorted(counts.items(), key=lambda each: -(each[1] or 0))
    return fill("bad_ids", use=use, counts=commonest)


def histogram(use: TableUse, counts: Histogram) -> Markup:
    def draw(figure: Figure) -> None:
        _draw_range(figure.add_axes((0.075, 0.21, 0.58, 0.68)), use, counts)
        _draw_edge(figure.add_axes((0.72, 0.21, 0.27, 0.68)), use, counts)

    if not any(counts.counts):
        return Markup()
    label = f"How often each {_quantity(use)} occurs, against the end of {use.table}"
    return chart.svg(draw, height=2.1, label=label)


def is_overrun(use: TableUse) -> bool:
    return bool(use.bad or use.offenders)


def _verdict(use: TableUse) -> str:
    """Empty when everything fits."""
    if not is_overrun(use):
        return ""
    if use.kind == "position":
        rows = use.offenders.row_count if use.offenders else 0
        return f"{counted(rows, 'row')} too long" if rows else "too long"
    ids = tuple(use.offenders.uses) if use.offenders else use.bad
    return f"{counted(len(ids), 'id')} {'too large' if min(ids, default=0) >= 0 else 'with no row'}"


def _quantity(use: TableUse) -> str:
    return {"position": "row length", "token": "token id"}.get(use.kind, use.kind)


def _end(use: TableUse) -> int:
    """The first id, or the first length, that the table cannot serve."""
    return use.capacity + (use.kind == "position")


def _draw_range(axes: Axes, use: TableUse, histogram: Histogram) -> None:
    end, edges = _end(use), histogram.edges
    low, high = min(edges[0], 0), max(edges[-1], end)
    span = high - low
    fitting = [
        count if 0 <= start < end else 0
        for start, count in zip(edges, histogram.counts, strict=False)
    ]
    axes.stairs(fitting, edges, baseline=_FLOOR, fill=True, color=chart.BLUE, linewidth=0)
    for start, stop, count in zip(edges, edges[1:], histogram.counts, strict=False):
        if count and not 0 <= start < end:
            # A single id is far thinner than a pixel.
            width = max(stop - start, span / 90)
            left = start if start >= 0 else stop - width
            axes.fill_between([left, left + width], _FLOOR, count, color=chart.BAD, linewidth=0)
    axes.set_xlim(low - span / 50, high + span / 20)
    _frame(axes, end, histogram.counts)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set_xlabel(_quantity(use))
    axes.set_ylabel("rows" if use.kind == "position" else "uses", labelpad=2)
    axes.annotate(
        f"table ends: {counted(use.rows, 'row')}",
        (end, 1.04),
        xycoords=("data", "axes fraction"),
        ha="right" if end - low > span / 3 else "left",
    )


def _draw_edge(axes: Axes, use: TableUse, histogram: Histogram) -> None:
    end = _end(use)
    ids = range(max(0, end - _EDGE_IDS), end + _EDGE_IDS - 1)
    used = {each: count for each in ids if (count := histogram.near_edge.get(each))}
    colours = [chart.BLUE if each < end else chart.BAD for each in used]
    axes.bar(list(used), list(used.values()), color=colours)
    axes.set_xlim(ids[0] - 0.6, ids[-1] + 0.6)
    _frame(axes, end - 0.5, list(used.values()))
    named = next((each for each in used if each >= end), end)
    text = visible(use.texts[named])[:18] if named in use.texts else ""
    axes.set_xticks([ids[0], named], [f"{ids[0]:,}", f"{named:,}\n{text}".strip()])
    axes.set_title("the edge, one by one", pad=4)
    if not used:
        axes.text(0.28, 0.5, "unused", transform=axes.transAxes, ha="center", color=chart.MUTED)


def _frame(axes: Axes, end: float, counts: Sequence[int]) -> None:
    axes.set_ylim(_FLOOR, max([5, *counts]) * 2)
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(numticks=4))
    axes.yaxis.set_major_formatter(lambda count, _: _short(count))
    axes.yaxis.set_minor_locator(NullLocator())
    axes.axvspan(end, axes.get_xlim()[1], color=chart.BAD, alpha=0.1, linewidth=0)
    axes.axvline(end, color=chart.INK, linewidth=1, linestyle="--")


def _short(count: float) -> str:
    for suffix, scale in (("G", 1e9), ("M", 1e6), ("k", 1e3)):
        if count >= scale:
            return f"{count / scale:g}{suffix}"
    return f"{count:g}"


def _lacking(facts: Facts) -> str:
    if facts.model is None or not facts.data:
        return (
            "Pass trainer=, or model= and data=, to see each table against the ids that reach it."
        )
    if facts.failures:
        return "The dry run fails before any id reaches a table. Mend its finding first."
    return "This model looks up no id in any table."
