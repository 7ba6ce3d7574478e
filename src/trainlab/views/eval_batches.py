"""The Eval batches view: examples in against predictions out, and what reaches the metric."""

from collections.abc import Mapping

from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.facts.evaluation import EvalBatch, Evaluation
from trainlab.views.templating import fill, hint

_MOST_BATCHES = 8


def picture(facts: Facts) -> Markup:
    if not facts.evaluations:
        return hint("Pass a Trainer that has an eval_dataset to follow its evaluation.")
    return batches(telling(facts))


def telling(facts: Facts) -> Evaluation:
    """The first evaluation that went wrong, or else the first."""
    wrong = (each for each in facts.evaluations if each.outcome != "fine")
    return next(wrong, facts.evaluations[0])


def batches(evaluation: Evaluation) -> Markup:
    return fill("eval_batches", evaluation=evaluation, shown=_shown(evaluation.batches))


def outcomes(by_size: Mapping[int, Evaluation | None], chosen: int) -> Markup:
    """The outcome at each batch size. None stands for a size that was not tried."""
    return fill("eval_outcomes", by_size=dict(sorted(by_size.items())), chosen=chosen)


def _shown(every: tuple[EvalBatch, ...]) -> list[EvalBatch]:
    """The first batches and the last two, and the first that does not join them."""
    if len(every) <= _MOST_BATCHES:
        return list(every)
    odd = [batch for batch in every if not batch.joins][:1]
    by_index = {batch.index: batch for batch in (*every[:4], *odd, *every[-2:])}
    return [by_index[index] for index in sorted(by_index)]
