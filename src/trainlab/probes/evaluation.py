"""Run the Trainer's own evaluation loop on the telling batches, and record what passes through."""

import contextlib
import dataclasses
import json
import numbers
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import psutil
import torch

from trainlab.facts.evaluation import EvalBatch, Evaluation, LossReturn, Misreading
from trainlab.facts.trace import Array, Failure, Stage
from trainlab.probes import cures, misreadings
from trainlab.probes.rehearsal import rehearsal
from trainlab.probes.tracing import Tracer
from trainlab.sandbox.object_graph import reach
from trainlab.sandbox.records import storage_key
from trainlab.source import last_return
from trainlab.subject import Subject, anatomy, loops, trainer
from trainlab.subject.fields import describe, fields_of, map_tensors, tensors_in
from trainlab.subject.splits import Batch, Split

_WHOLE_ROWS, _WHOLE_BATCHES = 64, 24  # a set this small is evaluated whole
_MOST_KEPT_BYTES = 256e6  # past this, one example of each batch is kept
# A metric that raises one of these on some rows would raise it on all of them.
_REGARDLESS_OF_ROWS = ("TypeError", "AttributeError", "NameError", "ModuleNotFoundError")


def telling_batches(split: Split, worst: Sequence[Batch], joined: bool) -> list[int]:
    """All of a small set; else the worst, the last and, if predictions are joined, the first."""
    count = split.batch_count
    if count is None:
        return [0, 1]
    if (
        joined
        and count <= _WHOLE_BATCHES
        and count * split.batch_size < _WHOLE_ROWS + split.batch_size
    ):
        return list(range(count))
    homes = (rows[0] // split.batch_size for rows in worst)
    chosen = {*((0, 1) if joined else ()), *homes, count - 1}
    return sorted(index for index in chosen if 0 <= index < count)


def evaluate(
    subject: Subject,
    split: Split,
    indices: Sequence[int],
    *,
    predict: bool = False,
    prepare: Callable[[], None] = lambda: None,
    on_batch: Callable[[int], None] = lambda done: None,
) -> Evaluation:
    """With `predict`, predictions are kept even if no metric asks for them, as `predict` does."""
    live, rows = subject.trainer, split.rows.count
    with rehearsal(subject, training=False):
        prepare()
        loops.set_up(subject, split, training=False)
        tracer = Tracer(subject)
        recorder = _Recorder(subject, split, indices, tracer, predict, on_batch)
        remainder = 0 if rows is None or split.drop_last else rows % split.batch_size
        metrics: dict[str, Any] = {}
        trace = tracer.traced(
            lambda: metrics.update(
                trainer.evaluate(live, recorder.batches(), remainder, split.name)
            )
        )
    whole = len(indices) == split.batch_count and not recorder.thinned
    known = trace.failure is None and not trainer.overrides(live, "evaluate")
    failure = trace.failure
    in_doubt = failure and failure.stage == "compute_metrics" and not (whole or recorder.cure)
    doubt = None if known else "it may need your own evaluate"
    if failure and in_doubt and failure.error not in _REGARDLESS_OF_ROWS:
        doubt = f"it raises {failure.error} on a part of the set, and may need all of it"
    elif failure and _may_need_a_run(subject, failure):
        doubt = f"it raises {failure.error} before training, and may need what a run leaves"
    elif failure:
        doubt = None
    if doubt:
        trace = dataclasses.replace(trace, failure=None)
    batches = _with_joins(recorder.seen) if live.args.eval_do_concat_batches else recorder.seen
    dropped = rows % split.batch_size if rows and split.drop_last else 0
    kept = [array for batch in batches for array in batch.predictions]
    device = kept[0].device if kept and not live.args.eval_accumulation_steps else "cpu"
    return Evaluation(
        split=split.name,
        batch_size=split.batch_size,
        rows=rows,
        batches=tuple(batches),
        whole=whole,
        dropped=dropped,
        returned=recorder.returned,
        received=recorder.received,
        predicted=None if trace.failure else _predicted(batches, split.batch_count, remainder),
        metrics={k: float(v) for k, v in metrics.items() if isinstance(v, numbers.Real)} or None,
        metrics_known=known,
        doubt=doubt,
        cure=recorder.cure,
        metrics_type=recorder.metrics_type,
        unsaveable={k: type(v).__name__ for k, v in metrics.items() if not _is_json(v)},
        misreading=recorder.reading if isinstance(recorder.reading, Misreading) else None,
        scores_perfectly=recorder.reading == "perfect",
        kept_bytes=_projected_bytes(batches, (rows or 0) - dropped),
        kept_on=device,
        free_bytes=_free_bytes(device),
        trace=trace,
    )


def _may_need_a_run(subject: Subject, failure: Failure) -> bool:
    """Whether `compute_metrics` may have missed the Trainer's log, or a callback's notes."""
    live = subject.trainer
    missing = failure.error in ("AttributeError", "IndexError", "KeyError")
    if failure.stage != "compute_metrics" or not missing or not subject.asked:
        return False
    held = {id(thing) for _, thing in reach({"compute_metrics": live.compute_metrics})}
    keepers = (live, *trainer.users_callbacks(live))
    return not trainer.has_begun(live) and not held.isdisjoint(map(id, keepers))


class _Recorder:
    """Stands between the Trainer's loop and the user's functions, for one rehearsal."""

    def __init__(
        self,
        subject: Subject,
        split: Split,
        indices: Sequence[int],
        tracer: Tracer,
        predict: bool,
        on_batch: Callable[[int], None],
    ) -> None:
        self.seen: list[EvalBatch] = []
        self.returned: LossReturn | None = None
        self.received: tuple[Array, ...] = ()
        self.cure: cures.Cure | None = None
        self.metrics_type: str | None = None
        self.reading: misreadings.Reading = None
        self.thinned = False
        self._subject, self._split, self._indices = subject, split, indices
        self._tracer, self._on_batch = tracer, on_batch
        self._output_names: dict[int, str] = {}
        live = subject.trainer
        self._compute_loss, live.compute_loss = live.compute_loss, self._record_loss
        self._step, live.prediction_step = live.prediction_step, self._record_step
        self._preprocess = live.preprocess_logits_for_metrics
        live.preprocess_logits_for_metrics = None
        # A user's own `evaluate` may give `compute_metrics` something else than the loop does.
        self._metrics = None if trainer.overrides(live, "evaluate") else live.compute_metrics
        if predict or live.compute_metrics is not None:
            live.compute_metrics = self._record_metrics
        if predict:
            live.args.prediction_loss_only = False

    def batches(self) -> Iterator[tuple[Any, bool]]:
        for done, index in enumerate(self._indices):
            self._on_batch(done)
            self._tracer.stage = "reading rows"
            if not (rows := self._split.rows.fetch(self._split.batch(index))):
                return
            self._tracer.stage = "collating"
            batch = self._split.collate(rows)
            self._tracer.feed(batch)
            last = index + 1 == self._split.batch_count
            self.seen.append(EvalBatch(index, len(rows), last))
            yield batch, last or (index == self._indices[-1] and self._split.batch_count is None)

    @contextlib.contextmanager
    def _stage(self, stage: Stage) -> Iterator[None]:
        self._tracer.stage = stage
        yield
        self._tracer.stage = "joining predictions"

    def _record_loss(self, *args: Any, **kwargs: Any) -> Any:
        result = self._compute_loss(*args, **kwargs)
        if kwargs.get("return_outputs"):
            outputs = result[1] if isinstance(result, tuple | list) and len(result) == 2 else None
            parts = {} if outputs is None else fields_of(outputs)
            self._output_names = {
                storage_key(part): name for name, part in parts.items() if torch.is_tensor(part)
            }
            custom = trainer.overrides(self._subject.trainer, "compute_loss")
            self.returned = self.returned or LossReturn(
                "loss alone" if torch.is_tensor(result) else _form_of(outputs),
                tuple(describe(name, part, values=False) for name, part in parts.items()),
                custom,
                last_return(self._compute_loss) if custom else None,
            )
        return result

    def _record_step(self, *args: Any, **kwargs: Any) -> Any:
        with self._stage("evaluation"):
            loss, predictions, labels = self._step(*args, **kwargs)
        if predictions is None:
            return loss, predictions, labels
        if self._preprocess is not None:
            with self._stage("preprocess_logits_for_metrics"):
                predictions = self._preprocess(predictions, labels)
        batch = self.seen[-1] = dataclasses.replace(
            self.seen[-1],
            predictions=self._described("predictions", predictions),
            labels=self._described("labels", labels),
        )
        held = sum(array.nbytes for seen in self.seen for array in seen.predictions)
        by_example = all(x.shape[:1] == (batch.examples,) for x in batch.predictions + batch.labels)
        if held > _MOST_KEPT_BYTES and by_example:
            self.thinned = True
            predictions, labels = map_tensors(lambda x: x[:1].clone(), (predictions, labels))
        return loss, predictions, labels

    def _described(self, role: str, kept: Any) -> tuple[Array, ...]:
        tensors = tensors_in(fields_of(kept).values())
        names = self._output_names if role == "predictions" else {}
        named = ((names.get(storage_key(x), role), x) for x in tensors)
        return tuple(describe(role if n == "batch" else n, x, values=False) for n, x in named)

    def _record_metrics(self, result: Any, **kwargs: Any) -> Any:
        given = {"predictions": result.predictions, "label_ids": result.label_ids}
        self.received = tuple(describe(name, x, values=False) for name, x in _leaves(given))
        if self._metrics is None:
            return {}
        self._tracer.stage = "compute_metrics"
        try:
            metrics = self._metrics(result, **kwargs)
        except Exception:
            if not kwargs:  # a batched metric keeps state, so a second call would not be the same
                self.cure = cures.find(self._metrics, result, self._subject.tokenizer)
            raise
        if not kwargs:
            self.metrics_type = None if isinstance(metrics, Mapping) else type(metrics).__name__
            next_token = anatomy.predicts_next_token(self._subject.model)
            self.reading = misreadings.find(self._metrics, result, next_token)
        return metrics


def _leaves(given: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, part in given.items():
        if isinstance(part, tuple | list):
            yield from _leaves({f"{name}[{index}]": each for index, each in enumerate(part[:8])})
        else:
            yield name, part


def _is_json(value: object) -> bool:
    try:
        json.dumps(value)
    except TypeError:
        return False
    return True


def _form_of(outputs: Any) -> Any:
    forms = {torch.Tensor: "tensor", dict: "mapping", tuple: "sequence", list: "sequence"}
    return next((form for kind, form in forms.items() if isinstance(outputs, kind)), "other")


def _with_joins(batches: list[EvalBatch]) -> list[EvalBatch]:
    """Trainer joins along the first axis, pads the second, and needs the others equal."""
    widths: dict[int, int] = {}
    judged = []
    for batch in batches:
        joins, remark = True, ""
        pairs = zip(batches[0].predictions, batch.predictions, strict=False)
        for place, (first, this) in enumerate(pairs):
            was, now = first.shape or (1,), this.shape or (1,)
            if len(was) != len(now):
                joins, remark = False, f"rank {len(now)} meets rank {len(was)}"
            elif was[2:] != now[2:]:
                joins, remark = False, f"{this.name} {now} meets {was}"
            elif len(now) > 1:
                if widths.setdefault(place, now[1]) != now[1] and not remark:
                    remark = f"padded to {max(widths[place], now[1]):,}"
                widths[place] = max(widths[place], now[1])
            if not joins:
                break
        judged.append(dataclasses.replace(batch, joins=joins, remark=remark))
    return judged


def _predicted(batches: Sequence[EvalBatch], count: int | None, remainder: int) -> int | None:
    if count is None or not batches or batches[0].predicted is None:
        return None
    seen = {batch.index: batch.predicted or 0 for batch in batches}
    if remainder and count - 1 in seen:
        seen[count - 1] = min(seen[count - 1], remainder)
    return sum(seen.values()) + (count - len(seen)) * batches[0].predicted


def _projected_bytes(batches: Sequence[EvalBatch], rows: int) -> int:
    """Every row ends up padded to the widest batch."""
    per_row = (sum(x.nbytes for x in b.predictions + b.labels) / b.examples for b in batches)
    return int(np.max([0, *per_row]) * rows)


def _free_bytes(device: str) -> int:
    if device.startswith("cuda"):
        return torch.cuda.mem_get_info(device)[0]
    return psutil.virtual_memory().available
