"""Whether a row's loss depends on how it is batched: packed, padded or accumulated."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Batching:
    pass
