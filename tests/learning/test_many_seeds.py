"""The rules on a watched run's course, on facts that are drawn from seeded noise."""

import math

import numpy as np
import pytest

from trainlab.engine.verdict import judge
from trainlab.facts import Facts
from trainlab.facts.checkpoints import Curve
from trainlab.facts.learning import Chance, Learning, Predictions, Units, Update

SEEDS = range(40)
STEPS, ROWS = np.arange(1, 301), 400
LEVEL = math.log(4)
CHANCE = Chance(LEVEL, LEVEL, 4)


def run(draw, end=LEVEL, skill=0.0, share=3e-3, idle=0.2, evaluates=False):
    """The loss goes from chance to `end`, and `skill` is the true kappa of the answers."""
    losses = np.linspace(LEVEL, end, len(STEPS)) * draw.normal(1, 0.05, len(STEPS))
    error = 1 / math.sqrt(3 * ROWS)

    def predictions():
        loss = end * draw.normal(1, 0.003)
        return Predictions(len(STEPS), ROWS, loss, CHANCE, draw.normal(skill, error), error)

    updates = (
        Update(f"net.{layer}.weight", share * draw.lognormal(0, 0.3), step, 1e-3, 0.1)
        for step in (1, 10, 100, 300)
        for layer in range(3)
    )
    return Learning(
        CHANCE,
        tuple(updates),
        Curve("loss", STEPS, losses),
        latest=predictions(),
        evaluations=(predictions(),) * evaluates,
        latest_units=(Units("net.0", "ReLU", 64, draw.binomial(64, idle) / 64, len(STEPS)),),
        finished=True,
    )


CASES = {
    "healthy": ({"end": 0.3, "skill": 0.8, "evaluates": True}, None),
    "noisy labels": ({"end": 1.3, "skill": 0.15, "evaluates": True}, None),
    "slow": ({"end": 1.33, "skill": 0.1, "share": 1e-4}, None),
    "large steps that learn": ({"end": 0.3, "skill": 0.8, "share": 0.2}, None),
    "sparse units": ({"end": 0.3, "skill": 0.8, "idle": 0.95}, None),
    "stuck": ({}, "loss-at-chance"),
    "stuck on held-out rows too": ({"evaluates": True}, "labels-unrelated"),
    "climbing": ({"end": 10.0}, "loss-diverges"),
    "large steps": ({"share": 1.0}, "updates-too-large"),
    "small steps": ({"share": 1e-6}, "updates-too-small"),
    "dead": ({"idle": 0.99}, "dead-units"),
}


@pytest.mark.parametrize("name", CASES)
def test_no_seed_raises_a_false_alarm_and_most_find_the_fault(name):
    changes, code = CASES[name]
    runs = (run(np.random.default_rng(seed), **changes) for seed in SEEDS)
    found = [each.code for learning in runs for each in judge(Facts(learning=learning)).findings]
    assert found.count(code) >= 0.9 * len(SEEDS) if code else found == []
