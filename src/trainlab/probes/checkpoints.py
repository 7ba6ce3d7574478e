"""Gather a run's history, checkpoints and arguments, and find the weights in memory among them."""

from dataclasses import replace
from pathlib import Path

from trainlab.adapters.subject import Subject
from trainlab.facts.checkpoints import Misfit, Run
from trainlab.probes.checkpoint_weights import (
    is_readable,
    layout_if_readable,
    matches_of,
    misfit_of,
    saving_of,
)
from trainlab.probes.probe import Context, probe


@probe("run", check="checkpoints", doing="Reading checkpoints", cost=4)
def read_checkpoints(context: Context) -> Run | None:
    return None if context.reason_not_to_run else probe_run(context.subject)


def probe_run(subject: Subject) -> Run:
    run = subject.read_run()
    model = subject.model
    if model is None:
        return replace(run, misfit=_misfit(run, subject))
    if subject.is_sharded():
        return run
    reloads = run.arguments and (run.arguments.load_best_model_at_end or run.resume_path)
    run = replace(run, saving=saving_of(model, bool(reloads)), misfit=_misfit(run, subject))
    loadable = [each for each in run.checkpoints if each.loadable]
    if not loadable or run.running or not is_readable(model):
        return run
    best_step = (run.best.saved_step or run.best.step) if run.best else None
    matches = matches_of(model, loadable, best_step)
    paths = (each.path for each in loadable if each.path)
    layouts = {path: layout for path in paths if (layout := layout_if_readable(path, model))}
    return replace(run, matches=matches, compared=True, layouts=layouts)


def _misfit(run: Run, subject: Subject) -> Misfit | None:
    """Of the checkpoint that the user is about to load, if there is one."""
    if run.live:
        return None
    if run.arguments and run.resume_path == "checkpoint":
        return misfit_of(Path(run.arguments.resume_from_checkpoint or ""), subject.model)
    return misfit_of(run.newest, subject.model) if run.newest and run.asked else None
