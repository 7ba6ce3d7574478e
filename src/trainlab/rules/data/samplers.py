"""A weighted sampler can draw any row."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.data import Data
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted

SAMPLER_WEIGHTS = Code("sampler-weights-not-per-row")

_FEW = 0.1  # of the rows. More may be a training split that is the first part of its dataset


def _weighted(facts: Facts) -> list[tuple[Data, int, int]]:
    return [(x, x.sampler_weights, x.rows) for x in facts.data if x.sampler_weights and x.rows]


@rule(
    "a weighted sampler has a weight for each row",
    needs=_weighted,
    shown=lambda facts: all(weights == rows for _, weights, rows in _weighted(facts)),
)
def weights_per_row(facts: Facts) -> Iterator[Finding]:
    for data, weights, rows in _weighted(facts):
        if weights <= _FEW * rows:
            yield finding(
                "error",
                SAMPLER_WEIGHTS,
                f"the WeightedRandomSampler has {counted(weights, 'weight')} for "
                f"{counted(rows, f'{data.name} row')}",
                "It takes a weight for each row, and not for each class. Every batch is drawn "
                f"from the first {counted(weights, 'row')}.",
                fix=Edit("Give each row the weight of its class: class_weights[labels]."),
            )
