"""A trial's statistical rules, on facts that are drawn from seeded noise."""

import math

import numpy as np
import pytest

from trainlab.engine.verdict import judge
from trainlab.facts import Facts
from trainlab.facts.learning import Chance
from trainlab.facts.trial import Comparison, Descent, LabelTest, Overfit, Sweep, Trial

SEEDS = range(40)
START = math.log(3)


def descent(draw, rate, end, steps=32, pace=0.85, leap=0.0, chance=None):
    """From chance to `end`, with the noise of dropout."""
    losses = end + (START - end) * pace ** np.arange(steps)
    losses[2] += leap
    return Descent(rate, tuple(losses * draw.normal(1, 0.03, steps)), chance)


def sweep(draw, theirs):
    """Rates of 1e-3 to 0.1 work. From 10 on the loss leaps, and falls back part of the way."""
    ends = {1e-8: START, 1e-4: 1.09, 1e-3: 0.8, 1e-2: 0.1, 0.1: 0.2, 1.0: 1.2, 10.0: 0.6}
    runs = {x: descent(draw, x, end, leap=2.0 * (x > 1)) for x, end in ends.items()}
    longer = descent(draw, theirs, ends[theirs], 128, leap=2.0 * (theirs > 1))
    return {"sweep": Sweep(theirs, 4, descent(draw, 0.0, START), tuple(runs.values()), longer)}


def overfit(draw, end, pace):
    chance = Chance(START, START, 3)
    return {"overfit": Overfit(descent(draw, 1e-2, end, 300, pace, chance=chance))}


def labels(draw, unseen, evaluation=None):
    """The arguments are the true gaps, in standard errors."""

    def comparison(gap):
        return Comparison(1200, 12, START - 0.02 * draw.normal(gap), START, 0.02)

    on_eval = None if evaluation is None else comparison(evaluation)
    return {"labels": LabelTest("y", (comparison(unseen),), comparison(30), on_eval, saw_all=True)}


CASES = {
    "the fastest rate": (sweep, [1e-2], None),
    "a slow rate": (sweep, [1e-4], None),
    "a fast rate": (sweep, [0.1], None),
    "a rate too low": (sweep, [1e-8], "rate-below-working-range"),
    "a rate too high": (sweep, [1.0], "rate-above-working-range"),
    "a rate that wrecks the model": (sweep, [10.0], "rate-above-working-range"),
    "a batch that is fitted": (overfit, [0.0, 0.9], None),
    "a batch with a floor": (overfit, [0.5, 0.9], None),
    "a slow fit": (overfit, [0.0, 0.9993], None),
    "no fit": (overfit, [START, 0.9], "cannot-overfit-one-batch"),
    "noisy labels": (labels, [5], None),
    "unrelated labels": (labels, [0], "labels-no-better-than-shuffled"),
    "harder eval data": (labels, [20, 8], None),
    "other eval labels": (labels, [20, 0], "eval-labels-disagree"),
}


@pytest.mark.parametrize("name", CASES)
def test_no_seed_raises_a_false_alarm_and_most_find_the_fault(name):
    build, arguments, code = CASES[name]
    trials = (Trial(**build(np.random.default_rng(seed), *arguments)) for seed in SEEDS)
    found = [each.code for trial in trials for each in judge(Facts(trial=trial)).findings]
    assert set(found) <= {code}
    assert code is None or len(found) >= 0.8 * len(SEEDS)


def test_a_rate_that_wrecks_the_model_is_outside_the_range():
    for seed in SEEDS:
        assert max(sweep(np.random.default_rng(seed), 1e-2)["sweep"].working) == 0.1
