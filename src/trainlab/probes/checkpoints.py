"""Gather a run's history, checkpoints and arguments, and find the weights in memory among them."""

import os
from dataclasses import replace
from pathlib import Path

from trainlab.facts.checkpoints import Arguments, Misfit, Run
from trainlab.probes.checkpoint_choice import best_of, every_checkpoint
from trainlab.probes.checkpoint_weights import is_readable, matches_of, misfit_of, saving_of
from trainlab.skipping import CannotCheck
from trainlab.subject import Subject
from trainlab.subject.checkpoint_arguments import arguments_of, is_running, shards_weights
from trainlab.subject.run_folder import (
    Folder,
    UnreadableRun,
    holds_run,
    is_checkpoint,
    locate,
    numbered_folders,
    read_folder,
    run_stamp,
)
from trainlab.subject.run_history import history_of

__all__ = ["probe_run", "read_run", "run_stamp"]


def read_run(path: str | os.PathLike[str]) -> Run:
    """A run from its files alone. No tensor is read."""
    return replace(_run_in(read_folder(locate(path))), asked=True)


def probe_run(subject: Subject) -> Run:
    if subject.trainer is not None:
        run = _run_of_trainer(subject)
    elif subject.run_dir is None:
        raise CannotCheck("no run to look at: pass trainer= or run_dir=")
    elif holds_run(subject.run_dir):
        run = read_run(subject.run_dir)
    else:
        raise CannotCheck(f"{subject.run_dir} holds no checkpoint and no trainer_state.json yet")
    model = subject.model
    if model is None:
        return replace(run, misfit=_misfit(run, subject))
    if shards_weights(subject.trainer):
        return run
    reloads = run.arguments and (run.arguments.load_best_model_at_end or run.resume_path)
    run = replace(run, saving=saving_of(model, bool(reloads)), misfit=_misfit(run, subject))
    loadable = [each for each in run.checkpoints if each.loadable]
    if not loadable or run.running or not is_readable(model):
        return run
    best_step = (run.best.saved_step or run.best.step) if run.best else None
    return replace(run, matches=matches_of(model, loadable, best_step), compared=True)


def _run_of_trainer(subject: Subject) -> Run:
    trainer, asked = subject.trainer, subject.run_dir
    arguments = arguments_of(trainer)
    own = Path(arguments.output_dir).absolute()
    if trainer.state.global_step and (asked is None or asked.resolve() == own.resolve()):
        history = history_of(vars(trainer.state))
        run = _run_in(read_folder(own, history), arguments)
        run = replace(run, live=True, finished=history.returned)
    elif asked is not None:
        run = read_run(asked)
    else:
        try:
            run = _run_in(read_folder(own)) if numbered_folders(own) else Run(own)
        except UnreadableRun:  # some earlier run's, which nobody asked about
            run = Run(own)
    run = replace(run, arguments=arguments, running=is_running(trainer))
    if arguments.resume_from_checkpoint is None:
        return run
    resumed = Path(arguments.resume_from_checkpoint)
    if numbered_folders(resumed):
        return replace(run, resume_path="run folder")
    return replace(run, resume_path="checkpoint" if is_checkpoint(resumed) else "nothing")


def _run_in(folder: Folder, arguments: Arguments | None = None) -> Run:
    history = folder.history
    return Run(
        folder=folder.path,
        step=history.step,
        max_steps=history.max_steps,
        train_loss=history.curves.get("loss"),
        metrics=history.metrics,
        checkpoints=every_checkpoint(folder, arguments),
        best=best_of(history, arguments),
        finished=history.returned or history.stopped,
    )


def _misfit(run: Run, subject: Subject) -> Misfit | None:
    """Of the checkpoint that the user is about to load, if there is one."""
    if run.live:
        return None
    if run.arguments and run.resume_path == "checkpoint":
        return misfit_of(Path(run.arguments.resume_from_checkpoint or ""), subject.model)
    newest = next((each.path for each in reversed(run.checkpoints) if each.loadable), None)
    return misfit_of(newest, subject.model) if newest and run.asked else None
