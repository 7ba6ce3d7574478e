"""Choose the few steps of a real run that are traced, and turn each into the facts of a dry run.

A step is traced when it begins with a forward pass that looks new: from another place, in another
mode, with other fields, or as the first after an evaluation.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import nn

from trainlab.adapters.subject import Subject
from trainlab.facts import Facts
from trainlab.facts.data import Data
from trainlab.facts.timeline import Timeline, Weights
from trainlab.facts.trace import Array, DryRun, Event, Trace, Weight
from trainlab.inspection.fields import describe_fields, fields_of, is_readable
from trainlab.observing import torch_hooks
from trainlab.observing.monitor import Monitor
from trainlab.observing.program import replay
from trainlab.observing.program.objects import subject_around
from trainlab.probes import setup
from trainlab.probes.contents.rescaling import rescaling_between
from trainlab.probes.optimizers import describe_optimizers
from trainlab.tracing.loop import places
from trainlab.tracing.loop.models import Module
from trainlab.tracing.loop.optimizers import Steps
from trainlab.tracing.loop.places import Place
from trainlab.tracing.loop.recorder import LoopRecorder
from trainlab.tracing.real_step import RealStepTracer
from trainlab.tracing.torch_call import Args, Kwargs

T = TypeVar("T")

_MOST_STEPS = 8
_CHECK = "the traced steps"


@dataclass
class _Step:
    subject: Subject
    tracer: RealStepTracer
    began_at: tuple[str, Place]
    number: int
    batch: Mapping[str, Array]
    has_graph: bool
    rows: int | None  # in the loader's latest batch
    counts: Mapping[Steps, int]  # of each optimizer's steps before it
    has_backward: bool = False
    infinite_slope: Event | None = None


class TracedSteps:
    def __init__(self, recorder: LoopRecorder, monitor: Monitor) -> None:
        self._recorder, self._monitor = recorder, monitor
        self._facts: list[tuple[Facts, Weights]] = []  # each with the weights that sat it out
        self._seen: set[Hashable] = set()
        self._step: _Step | None = None
        self._backward = contextlib.ExitStack()
        self._batches: list[object] = []  # the latest two, since Accelerate reads one ahead
        self._unused: list[object] = []  # the first since a pass: a Trainer fetches several
        self._rows: int | None = None
        self._begun = 0
        self._has_evaluated = False
        self.has_bad_gradient = False  # beside a finite loss, in one of these steps

    @property
    def is_tracing(self) -> bool:
        return self._step is not None

    def facts(self, timeline: Timeline) -> Iterator[Facts]:
        for facts, resting in self._facts:
            (run,) = facts.dry_runs
            weights = tuple(_pardoned(facts, resting, timeline))
            trains_others = run.trace.trains_others or _may_hand_over(timeline)
            trace = dataclasses.replace(run.trace, weights=weights, trains_others=trains_others)
            run = dataclasses.replace(run, trace=trace)
            yield dataclasses.replace(facts, dry_runs=(run,))

    def as_traced(self) -> list[Facts]:
        """The facts of each step, with no regard to the rest of the run."""
        return [facts for facts, _ in self._facts]

    def unseen(self, work: Callable[[], T]) -> T:
        """Do trainlab's own work, which is no part of the step."""
        __tracebackhide__ = True
        self._set_paused(True)
        try:
            return work()
        finally:
            self._set_paused(False)

    def note_batch(self, batch: object, rows: int | None) -> None:
        self._rows = rows
        self._batches = [*self._batches[-1:], batch] if self._begun < _MOST_STEPS else []
        self._unused = self._unused or self._batches[-1:]

    def before_forward(
        self, module: Module, called: nn.Module, place: Place, args: Args, kwargs: Kwargs
    ) -> None:
        has_graph = torch.is_grad_enabled()
        if step := self._step:
            again = step.began_at == (module.name, place) and (step.has_backward or not has_graph)
            # A teacher's pass with no graph is a part of the step. The model's own is not.
            if again or (has_graph and not step.has_graph and step.tracer.has_called_model):
                self.finish()
        self._has_evaluated |= not has_graph and bool(self._recorder.backward_passes)
        look = (module.name, place, called.training, has_graph, tuple(kwargs))
        is_new = (look, self._has_evaluated and has_graph) not in self._seen
        if self._begun < _MOST_STEPS:
            self._seen.add((look, self._has_evaluated and has_graph))
            if is_new and self._step is None:
                self._begin(module, place, args, kwargs)
        self._unused = []
        if step := self._step:
            step.has_graph |= has_graph
            if torch_hooks.is_compiled(called):
                step.tracer.go_blind("it is compiled")
            step.tracer.note_call(called, args, kwargs)

    def after_forward(self, output: object) -> None:
        if self._step is not None:
            self._step.tracer.note_output(output)

    def before_backward(self, loss: object) -> None:
        self._backward.close()
        if step := self._step:
            step.has_backward = True
            self._backward.enter_context(step.tracer.around_backward([loss], retained=False))

    def after_backward(self) -> None:
        self._backward.close()
        if (step := self._step) and not self.has_bad_gradient and step.tracer.has_bad_gradient:
            self.has_bad_gradient = True
            step.infinite_slope = self._monitor.attempt(_CHECK, replay.find_infinite_slope)

    def after_step(self) -> None:
        if self._step is not None and len(self._step.subject.optimizers()) == 1:
            self.finish()

    def finish(self, *, keep: bool = True) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        step.tracer.stop()
        self._backward.close()
        if reason := step.tracer.blind_because:
            self._monitor.skip("the operations of a step", f"they were not traced: {reason}")
        if keep and (step.has_backward or not reason):
            self._facts.append((_facts_of(step, self._recorder), _resting(step, self._recorder)))

    def _set_paused(self, paused: bool) -> None:
        if self._step is not None:
            self._step.tracer.is_paused = paused

    def _begin(self, module: Module, place: Place, args: Args, kwargs: Kwargs) -> None:
        self._begun += 1
        if torch._C._is_tracing() or any(map(torch_hooks.is_capturing, _tensors(args).values())):
            return
        recorder = self._recorder
        subject = subject_around(module.root(), recorder, trained=True)
        on_fault = functools.partial(self._monitor.note_fault, _CHECK)
        tracer = RealStepTracer(subject, recorder.timer, on_fault, recorder.note_comparison)
        tracer.is_paused = True
        inputs = {f"[{index}]": each for index, each in enumerate(args)} | kwargs
        fields = _as_the_loop_has_it([*self._unused, *self._batches], _tensors(inputs))
        tracer.feed(fields)
        number, has_graph = self._monitor.history.step + 1, torch.is_grad_enabled()
        batch = describe_fields(fields)
        began_at = (module.name, place)
        counts = {each: each.count for each in recorder.optimizers.all}
        self._step = _Step(subject, tracer, began_at, number, batch, has_graph, self._rows, counts)
        tracer.start()


def _tensors(batch: object) -> dict[str, torch.Tensor]:
    return {name: x for name, x in fields_of(batch).items() if isinstance(x, torch.Tensor)}


def _as_the_loop_has_it(
    batches: list[object], inputs: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """The loader's batch that the model is given, each field as the loop moved or scaled it."""
    for fields in map(_tensors, reversed(batches)):
        moved = {name: _among(name, tensor, inputs) for name, tensor in fields.items()}
        for name, loaded in fields.items():
            if moved[name] is None:
                free = (x for x in inputs.values() if all(x is not y for y in moved.values()))
                moved[name] = next((x for x in free if rescaling_between(loaded, x)), None)
        if any(
            x is not None and x.numel() > 1 and x.ne(x.flatten()[0]).any() for x in moved.values()
        ):
            variables = dict(_users_tensors())
            return {
                name: next(x for x in (moved[name], _among(name, x, variables), x) if x is not None)
                for name, x in fields.items()
            }
    return {name: tensor for name, tensor in inputs.items() if tensor.grad_fn is None}


def _users_tensors() -> Iterator[tuple[str, torch.Tensor]]:
    named = places.named_objects()
    return ((name, x) for name, x in named if type(x) is torch.Tensor and x.grad_fn is None)


def _among(
    name: str, tensor: torch.Tensor, others: Mapping[str, torch.Tensor]
) -> torch.Tensor | None:
    """The tensor itself, or else its copy on another device."""
    if any(other is tensor for other in others.values()):
        return tensor
    # A language model's ids and labels are equal, and only their names tell them apart.
    ordered = (others[each] for each in sorted(others, key=name.__ne__))
    alike = (x for x in ordered if (x.shape, x.dtype) == (tensor.shape, tensor.dtype))
    readable = (x for x in alike if is_readable(x) and is_readable(tensor))
    return next((x for x in readable if x.equal(tensor.to(x.device))), None)


def _facts_of(step: _Step, recorder: LoopRecorder) -> Facts:
    subject, training = step.subject, step.has_backward
    split = "train" if training else "eval"
    size = next((array.shape[0] for array in step.batch.values() if array.shape), 0)
    run = DryRun(split, training, tuple(range(size)), ({},) * size, step.batch, traced=True)
    trace = dataclasses.replace(step.tracer.trace(), infinite_slope=step.infinite_slope)
    if not _counts_examples(size, step.rows, trace):
        trace = dataclasses.replace(trace, time_first=())
    run = dataclasses.replace(run, step=step.number, trace=trace)
    tokenizer = None if subject.tokenizer is None else setup.describe_tokenizer(subject.tokenizer)
    loader = recorder.loaders.trained
    return Facts(
        names=subject.names,
        loop="step" if training else "forward",
        model=None
        if subject.model is None
        else setup.describe_model(subject.model, None, subject.names.model),
        other_models=setup.describe_other_models(subject),
        tokenizer=tokenizer,
        optimizers=describe_optimizers(subject) if training else (),
        data=(Data(split, training, f"{loader.name}.dataset" if loader and training else "data"),),
        dry_runs=(run,),
    )


def _counts_examples(size: int, rows: int | None, trace: Trace) -> bool:
    """Whether the batch's first axis is known to. A language model's is often time."""
    if rows is not None:
        return size == rows
    return any(call.target.shape in ((size,), (size, 1)) for call in trace.losses)


def _resting(step: _Step, recorder: LoopRecorder) -> Weights:
    """Of several optimizers, the weights of those that had no turn in this step."""
    alive = [each for each in recorder.optimizers.all if each.optimizer()]
    resting = (x.weights for x in alive if len(alive) > 1 and x.count == step.counts.get(x, 0))
    return frozenset().union(*resting)


def _may_hand_over(timeline: Timeline) -> bool:
    """One model's gradients to another's optimizer. Only a step shows that it does not."""
    is_too_early = bool(timeline.optimizers) and not (timeline.steps or timeline.finished)
    return bool(timeline.reached) and (is_too_early or bool(timeline.handed_over))


def _pardoned(facts: Facts, resting: Weights, timeline: Timeline) -> Iterator[Weight]:
    """Judge each weight by the whole run.

    One that an optimizer took up later, or that the loop updates by hand, is optimized. One that
    learns in other steps, as an actor beside its critic, is no part of this step's loss.
    """
    held = frozenset().union(*(each.weights for each in timeline.optimizers))
    in_turn = timeline.reached | resting
    places_of = {(each.model, each.name): place for place, each in enumerate(timeline.weights)}
    for weight in facts.dry_runs[0].trace.weights:
        model = weight.other_model or facts.names.model
        place = places_of.get((model, weight.name.removeprefix(f"{model}.")))
        learns = place is not None and (place in held or timeline.weights[place].changed)
        optimized = True if weight.optimized is False and learns else weight.optimized
        used = weight.used and not (weight.gradient is None and place in in_turn)
        yield dataclasses.replace(weight, optimized=optimized, used=used)
