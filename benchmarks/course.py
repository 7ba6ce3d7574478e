"""Each notebook from top to bottom in a new kernel, on one core where the system can pin one."""

import os
import resource
import tempfile
from pathlib import Path

import nbformat
from nbclient import NotebookClient

from benchmarks.measure import Row, in_new_process, peak_bytes, seconds


def run(path):
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    os.environ |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    client = NotebookClient(nbformat.read(path, as_version=4))
    with tempfile.TemporaryDirectory() as folder:
        took = seconds(lambda: client.execute(cwd=folder))
    return took, peak_bytes(resource.RUSAGE_CHILDREN)


def rows():
    notebooks = sorted(Path(__file__).parents[1].glob("notebooks/*.ipynb"))
    measured = {path.stem: in_new_process(run, path) for path in notebooks}
    slowest, largest = (max(measured, key=lambda name: measured[name][at]) for at in (0, 1))
    yield Row(f"the slowest notebook, {slowest}", "", measured[slowest][0], 60, "s")
    yield Row(f"the largest notebook, {largest}", "", measured[largest][1] / 1e9, 1.5, "GB")
