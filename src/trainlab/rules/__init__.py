"""Facts in, findings out. A file holds the rules of one family, causes before consequences."""

from collections.abc import Callable, Container
from typing import Any, NamedTuple

from trainlab.facts import Facts
from trainlab.finding import SEVERITIES, Finding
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
    code: rule.view for rule in (*RULES, crashes.unexplained) for code in rule.codes
}


class Verdict(NamedTuple):
    findings: list[Finding]
    passed: list[str]  # the invariants that were tested and held


def judge(
    facts: Facts,
    ignore: Container[str] = (),
    attempt: Callable[..., Any] = lambda check, apply: apply(),
) -> Verdict:
    """`attempt` runs each rule, and returns None for one that failed."""
    ranked: list[tuple[int, bool, Finding]] = []
    passed = []

    def apply(rule: Rule) -> None:
        found = attempt(rule.invariant, lambda: list(rule.judge(facts)))
        if found is not None and all(finding.severity == "note" for finding in found):
            passed.append(rule.invariant)
        for finding in found or ():
            ranked.append((SEVERITIES.index(finding.severity), not rule.crashes, finding))

    for rule in RULES:
        if rule.needs(facts):
            apply(rule)
    # One message for one error: a failure that some rule accounts for is not told again.
    if crashes.unexplained.needs(facts) and (0, False) not in (rank[:2] for rank in ranked):
        apply(crashes.unexplained)
    ranked.sort(key=lambda rank: rank[:2])
    return Verdict([finding for *_, finding in ranked if finding.code not in ignore], passed)
