"""Stop a bad id, label or length before it reaches a kernel.

The guard stops a run only when it sees an index outside the table that is about to be indexed,
at the kernel or in a rehearsal. Reading indices on a GPU forces a synchronisation,
so the guard reads them only while it is on alert: for the first steps, and after an unusual batch.
A batch is unusual when its ids or lengths fall in a range that no earlier batch reached.
"""

import collections
import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from trainlab import sandbox
from trainlab.adapters.subject import Subject
from trainlab.adapters.watcher import Forward, Inputs
from trainlab.facts.trace import Lookup
from trainlab.finding import TrainingStopped
from trainlab.inspection.fields import is_readable
from trainlab.observing import bad_index, batch_screening, batches, torch_hooks
from trainlab.observing.batches import Batch
from trainlab.observing.id_ranges import SeenRanges
from trainlab.observing.monitor import Monitor
from trainlab.observing.splits import Splits
from trainlab.patching import Patch
from trainlab.simulated_gpu import is_simulating
from trainlab.tracing.failures import is_out_of_memory

_ALERT_STEPS = 2  # Accelerate reads one batch ahead, so a batch may be for the step after this
_MOST_UNUSUAL_BATCHES = 32


class Guard:
    def __init__(
        self,
        read_subject: Callable[[], Subject],
        monitor: Monitor,
        on_unusual_batch: Callable[[Batch], None] | None = None,
    ) -> None:
        """`on_unusual_batch` is called with each batch that puts the guard on alert."""
        self._read_subject, self._monitor = read_subject, monitor
        self._on_unusual_batch = on_unusual_batch
        self.rows: Sequence[object] | None = None  # of the latest batch that a loader gave
        self._loader_ranges, self._forward_ranges = SeenRanges(), SeenRanges()
        self._unusual_batches: collections.deque[Batch] = collections.deque(
            maxlen=_MOST_UNUSUAL_BATCHES
        )
        self._unusual_inputs: list[Batch] = []  # of the model's latest such call
        self._alert_until = monitor.history.step + _ALERT_STEPS
        self._splits = Splits(read_subject)
        self._catching_errors = functools.partial(monitor.listening, "the guard")

    @property
    def alert(self) -> bool:
        return self._monitor.history.step < self._alert_until

    @property
    def screens_calls(self) -> bool:
        """Whether `before_forward` has work to do. Once a loader is seen, its batches are read."""
        return self.alert or not self._unusual_batches

    def patches(self) -> list[Patch]:
        return [
            *torch_hooks.on_batch(self._catching_errors(self._on_batch)),
            *torch_hooks.on_indexing(self._catching_errors(self._on_indexing), self._can_wait),
        ]

    def add_model(self, model: torch.nn.Module | None) -> None:
        """Learn the sizes of its tables, and be on alert for its first steps."""
        if model is not None:
            self._alert_until = self._monitor.history.step + _ALERT_STEPS
            self._catching_errors(self._learn_limits)(model)

    def before_forward(self, model: torch.nn.Module, forward: Forward, inputs: Inputs) -> None:
        """Rehearse the pass, since the hooks miss indices in a graph, a `gather` or a slice."""
        __tracebackhide__ = True
        if self.screens_calls and not sandbox.is_running():
            self._catching_errors(self._screen)(model, forward, inputs)

    def after_failure(self, error: Exception, forward: Forward, inputs: Inputs) -> None:
        """The pass has raised. If an index was the cause, say that in place of torch's error."""
        __tracebackhide__ = True
        cannot_run = is_out_of_memory(error) or "CUDA error" in str(error)
        if not (cannot_run or isinstance(error, TrainingStopped)):
            self._catching_errors(self._rehearse)(forward, inputs)

    @contextlib.contextmanager
    def explaining(self, model: Callable[[], torch.nn.Module | None]) -> Iterator[None]:
        """If a call of this model ends the block, treat it as `after_failure` does."""
        try:
            yield
        except (IndexError, RuntimeError) as error:
            if call := batch_screening.failed_call(model(), error):
                self.after_failure(error, *call)
            raise

    def _learn_limits(self, model: torch.nn.Module) -> None:
        for rows in batch_screening.limits_of(model):
            self._loader_ranges.add_limit(rows)
            self._forward_ranges.add_limit(rows)

    def _on_batch(self, loaded: object, dataset: object, rows: Sequence[object] | None) -> None:
        self.rows = self.rows if dataset is None else rows
        self._splits.note_batch(dataset, self._monitor.history.step)
        batch = batches.read(loaded, wait=False, dataset=dataset, rows=rows)
        if self._loader_ranges.add_batch(batch.ids, batch.shapes):
            self._unusual_batches.append(batch.copy())
            self._alert_until = self._monitor.history.step + _ALERT_STEPS
            if self._on_unusual_batch:
                self._on_unusual_batch(batch)

    def _can_wait(self, indices: torch.Tensor) -> bool:
        """A kernel on the CPU raises by itself, and no harm is done."""
        return indices.is_cpu and not self.alert and not is_simulating()

    def _on_indexing(self, indexing: torch_hooks.Indexing) -> None:
        indices, table, rows, ignored = indexing
        if indices.dtype not in batches.INDEX_TYPES or not indices.numel():
            return
        if not (is_readable(indices) and is_readable(table)):
            return
        if ignored is None or self.alert:  # a contrastive loss has a class for each example
            self._loader_ranges.add_limit(rows, ignored)
        if not self._may_read(indices):
            return
        ids = indices.numpy(force=True)
        if ids.view(f"u{ids.itemsize}").max() < rows:  # unsigned, a negative one is large
            return
        counted = ids if ignored is None else ids[ids != ignored]
        if counted.size and not 0 <= counted.min() <= counted.max() < rows:
            lookup = bad_index.lookup_of(self._read_subject(), indexing, ids)
            fallback = Batch({} if self._unusual_batches else {"the indices": ids})
            self._stop(lookup, ids, fallback)

    def _may_read(self, indices: torch.Tensor) -> bool:
        if self.alert:
            return not torch_hooks.is_capturing(indices)
        if self._unusual_batches:  # this far inside a call, a simulated GPU's tensor says "cpu"
            return indices.is_cpu and not is_simulating()
        if not indices.is_cpu:
            reason = (
                "no DataLoader showed them on the host, and reading them would wait for the GPU"
            )
            self._monitor.skip("ids after the first steps", reason)
        return indices.is_cpu

    def _screen(self, model: torch.nn.Module, forward: Forward, inputs: Inputs) -> None:
        batch = batches.read(inputs, wait=self.alert or is_simulating())
        if not batch.ids or not self._forward_ranges.add_batch(batch.ids, batch.shapes):
            return
        self._unusual_inputs = [batch.copy()]
        if torch_hooks.is_compiled(model) or batch_screening.looks_bad(model, batch):
            self._rehearse(forward, inputs)

    def _rehearse(self, forward: Forward, inputs: Inputs) -> None:
        if lookup := batch_screening.rehearse(self._read_subject(), forward, inputs):
            batch = batches.read(inputs, wait=True)
            self._stop(lookup, batch.ids.get(lookup.field or ""), batch)

    def _stop(self, lookup: Lookup, seen: np.ndarray | None, fallback: Batch) -> None:
        if sandbox.is_running():
            return
        step, training = self._monitor.history.step, self._splits.is_training()
        moment = f"at step {step + 1:,}" if training else f"in evaluation after step {step:,}"
        candidates = [*filter(self._splits.is_current, self._unusual_batches)]
        candidates += [fallback] if candidates else [*self._unusual_inputs, fallback]
        split = "train" if training else "eval"
        found = bad_index.finding_for(self._read_subject(), lookup, seen, candidates, moment, split)
        if reported := self._monitor.add(found):
            # The loop may catch this and go on to the next batch, which may be as bad.
            self._loader_ranges.forget()
            self._forward_ranges.forget()
            message = f"trainlab stopped the run {moment}.\n\n{reported}"
            raise TrainingStopped(message, reported) from None
