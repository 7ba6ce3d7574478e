"""What a run's history, folder and arguments say."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Run:
    """Everything known about one run's checkpoints."""
