"""Let a dataset that is written for a DataLoader's workers be read without one."""

import contextlib
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils import worker

from trainlab.sandbox.per_thread import Everywhere, PerThread
from trainlab.source import module_of

_real_worker_info = worker.get_worker_info


def become_worker(dataset: Any, initialise: Callable[[int], None] | None) -> None:
    """For the rest of the run, be the only worker of a loader, reading this dataset."""
    if (infos := worker_infos.value) is None or (infos and infos[-1].dataset is dataset):
        return
    infos.append(worker.WorkerInfo(id=0, num_workers=1, seed=torch.initial_seed(), dataset=dataset))
    if initialise is not None:
        initialise(0)


def _get_worker_info() -> Any:
    infos = worker_infos.value
    # torch's own collator would move every batch to shared memory.
    by_torch = module_of(sys._getframe(1)).startswith("torch.")
    return infos[-1] if infos and not by_torch else _real_worker_info()


def _installed() -> contextlib.AbstractContextManager[None]:
    return _everywhere.replaced([(_real_worker_info, _get_worker_info)])


_everywhere = Everywhere()
worker_infos: PerThread[list[Any]] = PerThread(_installed)
