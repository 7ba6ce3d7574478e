"""A whole report as static HTML: the findings, and the pictures that facts alone allow."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.views import (
    batch,
    checkpoints,
    devices,
    embeddings,
    eval_batches,
    findings,
    gradients,
    memory,
)
from trainlab.views.curves import curves
from trainlab.views.templating import fill, stylesheet

if TYPE_CHECKING:
    from trainlab.report import Report

# Each view's picture, and the facts that it cannot do without.
_PICTURES: dict[str, tuple[Callable[[Facts], Markup], Callable[[Facts], object]]] = {
    "Embeddings": (embeddings.picture, lambda facts: facts.tables),
    "Devices": (devices.picture, lambda facts: facts.devices or devices.meeting(facts)),
    "Eval batches": (eval_batches.picture, lambda facts: facts.evaluations),
    "Checkpoints": (checkpoints.picture, lambda facts: facts.run or facts.noise),
    "Batch": (batch.picture, lambda facts: facts.dry_runs),
    "Gradients": (gradients.picture, gradients.traced),
}


def render(report: "Report", *, page: bool) -> str:
    """A whole document if `page`, and otherwise a fragment that brings its own style."""
    facts = report._facts
    fragment = fill(
        "report",
        style=stylesheet("views"),
        heading=findings.heading(facts, report._seconds, report._checks),
        cards=findings.cards(report.findings),
        coverage=findings.coverage(report.findings, report._checks, report.skipped),
        pictures=pictures(report),
    )
    return str(fill("page", fragment=fragment) if page else fragment)


def pictures(report: "Report") -> Markup:
    """The picture of each view that has a finding, and a run's curves."""
    facts = report._facts
    wanted = {report._views.get(finding.code) for finding in report.findings}
    if devices.meeting(facts):
        wanted.add("Devices")
    if facts.run and curves(facts.run):
        wanted.add("Checkpoints")
    drawn: dict[str, Markup] = {
        view: draw(facts)
        for view, (draw, needs) in _PICTURES.items()
        if view in wanted and needs(facts)
    }
    return fill("pictures", pictures={"Memory": memory.picture(facts), **drawn})
