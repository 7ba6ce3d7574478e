"""The Checkpoints view: the curves, what is on disk, the best, and what is in memory."""

from collections.abc import Mapping

from markupsafe import Markup

from trainlab.facts import Facts
from trainlab.facts.checkpoints import Run
from trainlab.facts.evaluation import Noise
from trainlab.views.curves import curve_chart, curves
from trainlab.views.templating import fill, hint

_MOST_CHECKPOINTS = 60


def picture(facts: Facts) -> Markup:
    if facts.run is None and facts.noise is None:
        return hint("Pass trainer= or run_dir= (an output folder) to see a run's checkpoints.")
    return history(facts.run or Run(), noise=facts.noise)


def history(
    run: Run,
    metric: str | None = None,
    *,
    noise: Noise | None = None,
    others: Mapping[str, Run] | None = None,
) -> Markup:
    available = curves(run)
    curve = available.get(metric or "") or next(iter(available.values()), None)
    repeated = noise.scores if noise else {}
    scored = curve.name if curve and curve.name in repeated else next(iter(repeated), "")
    scores = repeated.get(scored, ())
    return fill(
        "checkpoints",
        run=run,
        curve=curve,
        chart=curve_chart(
            run, metric, scores=scores if curve and curve.name == scored else (), others=others
        ),
        listed=run.checkpoints[-_MOST_CHECKPOINTS:],
        noise=noise,
        scored=scored,
        scores=scores,
        lacking=[
            name
            for name, other in (others or {}).items()
            if curve is None or curve.name not in curves(other)
        ],
    )


def direction(run: Run, metric: str) -> str:
    """Which way a metric is better, as far as the run or the metric's name tells."""
    greater = curves(run)[metric].greater_is_better
    if run.best and run.best.metric == metric and run.best.greater_is_better is not None:
        kept = "highest" if run.best.greater_is_better else "lowest"
        if greater not in (None, run.best.greater_is_better):
            return f"this run keeps the {kept}"
        greater = run.best.greater_is_better
    return "" if greater is None else f"{'higher' if greater else 'lower'} is better"
