"""Whether the same weights give the same evaluation."""

from collections.abc import Iterator

from trainlab.edits import steady_evaluation
from trainlab.edits.edit import Edit
from trainlab.edits.patches import gradients
from trainlab.facts import Facts
from trainlab.facts.evaluation import Noise
from trainlab.facts.trace import Event
from trainlab.finding import Finding, Severity
from trainlab.rules.checkpoints.phrases import score, weights_in_memory
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, listed

AFTER = ("checkpoints.best",)

DROPOUT_IN_EVALUATION = Code("dropout-in-evaluation", view="Checkpoints")
RANDOM_EVAL_COLLATOR = Code("random-eval-collator", view="Checkpoints")
RANDOM_EVAL_DATASET = Code("random-eval-dataset", view="Checkpoints")
RANDOM_EVAL_MODEL = Code("random-eval-model", view="Checkpoints")
RANDOM_EVAL_GENERATION = Code("random-eval-generation", view="Checkpoints")
_CODE_BY_SOURCE = {
    "collator": RANDOM_EVAL_COLLATOR,
    "dataset": RANDOM_EVAL_DATASET,
    "model": RANDOM_EVAL_MODEL,
    "generation": RANDOM_EVAL_GENERATION,
}


@rule(
    "the same weights give the same evaluation",
    needs=lambda facts: facts.noise,
)
def evaluation_repeats(facts: Facts) -> Iterator[Finding]:
    noise = facts.noise
    if noise is None or noise.source is None:
        return
    draw = noise.draw
    if draw and ("dropout" in draw.operation or "attention" in draw.operation):
        yield _dropout(facts, noise, draw)
        return
    fix: Edit | None
    fields = listed(noise.fields) or "values"
    if noise.source == "collator":
        masks = (
            "masks" if "LanguageModeling" in noise.drawn_by or "Mask" in noise.drawn_by else fields
        )
        cause = f"{noise.drawn_by} draws new {masks} for the same rows each time"
        fix = _steady_collator(facts, noise)
    elif noise.source == "dataset":
        cause = f"{noise.drawn_by} gives other {fields} each time a row is read"
        fix = Edit(code=steady_evaluation.read_once(facts))
    elif noise.source == "generation":
        cause = "generation samples its tokens, as do_sample is True"
        fix = Edit(code=steady_evaluation.stop_sampling(facts), safe=True)
    else:
        operation = draw.operation if draw else "a random operation"
        cause, fix = f"{noise.drawn_by or 'the step'} calls {operation} in eval mode too", None
    yield finding(
        _severity(facts, noise),
        _CODE_BY_SOURCE[noise.source],
        f"evaluation is random: {cause}",
        _spread(facts, noise),
        *_consequences(facts, noise),
        "Random augmentation belongs on the training split alone."
        if noise.source == "dataset"
        else None,
        at=draw.line if draw and draw.by_user else None,
        fix=fix,
    )


def _dropout(facts: Facts, noise: Noise, draw: Event) -> Finding:
    place = f" in {draw.module}" if draw.module else ""
    if draw.operation == "scaled_dot_product_attention":
        cause = "scaled_dot_product_attention drops at the rate that it is given, in any mode."
        advice = "Pass dropout_p=p if self.training else 0.0."
    elif draw.by_user:
        cause = f"The function {draw.operation} drops unless told not to, whatever eval() said."
        advice = f"Pass training=self.training to {draw.operation}."
    else:
        cause = (
            "eval() does not reach this nn.Dropout: it is made inside forward, is not a registered "
            "submodule, or is switched back to training."
        )
        advice = "Build it in __init__, as self.dropout = nn.Dropout(p), so that eval() finds it."
    return finding(
        "warning",
        DROPOUT_IN_EVALUATION,
        f"dropout{place} stays active in eval mode",
        cause,
        _spread(facts, noise),
        *_consequences(facts, noise),
        at=draw.line,
        fix=Edit(advice, patch=gradients.drop_only_in_training(draw.line, draw.operation)),
    )


def _deciding_metric(facts: Facts) -> str | None:
    """The metric by which a best model is chosen, or training is stopped."""
    arguments = facts.run.arguments if facts.run else None
    return arguments.metric if arguments and arguments.eval_strategy != "no" else None


def _severity(facts: Facts, noise: Noise) -> Severity:
    metric = _deciding_metric(facts)
    # The loss is computed on the labels, whatever is generated beside it.
    if metric is None or (noise.source == "generation" and metric.endswith("loss")):
        return "note"
    return "warning"


def _shown_scores(facts: Facts, noise: Noise) -> tuple[str, tuple[float, ...]] | None:
    varying = {name: values for name, values in noise.scores.items() if len(set(values)) > 1}
    metric = _deciding_metric(facts)
    return (metric, varying[metric]) if metric in varying else next(iter(varying.items()), None)


def _spread(facts: Facts, noise: Noise) -> str | None:
    if not (shown := _shown_scores(facts, noise)):
        return None
    metric, values = shown
    rows = counted(noise.basis.rows_for(metric), "row")
    return (
        f"On the same {rows}, the same weights give {metric} "
        f"from {score(min(values))} to {score(max(values))}."
    )


def _consequences(facts: Facts, noise: Noise) -> Iterator[str | None]:
    run, metric = facts.run, _deciding_metric(facts)
    if not (run and run.live and run.best and run.best.recorded and run.best.value is not None):
        yield metric and f"So the checkpoint with the best {metric} is partly chosen by luck."
        return
    yield weights_in_memory(run)
    yield f"evaluate() will not repeat the {score(run.best.value)} of step {run.best.step}."
    curve, values = run.metrics.get(metric or ""), noise.scores.get(metric or "")
    if curve and values and noise.basis.is_whole_for(metric or ""):
        rivals = int((abs(curve.values - run.best.value) <= max(values) - min(values)).sum()) - 1
        yield f"That noise covers {counted(rivals, 'other evaluation')}." if rivals > 0 else None


def _steady_collator(facts: Facts, noise: Noise) -> Edit:
    if facts.run and facts.run.arguments:
        advice = "Seed the collator for the eval batches alone."
        return Edit(advice, steady_evaluation.seed_eval_collator(facts, noise), safe=True)
    return Edit(
        "Draw the eval loader's batches once, with list(), and evaluate on those each time."
    )
