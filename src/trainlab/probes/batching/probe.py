"""The probe: put each question to the training split, if its first batch ran."""

from trainlab.facts.batching import Batching
from trainlab.probes.batching.accumulation import measure_accumulation
from trainlab.probes.batching.packing import measure_packing
from trainlab.probes.batching.padding import measure_left_padding
from trainlab.probes.probe import Context, probe
from trainlab.probes.splits import Surveys


@probe("batching", needs=("surveys",), doing="Batching a row in other ways")
def measure_batching(context: Context, surveys: Surveys) -> Batching | None:
    survey = next((x for x in surveys.values() if x.split.training and x.traced and x.runs), None)
    if survey is None or not survey.runs[0].trace.sound:
        return None
    subject = context.subject
    return Batching(
        context.attempt("packed rows", measure_packing, subject, survey),
        context.attempt("padding on the left", measure_left_padding, subject, survey),
        context.attempt("gradient accumulation", measure_accumulation, subject, survey),
    )
