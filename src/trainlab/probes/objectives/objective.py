"""Gather what is known of the objective. Each part is measured only where it applies."""

from trainlab.facts.objectives import Objective
from trainlab.facts.setup import Model
from trainlab.probes.objectives import embeddings, groups, pairs, reference, scoring
from trainlab.probes.probe import Context, probe
from trainlab.probes.splits import Surveys


@probe(
    "objective",
    needs=("surveys", "model"),
    check="the objective",
    doing="Reading the objective",
    cost=3,
)
def measure_objective(context: Context, surveys: Surveys, model: Model | None) -> Objective | None:
    subject, attempt = context.subject, context.attempt
    trained = [survey for survey in surveys.values() if survey.split.training and survey.runs]
    if not trained:
        return None
    first, generator = trained[0], subject.generator()
    is_sound = first.traced and all(run.trace.sound for run in first.runs)
    is_thorough = is_sound and subject.asked and not context.sparing
    tasks = (attempt("the negatives", embeddings.read_task, subject, x) for x in trained)
    scored = generated = None
    if is_thorough:
        scored = attempt("where a score is read", scoring.find_reads, subject, first, model)
    if is_thorough and generator:
        generated = attempt(groups.CHECK, groups.sample_groups, context, generator, first.split)
    elif generator:
        context.skip(groups.CHECK, "only trainlab.check generates, and only if a step runs")
    compared = attempt("the pairs", pairs.read_pairs, context, first)
    anchor = attempt("the reference", reference.compare, subject, first, is_sound, bool(compared))
    return Objective(
        pairs=compared,
        reference=anchor,
        scoring=scored,
        sampling=generator.sampling() if generator else None,
        groups=generated,
        embedding_tasks=tuple(filter(None, tasks)),
    )
