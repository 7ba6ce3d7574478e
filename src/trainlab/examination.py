"""Run the probes on a subject, in order, and gather their facts."""

import contextlib
import dataclasses
import traceback
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

import torch

from trainlab.facts import Facts
from trainlab.facts.evaluation import Evaluation, Noise
from trainlab.facts.setup import Model, Tokenizer
from trainlab.probes import evaluation, noise, setup
from trainlab.probes.checkpoints import probe_run
from trainlab.probes.devices import map_devices
from trainlab.probes.dry_run import dry_run
from trainlab.probes.failures import is_out_of_memory
from trainlab.probes.rehearsal import rehearsal, require_idle, sharing_a_sandbox
from trainlab.probes.survey import Survey
from trainlab.sandbox import Sandbox
from trainlab.skipping import CannotCheck, Skipped
from trainlab.source import is_users
from trainlab.subject import Subject, loops, trainer
from trainlab.subject.rows import EmptyData
from trainlab.subject.run_folder import UnreadableRun
from trainlab.subject.splits import datasets_of, split_of
from trainlab.wording import clipped, counted

Progress: TypeAlias = Callable[[str, float], None]  # what is being done, and the share done
T = TypeVar("T")

_REPEATS = 3  # of an evaluation that is random


class Examination:
    """`hindrance` says why the model must not be run, if the caller knows a reason."""

    def __init__(
        self,
        subject: Subject,
        scan_seconds: float,
        progress: Progress,
        hindrance: str | None = None,
    ) -> None:
        self.skipped: list[Skipped] = []
        self.surveys: dict[str, Survey] = {}
        self._subject, self._scan_seconds, self._progress = subject, scan_seconds, progress
        self._hindrance = hindrance
        self._sandbox: Sandbox | None = None  # None if nothing can be run
        with sharing_a_sandbox(subject) as sandbox:
            with contextlib.suppress(CannotCheck):  # each rehearsal says why
                require_idle(subject)
                if subject.roots():
                    sandbox.remember()
                    self._sandbox = sandbox
            self.facts = self._gather()
        for check, reason in sandbox.left_out.items():
            self._skip(check, reason)

    def attempt(self, check: str, probe: Callable[..., T], *arguments: Any) -> T | None:
        """A probe that cannot run, or has a fault of its own, spares the others."""
        try:
            return probe(*arguments)
        except CannotCheck as reason:
            self._skip(check, str(reason))
        except (UnreadableRun, EmptyData):
            raise
        except Exception as error:  # noqa: BLE001  It is reported, with its traceback.
            if is_out_of_memory(error):
                self._skip(check, "the probe ran out of memory")
            else:
                reason_ = f"a fault in trainlab: {type(error).__name__}: {clipped(str(error))}"
                self.skipped.append(Skipped(check, reason_, traceback.format_exc()))
        return None

    def _skip(self, check: str, reason: str) -> None:
        if Skipped(check, reason) not in self.skipped:
            self.skipped.append(Skipped(check, reason))

    def _gather(self) -> Facts:
        subject, attempt = self._subject, self.attempt
        self._progress("Reading the model", 0.02)
        tokenizer = model = training = None
        if subject.tokenizer is not None:
            tokenizer = attempt("tokenizer", setup.describe_tokenizer, subject.tokenizer)
        if subject.model is not None:
            described = None if self._hindrance else tokenizer
            model = attempt("model", self._describe_model, described)
        if subject.trainer is not None:
            training = attempt(
                "Trainer's arguments", self._counting_rows, setup.describe_training, subject.trainer
            )
        runnable = attempt("dry run", self._require_runnable) is not None
        self._survey_splits(model, runnable)
        held_out = [x for x in self.surveys.values() if not x.split.training]
        self._progress("Evaluating", 0.7)
        by_trainer = runnable and subject.trainer is not None and subject.step is None
        evaluations = [
            evaluated
            for survey in (held_out if by_trainer else ())
            if (evaluated := attempt("evaluation", self._evaluate, survey))
        ]
        if not held_out and subject.eval_data is None:
            self._skip("evaluation", "no eval data")
        self._progress("Repeating the evaluation", 0.8)
        randomness = attempt("evaluation noise", self._noise, evaluations) if runnable else None
        self._progress("Reading checkpoints", 0.9)
        run = (
            None
            if self._hindrance
            else attempt("checkpoints", self._counting_rows, probe_run, subject)
        )
        runs = tuple(run for survey in self.surveys.values() for run in survey.runs)
        tables = [
            use
            for name, survey in self.surveys.items()
            for more in [[x for e in evaluations if e.split == name for x in e.trace.lookups]]
            for use in attempt(f"ids in {name}", survey.tables, more) or ()
        ]
        by_position = bool(runs) and len(runs[0].batch) > 1 and "[0]" in runs[0].batch
        facts = Facts(
            names=subject.names,
            loop=loops.kind_of(subject, by_position) if runnable else None,
            model=model,
            tokenizer=tokenizer,
            training=training,
            learning_rates=attempt("learning rate", setup.learning_rates, subject) or (),
            optimizer=setup.optimizer_kind(subject),
            optimizer_made=subject.optimizer is not None,
            outgrown=attempt("optimizer", setup.outgrown_state, subject) or {},
            stale_parameters=len(attempt("optimizer", setup.stale_parameters, subject) or ()),
            data=tuple(filter(None, (attempt("data", x.data) for x in self.surveys.values()))),
            dry_runs=runs,
            tables=tuple(tables),
            evaluations=tuple(evaluations),
            noise=randomness,
            run=run,
        )
        self._skip_what_was_left_out(facts)
        if subject.model is None and subject.step is None:
            return facts
        devices = attempt("devices", map_devices, subject, next(iter(runs), None), facts.failures)
        return dataclasses.replace(facts, devices=devices)

    def _counting_rows(self, probe: Callable[[Any], T], argument: Any) -> T:
        """For a probe that works out a Trainer's steps, and so may call the user's `__len__`."""
        dataset = getattr(self._subject.trainer, "train_dataset", None)
        if self._sandbox is None or not is_users(type(dataset)):
            return probe(argument)
        with self._sandbox.run():
            return probe(argument)

    def _describe_model(self, tokenizer: Tokenizer | None) -> Model:
        """As training meets it: a callback may unfreeze or resize it first."""
        subject = self._subject
        with contextlib.suppress(CannotCheck):  # the dry run says why
            if subject.trainer is not None and trainer.users_callbacks(subject.trainer):
                with rehearsal(subject):
                    return setup.describe_model(subject.model, tokenizer)
        return setup.describe_model(subject.model, tokenizer)

    def _require_runnable(self) -> bool:
        if self._hindrance:
            raise CannotCheck(self._hindrance)
        loops.require_runnable(self._subject)
        return True

    def _survey_splits(self, model: Model | None, runnable: bool) -> None:
        splits = list(datasets_of(self._subject))
        if not splits:
            self._skip("data", "no data: pass data=, or a Trainer with a dataset")
        for place, (name, training, variable, data) in enumerate(splits):
            if training is None:
                self._skip(f"{name} data", "neither trained on nor evaluated: pass it as eval_data")
                continue

            def progress(text: str, share: float, place: int = place) -> None:
                self._progress(text, 0.05 + 0.65 * (place + share) / len(splits))

            arguments = (name, training, variable, data)
            self.attempt(f"{name} data", self._survey, arguments, model, runnable, progress)

    def _survey(
        self, arguments: tuple[Any, ...], model: Model | None, runnable: bool, progress: Progress
    ) -> None:
        subject, name = self._subject, arguments[0]
        progress(f"Tracing a batch of {name}", 0)
        with rehearsal(subject):
            split = split_of(subject, *arguments)
        survey = self.attempt("dry run", Survey, subject, split, model) if runnable else None
        traced = survey is not None
        survey = survey or Survey(subject, split, model, traced=False)
        self.surveys[name] = survey
        progress(f"Scanning {name}", 0.35)
        survey.scan(
            self._scan_seconds, lambda rows: progress(f"Scanning {name}: row {rows:,}", 0.4)
        )
        for scan in survey.scans:
            if not scan.complete and not scan.failed_rows:
                total = "a stream" if split.rows.count is None else f"{split.rows.count:,}"
                reason = f"{counted(scan.scanned, 'row')} of {total} were read; raise scan_seconds"
                self._skip(f"the rest of {name}", reason)
        if not split.sampled_all:
            reason = f"only its first {counted(len(split.sampled), 'batch', 'batches')} were drawn"
            self._skip(f"the rest of the {name} sampler", reason)
        progress(f"Running the worst batches of {name}", 0.65)
        survey.choose_worst()
        if split.training or not traced or subject.trainer is None or subject.step is not None:
            survey.run_worst()  # otherwise the Trainer's evaluation runs them

    def _evaluate(self, survey: Survey) -> Evaluation | None:
        if not survey.runs:
            return None
        predict = self._subject.predicts
        joined = predict or self._subject.trainer.compute_metrics is not None
        indices = evaluation.telling_batches(survey.split, survey.worst, joined)
        evaluated = evaluation.evaluate(self._subject, survey.split, indices, predict=predict)
        if joined and evaluated.doubt:
            self._skip("compute_metrics", evaluated.doubt)
        return evaluated

    def _noise(self, evaluations: list[Evaluation]) -> Noise | None:
        subject = self._subject
        survey = self.noise_survey()
        if survey is None or not all(run.trace.sound for run in survey.runs):
            return None
        if not all(evaluated.trace.sound for evaluated in evaluations):
            return None
        split, run = survey.split, survey.runs[0]
        if split.training:  # with no eval data, look only at draws that the user's own code makes
            if not any(draw.by_user and draw.module for draw in run.trace.draws):
                return None
            run = dry_run(subject, split, run.rows, training=False)
        found = noise.find_source(subject, split, run, next(iter(evaluations), None))
        if found.source is None:
            return found
        indices = evaluation.telling_batches(split, (), joined=True)
        return noise.with_scores(found, subject, split, indices, _REPEATS)

    def noise_survey(self) -> Survey | None:
        """The split on which evaluation is repeated: the first held-out one, if there is one."""
        with_runs = [survey for survey in self.surveys.values() if survey.runs]
        return min(with_runs, key=lambda survey: survey.split.training, default=None)

    def _skip_what_was_left_out(self, facts: Facts) -> None:
        if any(failure.out_of_memory for failure in facts.failures):
            self._skip("dry run", "it ran out of memory")
        if any(survey.split.improvised for survey in self.surveys.values()):
            self._skip("collation", "batching is unknown: pass a DataLoader or collate_fn=")
        model = self._subject.model
        if model is not None and any(map(torch.nn.parameter.is_lazy, model.parameters())):
            self._skip("where the lazy parameters are", "they have no values until the first call")
        if facts.model and facts.model.quantised:
            self._skip("the values of quantised weights", "they are stored packed")
