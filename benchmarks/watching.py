"""Training under `watch`, against training without it."""

import contextlib

import numpy as np

import trainlab
from benchmarks import setups
from benchmarks.measure import Row


def mean_steps(trainer, rounds):
    """Unwatched and watched, in the order ABBA, which cancels a drift in the machine's speed."""
    means = {False: [], True: []}
    for watched in [False, True, True, False] * rounds:
        with trainlab.watch(trainer) if watched else contextlib.nullcontext():
            means[watched].append(setups.step_seconds(trainer).mean())
    return np.median(means[False]), np.median(means[True])


def rows():
    plain, watched = mean_steps(setups.trainer(*setups.distilgpt2(), max_steps=8), rounds=4)
    against = f"unwatched ({plain:.2f} s a step)"
    yield Row("training distilgpt2 under `watch`", against, watched / plain, 1.02)
    plain, watched = mean_steps(setups.trainer(setups.tiny(), length=16, max_steps=200), rounds=4)
    against = f"unwatched ({plain * 1000:.1f} ms a step)"
    yield Row(
        "what `watch` adds to a tiny model's step", against, (watched - plain) * 1000, None, "ms"
    )
