"""Decide whether a batch looks bad, and find out by a rehearsal whether it is.

`looks_bad` relies on the usual names of fields and tables, so it never stops a run: Llama takes
more than its `max_position_embeddings`, and a multimodal model swaps placeholder ids out.
"""

import dataclasses
import numbers
import traceback
from collections.abc import Iterator

import torch
from torch import nn

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.subject import Subject
from trainlab.adapters.watcher import Forward, Inputs
from trainlab.facts.trace import Array, DryRun, Lookup
from trainlab.inspection import model_parts, processes
from trainlab.inspection.fields import fields_of, map_tensors
from trainlab.observing.batches import Batch
from trainlab.probes.assumed_lookups import assumed_lookups
from trainlab.probes.setup import describe_model
from trainlab.tracing.tracer import Tracer

_PLAIN = (torch.Tensor, numbers.Number, str, list, tuple, type(None))


def limits_of(model: nn.Module) -> Iterator[int]:
    """Yield every size that an id, a label or a length might have to stay under."""
    facts = describe_model(model, None)
    layers = list(model.modules())
    yield from (x.num_embeddings for x in layers if isinstance(x, nn.Embedding | nn.EmbeddingBag))
    linear_layers = [x for x in layers if isinstance(x, nn.Linear)]
    if linear_layers:
        yield linear_layers[-1].out_features
    yield from (table.rows for table in (facts.tokens, facts.head) if table)
    yield from (size for size in (facts.classes, facts.max_positions) if isinstance(size, int))


def looks_bad(model: nn.Module, batch: Batch) -> bool:
    facts = describe_model(model, None)
    arrays = {
        name: Array(name, ids.shape, str(ids.dtype), values=ids)
        for name, ids in batch.ids.items()
        if ids.ndim
    }
    if any(lookup.bad for lookup in assumed_lookups(facts, DryRun("", True, (), batch=arrays))):
        return True
    table = facts.positions
    longest = table.rows - table.offset if table else facts.max_positions
    lengths = (ids.shape[-1] for ids in batch.ids.values() if ids.ndim > 1)
    return isinstance(longest, int) and any(length > longest for length in lengths)


def rehearse(subject: Subject, forward: Forward, inputs: Inputs) -> Lookup | None:
    """Run `forward` on a copy of `inputs`, leaving no trace; return the first lookup that fails."""
    if not all(isinstance(part, _PLAIN) for part in fields_of(inputs).values()):
        return None  # the rehearsal would change an object such as a key-value cache
    subject.require_runnable()
    unasked = dataclasses.replace(subject, asked=False)
    with processes.alone(), rehearsal(unasked), torch.no_grad():
        copies = map_tensors(torch.clone, inputs)
        tracer = Tracer(subject)
        tracer.feed(copies)
        trace = tracer.traced(lambda: forward(copies))
    return next((lookup for lookup in trace.lookups if lookup.bad), None)


def failed_call(model: nn.Module | None, error: Exception) -> tuple[Forward, Inputs] | None:
    """Find the call of this model that the error came out of."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code is nn.Module._call_impl.__code__:
            module, args, kwargs = (frame.f_locals[x] for x in ("self", "args", "kwargs"))
            if isinstance(module, nn.Module) and module is model:
                return as_replayable(module, args, kwargs)
    return None


def as_replayable(
    model: nn.Module, args: tuple[object, ...], kwargs: Inputs
) -> tuple[Forward, Inputs]:
    """Return a function that repeats the call from named inputs, and the call's own inputs."""
    parameters = model_parts.forward_parameters(model).values() if args else ()
    known = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    unnamed = [f"[{index}]" for index in range(len(known), len(args))]
    names = known[: len(args)] + unnamed

    def forward(inputs: Inputs) -> object:
        return model(*(inputs[name] for name in names), **{name: inputs[name] for name in kwargs})

    return forward, {**dict(zip(names, args, strict=True)), **kwargs}
