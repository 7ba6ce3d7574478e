"""Facts in, findings out. A file holds the rules of one family, causes before consequences."""

from collections.abc import Container

from trainlab.facts import Facts
from trainlab.rules import (
    checkpoints,
    collation,
    columns,
    crashes,
    devices,
    eval_batches,
    eval_metrics,
    finite,
    gradients,
    indices,
    inputs,
    labels,
    layers,
    losses,
    optimizers,
    padding,
    targets,
    vocabulary,
)
from trainlab.rules.rule import Rule, View
from trainlab.rules.verdict import Attempt, Verdict, verdict_of

_FAMILIES = (
    devices,
    columns,
    collation,
    inputs,
    vocabulary,
    indices,
    labels,
    padding,
    targets,
    losses,
    layers,
    gradients,
    finite,
    optimizers,
    eval_batches,
    eval_metrics,
    checkpoints,
    crashes,
)
RULES: tuple[Rule, ...] = tuple(rule for family in _FAMILIES for rule in family.RULES)
VIEWS: dict[str, View | None] = {
    code: rule.view for rule in (*RULES, crashes.unexplained([])) for code in rule.codes
}


def judge(
    facts: Facts, ignore: Container[str] = (), attempt: Attempt = lambda check, apply: apply()
) -> Verdict:
    return verdict_of(RULES, facts, ignore, attempt)
