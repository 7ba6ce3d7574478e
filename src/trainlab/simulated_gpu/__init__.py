"""CUDA's device rules on a machine with no GPU.

Every tensor stays in host memory. `machine` records which storages count as being on a GPU,
`mode` carries that record through each torch call, and `rules` refuses what CUDA refuses.
`stand_ins` replaces the parts of torch and its libraries that a mode cannot reach.
"""

from trainlab.simulated_gpu.simulation import is_simulating, on_this_thread, simulate_gpu

__all__ = ["is_simulating", "on_this_thread", "simulate_gpu"]
