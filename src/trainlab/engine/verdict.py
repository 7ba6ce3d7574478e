"""Apply the rules to the facts: what fired, what passed, and what could not be told."""

import collections
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from trainlab.engine.registry import RULES
from trainlab.facts import Facts
from trainlab.facts.trace import Failure
from trainlab.finding import SEVERITIES, Finding
from trainlab.rules.consequences import without_consequences
from trainlab.rules.crashes.failures import KERNEL_RESTART_NEEDED, rule_for_unexplained
from trainlab.rules.rule import Rule
from trainlab.skipping import CannotCheck, Check, Skipped
from trainlab.wording import counted, listed

Attempt = Callable[[str, Callable[[], Any]], Any]  # runs a rule; None if that had a fault


class Verdict(NamedTuple):
    findings: list[Finding]
    checks: list[Check]
    skipped: list[Skipped]  # the checks that could not be made, one entry for each reason
    explains_crash: bool = False  # a rule has named the cause of `facts.crash`


class _Result(NamedTuple):
    rule: Rule
    check: Check
    findings: Sequence[Finding] = ()
    raised: bool = False  # the rule itself had a fault, which `attempt` has reported

    def accounts_for(self, facts: Facts, failure: Failure) -> bool:
        """The rule is asked about the failure, and about each dry run's failure that is alike."""
        if facts.crash and facts.crash.stopped_for:
            return any(found.code == facts.crash.stopped_for for found in self.findings)
        accounts = self.rule.explains
        if accounts is None or not any(found.severity == "error" for found in self.findings):
            return False
        return any(accounts(facts, x) for x in (failure, *filter(failure.is_like, facts.failures)))


def judge(
    facts: Facts, ignore: Container[str] = (), attempt: Attempt = lambda check, apply: apply()
) -> Verdict:
    results = [_attempted(rule, facts, attempt) for rule in RULES]
    crash = facts.crash.failure if facts.crash else None
    # One message for one error. After a crash, only that error is asked about.
    unexplained = [
        failure
        for failure in ([crash] if crash else facts.failures)
        if not any(result.accounts_for(facts, failure) for result in results)
    ]
    results.append(_attempted(rule_for_unexplained(unexplained), facts, attempt))

    def rank(result: _Result, found: Finding) -> tuple[int, bool, bool]:
        causes_crash = crash is not None and result.accounts_for(facts, crash)
        return SEVERITIES.index(found.severity), not causes_crash, result.rule.explains is None

    ranked = [(rank(result, x), x) for result in results for x in result.findings]
    findings = [x for _, x in sorted(ranked, key=lambda pair: pair[0]) if x.code not in ignore]
    findings = without_consequences(findings, findings)
    skipped = list(_by_reason(results))
    if crash:  # another fault must not pass for the cause
        unrelated = [
            found
            for result in results[:-1]
            if (unexplained or result.rule.explains) and not result.accounts_for(facts, crash)
            for found in result.findings
            if found.code != KERNEL_RESTART_NEEDED.name
        ]
        findings = [found for found in findings if found not in unrelated]
        if unrelated:
            reason = f"not the cause of this {crash.error}: see trainlab.check"
            skipped.append(Skipped(counted(len(unrelated), "other finding"), reason))
    checks = [result.check for result in results]
    return Verdict(findings, checks, skipped, crash is not None and not unexplained)


def _attempted(rule: Rule, facts: Facts, attempt: Attempt) -> _Result:
    result: _Result | None = attempt(rule.invariant, lambda: _result(rule, facts))
    return result or _Result(
        rule, Check(rule.invariant, "skipped", "a fault in trainlab"), raised=True
    )


def _result(rule: Rule, facts: Facts) -> _Result:
    applies, reason = rule.needs(facts), None
    try:
        if findings := list(rule.find(facts)) if applies else []:
            return _Result(rule, Check(rule.invariant, "fired"), findings)
    except CannotCheck as cannot:
        reason = str(cannot)
    if not rule.rests_on.possible(facts):
        return _Result(rule, Check(rule.invariant, "does not apply"))
    if reason := rule.rests_on.lacking(facts) or reason:
        return _Result(rule, Check(rule.invariant, "skipped", reason))
    passed = applies and rule.shown(facts)
    return _Result(rule, Check(rule.invariant, "passed" if passed else "does not apply"))


def _by_reason(results: Iterable[_Result]) -> Iterator[Skipped]:
    grouped: dict[str, list[Rule]] = collections.defaultdict(list)
    for result in results:
        if result.check.outcome == "skipped" and not result.raised:
            grouped[result.check.reason].append(result.rule)
    for reason, rules in grouped.items():
        subjects = listed(dict.fromkeys(rule.rests_on.name for rule in rules), 6)
        yield Skipped(subjects if len(rules) > 1 else f"whether {rules[0].invariant}", reason)
