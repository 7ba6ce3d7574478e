"""Plain, frozen measurements: what probes return, and all that rules and views may know."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from trainlab.facts.checkpoints import Run
from trainlab.facts.crash import Crash
from trainlab.facts.data import Data, TableUse
from trainlab.facts.devices import DeviceMap
from trainlab.facts.evaluation import Evaluation, Noise
from trainlab.facts.setup import Model, Names, Tokenizer, Training
from trainlab.facts.trace import DryRun, Failure, Trace


@dataclass(frozen=True)
class Facts:
    names: Names = field(default_factory=Names)
    # How a batch was run: `guess` is a forward pass whose arguments trainlab had to choose.
    loop: Literal["trainer", "step", "forward", "guess"] | None = None
    model: Model | None = None
    tokenizer: Tokenizer | None = None
    training: Training | None = None
    learning_rates: tuple[float, ...] = ()  # before any schedule
    optimizer: str | None = None  # its class's name, or the one that Trainer will make
    optimizer_made: bool = False
    outgrown: Mapping[str, tuple[int, int]] = field(default_factory=dict)  # rows: state's, own
    stale_parameters: int = 0  # that the optimizer holds and no model does
    data: tuple[Data, ...] = ()
    dry_runs: tuple[DryRun, ...] = ()
    tables: tuple[TableUse, ...] = ()
    devices: DeviceMap | None = None
    evaluations: tuple[Evaluation, ...] = ()
    noise: Noise | None = None
    run: Run | None = None
    crash: Crash | None = None

    @property
    def traces(self) -> tuple[Trace, ...]:
        return (*(x.trace for x in self.dry_runs), *(x.trace for x in self.evaluations))

    @property
    def failures(self) -> tuple[Failure, ...]:
        return tuple(trace.failure for trace in self.traces if trace.failure)

    @property
    def training_runs(self) -> tuple[DryRun, ...]:
        return tuple(run for run in self.dry_runs if run.training)

    def split(self, name: str) -> Data:
        return next(data for data in self.data if data.name == name)
