"""What accelerate and transformers remember about the hardware, and would do with it."""

import contextlib
import os
import re
from collections.abc import Iterator

from accelerate.state import AcceleratorState, GradientState, PartialState
from accelerate.utils import environment, imports
from transformers import TrainingArguments
from transformers.utils import import_utils

from trainlab.simulated_gpu.stand_ins.patch import Patch

_ABOUT_HARDWARE = re.compile("cuda|gpu|accelerator|device|flash|tf32|bf16|fp16")
_KERNELS_SWITCH = "USE_HUB_KERNELS"


def patches() -> list[Patch]:
    count_gpus = TrainingArguments.n_gpu.fget
    return [
        # A new dictionary, not an emptied one: existing accelerators use the old as `__dict__`.
        *(
            Patch(singleton, "_shared_state", {})
            for singleton in (PartialState, AcceleratorState, GradientState)
        ),
        # Trainer would multiply the batch size by the number of GPUs, and no longer repeat the
        # run on the CPU.
        Patch(TrainingArguments, "n_gpu", property(lambda args: min(count_gpus(args), 1))),
    ]


@contextlib.contextmanager
def hardware_forgotten() -> Iterator[None]:
    """Keep cached answers such as `is_torch_cuda_available()` from crossing in or out."""
    _clear_caches()
    try:
        yield
    finally:
        _clear_caches()


@contextlib.contextmanager
def hub_kernels_off() -> Iterator[None]:
    """On a GPU, `from_pretrained` would download compiled CUDA kernels."""
    before = os.environ.get(_KERNELS_SWITCH)
    os.environ[_KERNELS_SWITCH] = "NO"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_KERNELS_SWITCH, None)
        else:
            os.environ[_KERNELS_SWITCH] = before


def _clear_caches() -> None:
    for module in (import_utils, imports, environment):
        for name, function in vars(module).items():
            if _ABOUT_HARDWARE.search(name) and hasattr(function, "cache_clear"):
                function.cache_clear()
