"""Plain, frozen measurements: what probes return, and all that rules and views may know."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from trainlab.facts.batching import Batching
from trainlab.facts.chat import Chat
from trainlab.facts.checkpoints import Run
from trainlab.facts.containers import ContainerFault
from trainlab.facts.contents import Contents
from trainlab.facts.crash import Crash
from trainlab.facts.data import AbsentKey, Data, TableUse
from trainlab.facts.dependence import Dependence
from trainlab.facts.devices import DeviceMap
from trainlab.facts.evaluation import Evaluation, Noise, References
from trainlab.facts.learning import Learning
from trainlab.facts.objectives import Objective
from trainlab.facts.saving import RoundTrip
from trainlab.facts.setup import Model, Names, OptimizerSetup, Tokenizer, Training, UntrainedRow
from trainlab.facts.timeline import Timeline
from trainlab.facts.trace import DryRun, Failure, Trace
from trainlab.facts.trial import Trial

# How a batch was run: `guess` is a forward pass whose arguments trainlab had to choose.
LoopKind: TypeAlias = Literal["trainer", "step", "forward", "guess"]


@dataclass(frozen=True)
class Facts:
    names: Names = field(default_factory=Names)
    loop: LoopKind | None = None
    model: Model | None = None
    other_models: tuple[Model, ...] = ()  # a teacher, a reference, the other half of a GAN
    tokenizer: Tokenizer | None = None
    training: Training | None = None
    optimizers: tuple[OptimizerSetup, ...] = ()  # the main model's first
    torch_format_fails: bool = False  # `with_format("torch")` does, with what is installed
    data: tuple[Data, ...] = ()
    containers: tuple[ContainerFault, ...] = ()
    absent_keys: tuple[AbsentKey, ...] = ()
    dry_runs: tuple[DryRun, ...] = ()
    tables: tuple[TableUse, ...] = ()
    untrained_rows: tuple[UntrainedRow, ...] | None = None
    contents: Contents | None = None
    dependence: Dependence | None = None
    chat: Chat | None = None
    batching: Batching | None = None
    objective: Objective | None = None
    round_trip: RoundTrip | None = None
    devices: DeviceMap | None = None
    evaluations: tuple[Evaluation, ...] = ()
    references: tuple[References, ...] = ()
    noise: Noise | None = None
    run: Run | None = None
    crash: Crash | None = None
    observed: Timeline | None = None  # of a real run
    learning: Learning | None = None
    trial: Trial | None = None

    @property
    def timeline(self) -> Timeline | None:
        """The real run's, or else that of a `step` which was rehearsed."""
        rehearsed = (run.trace.timeline for run in self.training_runs if run.trace.sound)
        failed = (run.trace.timeline for run in self.training_runs)
        return self.observed or next(filter(None, (*rehearsed, *failed)), None)

    @property
    def transformers(self) -> tuple[Model, ...]:
        """Every model of transformers, also within a wrapper. The main model's come first."""
        models = filter(None, (self.model, *self.other_models))
        return tuple(x for model in models for x in (model.inner or (model,)) if x.has_config)

    @property
    def transformer(self) -> Model | None:
        """The main model if it is one of transformers, or else the only one that it wraps."""
        model = self.model
        if model and len(model.inner) == 1:
            return model.inner[0]
        return model if model and model.has_config else None

    @property
    def learning_rates(self) -> tuple[float, ...]:
        return tuple(rate for optimizer in self.optimizers for rate in optimizer.rates)

    @property
    def optimizer_made(self) -> bool:
        return any(optimizer.made for optimizer in self.optimizers)

    @property
    def stale_parameters(self) -> int:
        return sum(optimizer.stale_parameters for optimizer in self.optimizers)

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
