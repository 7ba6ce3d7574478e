"""`import trainlab`, in a new interpreter."""

import statistics
import subprocess
import sys

from benchmarks.measure import Row


def import_seconds(name):
    program = f"import time; t = time.perf_counter(); import {name}; print(time.perf_counter() - t)"
    runs = (subprocess.check_output([sys.executable, "-c", program]) for _ in range(5))
    return statistics.median(map(float, runs))


def rows():
    ours, torchs = map(import_seconds, ("trainlab", "torch"))
    yield Row("`import trainlab`", f"`import torch` ({torchs:.1f} s)", ours / torchs, 0.1)
