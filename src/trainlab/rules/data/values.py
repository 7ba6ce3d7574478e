"""Measurements reach the model on a scale that it can learn from, and alike in every split."""

from collections.abc import Iterator

import numpy as np

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.contents import SplitContents, Values
from trainlab.facts.trace import FirstLayer
from trainlab.finding import Finding
from trainlab.rules.data.phrases import LEAST_ROWS, pairs_of, rows_read, train_of
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import field

AFTER = ("data.classes",)

IMAGES_SCALED_TWICE = Code("images-scaled-twice", view="Data")
INPUTS_NOT_SCALED = Code("inputs-not-scaled", view="Data")
TARGET_NOT_SCALED = Code("target-not-scaled", view="Data")
SPLITS_PREPARED_DIFFERENTLY = Code("splits-prepared-differently", view="Data")

_NARROW = 0.025  # 1/255, over a standard deviation of 0.16 or more
_TWICE_SCALED = 0.004  # just over 1/255
_LARGE = 100
_LARGE_TARGET = 10_000
_STANDARDISE = Edit(
    "Standardise each column with the training rows' mean and standard deviation, in every split:"
    "\nmean, std = train.mean(axis=0), train.std(axis=0)"
    "\nx = (x - mean) / (std + (std < 1e-6))  # a constant column is only centred"
)


def _first_layers(facts: Facts) -> list[tuple[FirstLayer, Values | None]]:
    """Each with its field's values in the sampled rows, if those are what the layer gets."""
    train = train_of(facts)
    if not (train and facts.contents):
        return []
    values = {each.field: each for each in train.values}
    return [
        (layer, values.get(layer.field) if layer.is_unchanged else None)
        for layer in facts.contents.first_layers
        if not layer.is_normalising
    ]


def _pictures(facts: Facts) -> list[tuple[FirstLayer, Values | None]]:
    """Also those that are flattened on their way to the layer."""
    train = train_of(facts)
    fields = [each.field for each in train.values if each.is_picture] if train else []
    return [x for x in _first_layers(facts) if x[0].takes_pictures or x[0].field in fields]


@rule("the pictures are scaled once", needs=_pictures)
def pictures(facts: Facts) -> Iterator[Finding]:
    for layer, values in _pictures(facts):
        low, high = (values.low, values.high) if values else (layer.low, layer.high)
        width = values.widths.max() if values and values.is_picture else high - low
        reach = f"The pixels of {field(layer.field)} reach {layer.layer}"
        # Small powers, as of a spectrogram, have been neither centred nor brought under 1/255.
        if 0 < width <= _NARROW and not 0 <= low < _TWICE_SCALED < high < _NARROW:
            yield finding(
                "warning",
                IMAGES_SCALED_TWICE,
                f"the images in {field(layer.field)} seem to be divided by 255 twice",
                f"{reach} between {low:.4g} and {high:.4g}, and within a channel they differ by at "
                f"most {width:.2g}. Every picture is almost one even shade.",
                fix=Edit(
                    "Rescale once. ToTensor() and a float image are between 0 and 1 already: pass "
                    "do_rescale=False to an image processor, or remove the second / 255."
                ),
            )
        elif low > -5 and _LARGE < high < 255 * 7:
            yield finding(
                "note" if layer.is_normalised else "warning",
                INPUTS_NOT_SCALED,
                f"the images in {field(layer.field)} are not scaled: they run up to {high:.4g}",
                f"{reach} between {low:.4g} and {high:.4g}. Initial and pretrained weights are "
                "usually made for values near 1.",
                fix=Edit("Divide them by 255 first, and then normalise them, in every split."),
            )


def _tables(facts: Facts) -> list[tuple[FirstLayer, Values]]:
    taken = [layer for layer, _ in _pictures(facts)]
    return [(layer, x) for layer, x in _first_layers(facts) if x and layer not in taken]


@rule("no column of the input is far larger than 1", needs=_tables)
def columns(facts: Facts) -> Iterator[Finding]:
    train = train_of(facts)
    for layer, values in _tables(facts):
        sizes, name = values.sizes, field(layer.field)
        arrives = np.isin(np.arange(len(sizes)), layer.columns or range(len(sizes)))
        largest = int((sizes * arrives).argmax())
        smallest = int(np.where(arrives & (values.spreads > 0), sizes, np.inf).argmin())
        if not train or sizes[largest] < _LARGE:
            continue
        is_uneven = sizes[largest] > _LARGE * sizes[smallest]
        figures = (
            f"a mean of {values.means[largest]:.4g} and a spread of {values.spreads[largest]:.3g}"
        )
        yield finding(
            "note" if layer.is_normalised and not is_uneven else "warning",
            INPUTS_NOT_SCALED,
            f"the columns of {name} are on very different scales"
            if is_uneven
            else f"{name} is not scaled: its values run from {values.low:.4g} to {values.high:.4g}",
            f"In {rows_read(train, train.sampled)}, column {largest} has {figures}, and column "
            f"{smallest} a mean of {values.means[smallest]:.3g} and a spread of "
            f"{values.spreads[smallest]:.3g}."
            if is_uneven
            else f"In {rows_read(train, train.sampled)} the largest have {figures}.",
            f"They reach {layer.layer} as they are. Large values saturate what follows, and drown "
            "the small ones.",
            fix=_STANDARDISE,
        )


def _regression(facts: Facts) -> tuple[Values, float] | None:
    train = train_of(facts)
    loss = next((x.trace.loss for x in facts.training_runs if x.trace.loss is not None), None)
    return (train.target, loss) if train and train.target and loss is not None else None


@rule("the target is within reach of the model's outputs", needs=_regression)
def target(facts: Facts) -> Iterator[Finding]:
    if (found := _regression(facts)) is None:
        return
    values, loss = found
    size = float(values.sizes.max())
    squares = any(x.function == "mse_loss" for x in facts.training_runs[0].trace.losses)
    error = np.sqrt(abs(loss)) if squares else loss
    if size >= _LARGE_TARGET and error > size / 4:
        yield finding(
            "warning",
            TARGET_NOT_SCALED,
            f"the target, {field(values.field)}, is not scaled: it runs from {values.low:,.0f} to "
            f"{values.high:,.0f}",
            f"The first batch's loss is {loss:.3g}. The outputs begin near 0, and most of the run "
            "goes on growing the weights, or the loss overflows.",
            fix=Edit("Standardise the target, or take its log, and undo that on the predictions."),
        )


def _compared(facts: Facts) -> list[tuple[SplitContents, SplitContents]]:
    pairs = pairs_of(facts)
    return [(train, held) for train, held, _ in pairs if held.sampled >= LEAST_ROWS]


def _has_comparable_inputs(facts: Facts) -> bool:
    def measured(split: SplitContents) -> set[str]:
        started = (text for text in split.texts if text.first is not None)
        return {each.field for each in split.values} | {text.field for text in started}

    return all(measured(train) & measured(held) for train, held in _compared(facts))


@rule(
    "the held-out inputs are prepared as the training inputs are",
    needs=_compared,
    shown=_has_comparable_inputs,
)
def alike(facts: Facts) -> Iterator[Finding]:
    for train, held in _compared(facts):
        for name, difference in _differences(train, held):
            yield finding(
                "warning" if held.is_held_out else "note",
                SPLITS_PREPARED_DIFFERENTLY,
                f"{field(name)} seems to be prepared differently for {held.name} and {train.name}",
                difference,
                f"That is of {train.sampled:,} {train.name} rows and {held.sampled:,} {held.name} "
                "rows. The evaluation gives the model values unlike those it learns from.",
                fix=Edit(
                    "Prepare every split alike: the same tokenizer, the same scaling, and "
                    "normalisation with the training rows' statistics."
                ),
            )
            break


def _differences(train: SplitContents, held: SplitContents) -> Iterator[tuple[str, str]]:
    others = {each.field: each for each in (*held.values, held.target) if each}
    for own in filter(None, (*train.values, train.target)):
        if (other := others.get(own.field)) and _are_unlike(own, other):
            yield (
                own.field,
                f"In {train.name} it has {_figures(own)}. In {held.name} it has {_figures(other)}.",
            )
    for text, other_text in zip(train.texts, held.texts, strict=False):
        if None not in (text.first, other_text.first) and text.first != other_text.first:
            yield (
                text.field,
                f"Each {train.name} row starts with id {text.first}, and each {held.name} row with "
                f"id {other_text.first}, as if from another tokenizer.",
            )


def _are_unlike(train: Values, held: Values) -> bool:
    """A later part of a series may lie elsewhere, so only a far greater change counts there."""
    varies = (train.spreads > 0) & (held.spreads > 0) if _has_same_columns(train, held) else None
    if varies is None or not varies.any():
        return False
    ratios, shifts = _rescalings(train, held)[varies], _shifts(train, held)[varies]
    drifts = train.drifts or held.drifts
    ratio, shift = (1.8, 1) if train.is_picture else (30, 30) if drifts else (3, 3)
    return bool(((ratios >= np.log(ratio)) | (shifts >= shift)).mean() > 0.5)


def _rescalings(train: Values, held: Values) -> np.ndarray:
    """For each column, the size of the log of the ratio of spreads.

    Another scaling changes the range and the quartiles alike. It is zero where they disagree, as
    they do after added noise, for outliers, and for a column that is seldom set.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.log(held.spreads / train.spreads)
        widths = np.log(held.widths / train.widths)
        middles = np.log(np.ptp(held.quartiles, axis=0) / np.ptp(train.quartiles, axis=0))
        middles = np.where(np.isfinite(middles), middles, ratios)
        gaps = np.maximum(abs(widths - ratios), abs(middles - ratios))
        return np.where(gaps <= np.maximum(np.log(1.5), abs(ratios) / 2), abs(ratios), 0)


def _shifts(train: Values, held: Values) -> np.ndarray:
    """In training spreads. An outlier moves the mean, and not the median."""
    means, medians = abs(held.means - train.means), abs(held.quartiles[1] - train.quartiles[1])
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.minimum(means, 2 * medians) / train.spreads


def _has_same_columns(one: Values, other: Values) -> bool:
    return one.means.shape == other.means.shape


def _figures(values: Values) -> str:
    return (
        f"a mean of {values.means.mean():.3g}, a spread of {values.spreads.mean():.3g} and a range "
        f"from {values.low:.3g} to {values.high:.3g}"
    )
