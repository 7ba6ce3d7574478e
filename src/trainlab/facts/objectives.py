"""What an objective that compares answers is given: pairs, a reference, rewards, negatives."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Objective:
    pass
