"""A number for each of many steps, in twelve bytes a step."""

import bisect
from array import array

import numpy as np

from trainlab.facts.checkpoints import Curve
from trainlab.facts.metric_names import greater_is_better


class Series:
    def __init__(self) -> None:
        self.steps, self.values = array("I"), array("d")

    def append(self, step: int, value: float) -> None:
        self.steps.append(step)
        self.values.append(value)

    def forget_after(self, step: int) -> None:
        end = bisect.bisect_right(self.steps, step)
        del self.steps[end:], self.values[end:]

    def curve(self, name: str) -> Curve:
        steps = np.array(self.steps, dtype=np.int64)
        return Curve(name, steps, np.array(self.values), greater_is_better(name))
