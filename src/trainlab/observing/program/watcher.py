"""Follow whatever trains within a block, and apply the rules as the facts come in."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Container, Iterator
from typing import Any

from torch import nn
from torch.optim import Optimizer

from trainlab.adapters.subject import Subject
from trainlab.crash.explain import diagnose_crash, original, why_not_a_training_failure
from trainlab.engine.verdict import Verdict, judge
from trainlab.facts import Facts
from trainlab.facts.crash import Crash
from trainlab.finding import Finding, StepsAreOver, TrainingStopped
from trainlab.inspection import model_parts
from trainlab.observing import batch_screening
from trainlab.observing.guard import Guard
from trainlab.observing.monitor import UNTITLED, Monitor
from trainlab.observing.program import replay
from trainlab.observing.program.first_nan import FirstNan
from trainlab.observing.program.meters import METERS
from trainlab.observing.program.meters.meter import Meter
from trainlab.observing.program.objects import subject_around
from trainlab.observing.program.traced_steps import TracedSteps
from trainlab.observing.rate_limit import RateLimit
from trainlab.observing.steps import StepCounter
from trainlab.patching import applied
from trainlab.rules.gradients.finite import NON_FINITE_LOSS
from trainlab.rules.gradients.flow import GRAPH_CUT
from trainlab.rules.loop.optimizers import OPTIMIZER_HOLDS_OTHER_MODEL
from trainlab.rules.loop.order import GRADIENTS_LEAK, STEP_WITHOUT_GRADIENTS
from trainlab.rules.optimizers.steps import OPTIMIZER_MISSES_PARAMETERS
from trainlab.tracing.failures import failure_from
from trainlab.tracing.loop.follower import Follower
from trainlab.tracing.loop.hooks import recording
from trainlab.tracing.loop.models import Module
from trainlab.tracing.loop.places import Place
from trainlab.tracing.loop.recorder import LoopRecorder
from trainlab.tracing.torch_call import Args, Kwargs

_FIRST_VERDICT = 3  # backward passes, by when an update that is written by hand has shown
_SECONDS_BETWEEN_VERDICTS = 10.0


class ProgramWatcher(Follower):
    def __init__(
        self,
        ignore: Container[str],
        most_steps: int | None = None,
        say: Callable[[Finding], None] | None = None,
    ) -> None:
        self.monitor = Monitor(UNTITLED, ignore, say)
        self._ignore, self._most_steps = ignore, most_steps
        self._recorder: LoopRecorder | None = None

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self.monitor.begin()
        self._recorder = recorder = LoopRecorder(self)
        self._traced = TracedSteps(recorder, self.monitor)
        self._guard = Guard(self._subject, self.monitor, lambda _: recorder.follow_again())
        self._meters = [meter(recorder, self.monitor) for meter in METERS]
        self._is_step_followed = False
        self._model: Callable[[], nn.Module | None] = lambda: None  # the latest to be called
        self._models: weakref.WeakSet[Module] = weakref.WeakSet()
        self._nan = FirstNan(self.monitor.history)
        self._verdict_due = _FIRST_VERDICT
        self._verdict_limit = RateLimit(_SECONDS_BETWEEN_VERDICTS)
        counter = StepCounter(None, self.monitor, joins_step=recorder.name_if_it_joins)
        error: BaseException | None = None
        try:
            with (
                self._guard.explaining(lambda: self._model()),
                counter.counted(),
                applied(self._guard.patches()),
                recording(recorder, self._attempt),
            ):
                yield
        except BaseException as raised:
            error = raised
            raise
        finally:
            self.monitor.catching_errors("the loop's order", self._conclude)(error)

    def end(self, error: BaseException | None) -> None:
        self.monitor.end(None if _is_success(error) else error)

    def explain(self, error: Exception) -> None:
        """Name the cause of the crash that ended the block, unless the loop's order has."""
        cause = original(error)
        if isinstance(cause, TrainingStopped) or self.monitor.has_cause:
            return
        if why_not_a_training_failure(cause):
            return
        if diagnosis := self.monitor.attempt("the crash", lambda: diagnose_crash(cause)):
            self.monitor.add_cause(diagnosis.report.findings)
            self.monitor.revise("the crash", (), facts=diagnosis.facts)

    # What the recorder tells of.

    def before_batch(self) -> None:
        self._traced.finish()

    def on_batch(self, batch: object) -> None:
        rows = self._guard.rows
        self._traced.note_batch(batch, None if rows is None else len(rows))
        self._tell_meters(lambda meter: meter.on_batch(batch))

    def on_forward(
        self, module: Module, called: nn.Module, place: Place, args: Args, kwargs: Kwargs
    ) -> None:
        __tracebackhide__ = True
        self._model = module.root
        if module not in self._models:
            self._models.add(module)
            self._guard.add_model(module.root())
            self.monitor.name_after(module.model)
        if self._guard.screens_calls:
            inner = model_parts.unwrapped(called)
            self._guard.before_forward(called, *batch_screening.as_replayable(inner, args, kwargs))
        self._tell_meters(lambda meter: meter.on_forward(module, called, place, args, kwargs))
        self._traced.before_forward(module, called, place, args, kwargs)

    def after_forward(self, called: nn.Module, args: Args, kwargs: Kwargs, output: object) -> None:
        __tracebackhide__ = True
        if isinstance(output, IndexError | RuntimeError):
            self._traced.finish(keep=False)
            inner = model_parts.unwrapped(called)
            self._guard.after_failure(output, *batch_screening.as_replayable(inner, args, kwargs))
        self._traced.after_forward(output)
        self._tell_meters(lambda meter: meter.after_forward(called, args, kwargs, output))

    def on_loss(self, function: str, scores: object, target: object) -> None:
        self._tell_meters(lambda meter: meter.on_loss(function, scores, target))

    def before_backward(self, loss: object) -> None:
        self._tell_meters(lambda meter: meter.before_backward(loss))
        self._traced.before_backward(loss)
        self._nan.before_backward(loss)

    def after_backward(self) -> None:
        self._traced.after_backward()
        passes = self._loop.backward_passes
        if passes == 1:
            self.monitor.catching_errors("the rows of the data", self._scan)()
        self._tell_meters(lambda meter: meter.after_backward())
        self._look_for_nan()
        if not self._traced.is_tracing or passes > 4 * _FIRST_VERDICT:
            self._judge_if_due(passes)
        if not self._loop.optimizers.all:
            self._stop_if_over(passes)

    def before_counted_backward(self, loss: object) -> None:
        self._nan.before_backward(loss)

    def after_counted_backward(self) -> None:
        self._look_for_nan()

    def before_step(self, optimizer: Optimizer) -> None:
        self._is_step_followed = True
        self._tell_meters(lambda meter: meter.before_step(optimizer))

    def after_step(self) -> None:
        self._traced.after_step()
        if self._is_step_followed:
            self._is_step_followed = False
            self._tell_meters(lambda meter: meter.after_step())
        if not self._loop.backward_passes and self._loop.steps == _FIRST_VERDICT:
            self._judge()
        self._stop_if_over(self._loop.steps)

    # Its own work.

    @property
    def _loop(self) -> LoopRecorder:
        assert self._recorder is not None
        return self._recorder

    def _attempt(self, work: Callable[[], Any]) -> Any:
        __tracebackhide__ = True
        return self.monitor.attempt("the loop's order", self._traced.unseen, work)

    def _tell_meters(self, tell: Callable[[Meter], None]) -> None:
        """A meter with a fault is heard of under `skipped`, and spares the others."""
        for meter in self._meters:
            self.monitor.attempt(meter.check, tell, meter)

    def _subject(self) -> Subject:
        return subject_around(self._model(), self._loop, trained=False)

    def _stop_if_over(self, steps: int) -> None:
        if self._most_steps is not None and steps >= self._most_steps:
            raise StepsAreOver

    def _scan(self) -> None:
        report = replay.scan_data(self._ignore)
        self.monitor.revise("the data", report.findings, facts=report._facts)
        for skipped in report.skipped:
            self.monitor.skip(*skipped)

    def _look_for_nan(self) -> None:
        if self._nan.is_news():
            self._loop.follow_again()
            self.monitor.catching_errors("where the NaN began", self._trace_nan)()

    def _trace_nan(self) -> None:
        if self._traced.has_bad_gradient:  # which is the cause, and has spoilt the weights
            self._judge()
        elif facts := self._nan.traced(self._guard.rows):
            for found in self._verdict(facts).findings:
                if found.code == NON_FINITE_LOSS.name:
                    self.monitor.add(found)

    def _judge_if_due(self, passes: int) -> None:
        """Often at first, since that is when a bad run is best stopped."""
        if passes >= self._verdict_due:
            self._verdict_due = passes + max(2, passes // 2)
            self._judge()
        elif passes > _FIRST_VERDICT:
            self._verdict_limit.run(self._judge)

    def _conclude(self, error: BaseException | None) -> None:
        self._traced.finish(keep=error is None or isinstance(error, StepsAreOver))
        crash = None
        if isinstance(error, Exception):
            crash = Crash(failure_from(error, "training"))
        self._judge(
            finished=_is_success(error) and not isinstance(error, StepsAreOver), crash=crash
        )
        self._recorder = None

    def _judge(self, *, finished: bool = False, crash: Crash | None = None) -> None:
        timeline = self._loop.timeline(finished=finished)
        steps = list(self._traced.facts(timeline))
        first = next((each for each in steps if each.training_runs), Facts())
        facts = dataclasses.replace(first, observed=timeline)
        for meter in self._meters:
            facts = self.monitor.attempt(meter.check, meter.add_to, facts) or facts
        verdicts = [self._verdict(x) for x in (facts, *(x for x in steps if x is not first))]
        if crash is not None:
            verdict = self._verdict(Facts(observed=timeline, crash=crash))
            if verdict.explains_crash:
                self.monitor.add_cause(verdict.findings[:1])
        findings = _causes([found for verdict in verdicts for found in verdict.findings])
        checks = [check for verdict in verdicts for check in verdict.checks]
        self.monitor.revise("the loop", findings, checks, facts)

    def _verdict(self, facts: Facts) -> Verdict:
        return judge(facts, self._ignore, self.monitor.attempt)


def _causes(findings: list[Finding]) -> list[Finding]:
    """An optimizer on the wrong model makes one step look cut, idle or leaky as well."""
    if all(found.code != OPTIMIZER_HOLDS_OTHER_MODEL.name for found in findings):
        return findings
    effects = (GRAPH_CUT, OPTIMIZER_MISSES_PARAMETERS, STEP_WITHOUT_GRADIENTS, GRADIENTS_LEAK)
    return [found for found in findings if all(found.code != each.name for each in effects)]


def _is_success(error: BaseException | None) -> bool:
    exits_well = isinstance(error, SystemExit) and error.code in (None, 0)
    return error is None or exits_well or isinstance(error, StepsAreOver)
