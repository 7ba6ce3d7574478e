"""Timing, and the rows of the table."""

import importlib
import multiprocessing
import resource
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple


class Row(NamedTuple):
    work: str
    against: str
    value: float
    limit: float | None
    unit: str = "×"

    @property
    def missed(self):
        return bool(self.limit is not None and self.value > self.limit)

    def __str__(self):
        limit = "" if self.limit is None else f"{self.limit:g} {self.unit}"
        measured = f"{self.value:.{4 if 0.9 < self.value < 1.1 else 3}g} {self.unit}"
        return f"| {self.work} | {self.against} | {measured}{' MISSED' * self.missed} | {limit} |"


def rows_of(part):
    return list(importlib.import_module(f"benchmarks.{part}").rows())


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def medians(*works, rounds=7):
    """Each work's median time. They take turns, after one round to warm up."""
    times = [[seconds(work) for work in works] for _ in range(rounds + 1)]
    return [statistics.median(column) for column in zip(*times[1:], strict=True)]


def peak_bytes(who=resource.RUSAGE_SELF):
    return resource.getrusage(who).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
