"""Survey each split, and gather what the surveys found."""

from collections.abc import Mapping
from typing import TypeAlias

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Source
from trainlab.facts import LoopKind
from trainlab.facts.data import Data, TableUse
from trainlab.facts.evaluation import Evaluation
from trainlab.facts.setup import Model
from trainlab.facts.trace import DryRun
from trainlab.inspection.blocks import is_filtered_out
from trainlab.inspection.rows import EmptyData
from trainlab.probes.probe import Context, Progress, probe
from trainlab.probes.survey import Survey
from trainlab.skipping import CannotCheck
from trainlab.wording import counted

Surveys: TypeAlias = Mapping[str, Survey]  # by the split's name


@probe("runnable", check="dry run", default=False)
def can_run(context: Context) -> bool:
    if context.reason_not_to_run:
        raise CannotCheck(context.reason_not_to_run)
    context.subject.require_runnable()
    return True


@probe("surveys", needs=("model", "runnable"), check="data", default={}, cost=40)
def survey_splits(context: Context, model: Model | None, runnable: bool) -> Surveys:
    sources = list(context.subject.sources())
    if not sources:
        raise CannotCheck("no data: pass data=, or a Trainer with a dataset")
    surveys: dict[str, Survey] = {}
    for place, source in enumerate(sources):

        def progress(doing: str, share: float, place: int = place) -> None:
            context.progress(doing, (place + share) / len(sources))

        check = f"{source.name} data"
        if source.training is None:
            context.skip(check, "neither trained on nor evaluated: pass it as eval_data")
            continue
        progress(f"Tracing a batch of {source.name}", 0)
        if survey := context.attempt(check, _begin, context, source, model, runnable):
            surveys[source.name] = survey
            context.attempt(check, _complete, context, survey, progress)
    return surveys


def _begin(context: Context, source: Source, model: Model | None, runnable: bool) -> Survey:
    subject = context.subject
    with rehearsal(subject):
        split = subject.split_of(source)
    by_trainer = source.training and subject.preparation() and is_filtered_out(source.data)
    if split.rows.count == 0 and subject.asked and not by_trainer:
        raise EmptyData(source.variable)
    if split.has_default_batching:
        context.skip("collation", "batching is unknown: pass a DataLoader or collate_fn=")
    traced = context.attempt("dry run", Survey, subject, split, model) if runnable else None
    return traced or Survey(subject, split, model, traced=False)


def _complete(context: Context, survey: Survey, progress: Progress) -> None:
    split, name = survey.split, survey.split.name
    progress(f"Scanning {name}", 0.35)
    survey.scan(context.scan_seconds, lambda rows: progress(f"Scanning {name}: row {rows:,}", 0.4))
    for scan in survey.scans:
        if not scan.complete and not scan.failed_rows:
            total = "a stream" if split.rows.count is None else f"{split.rows.count:,}"
            reason = f"{counted(scan.scanned, 'row')} of {total} were read; raise scan_seconds"
            context.skip(f"the rest of {name}", reason)
    if not split.sampled_all:
        reason = f"only its first {counted(len(split.sampled), 'batch', 'batches')} were drawn"
        context.skip(f"the rest of the {name} sampler", reason)
    progress(f"Running the worst batches of {name}", 0.65)
    survey.choose_worst(only_sure=context.sparing)
    left_to_evaluation = survey.traced and not split.training and context.subject.evaluator
    if context.sparing or not left_to_evaluation:
        survey.run_worst(with_last=not context.sparing)


@probe("data", needs=("surveys",), default=())
def describe_data(context: Context, surveys: Surveys) -> tuple[Data, ...]:
    return tuple(filter(None, (context.attempt("data", x.data) for x in surveys.values())))


@probe("dry_runs", needs=("surveys",), check="dry run", default=())
def gather_runs(context: Context, surveys: Surveys) -> tuple[DryRun, ...]:
    runs = tuple(run for survey in surveys.values() for run in survey.runs)
    if any(run.trace.failure and run.trace.failure.out_of_memory for run in runs):
        context.skip("dry run", "it ran out of memory")
    return runs


@probe("loop", needs=("dry_runs", "runnable"), check="dry run")
def kind_of_loop(context: Context, runs: tuple[DryRun, ...], runnable: bool) -> LoopKind | None:
    by_position = bool(runs) and len(runs[0].batch) > 1 and "[0]" in runs[0].batch
    return context.subject.loop_kind(by_position) if runnable else None


@probe("tables", needs=("surveys", "evaluations"), check="ids", default=())
def gather_tables(
    context: Context, surveys: Surveys, evaluations: tuple[Evaluation, ...]
) -> tuple[TableUse, ...]:
    uses: list[TableUse] = []
    for name, survey in surveys.items():
        evaluated = [x for each in evaluations if each.split == name for x in each.trace.lookups]
        uses += context.attempt(f"ids in {name}", survey.tables, evaluated) or ()
    return tuple(uses)
