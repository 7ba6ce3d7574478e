"""The loss is finite, its gradient reaches the weights, and the optimizer holds those weights."""

import math
import re
from collections.abc import Iterator, Sequence

from trainlab.facts import Facts
from trainlab.facts.data import IGNORED
from trainlab.facts.trace import Array, Event, Trace, Weight
from trainlab.finding import Finding, Fix
from trainlab.fixes import optimizer, placement, settings
from trainlab.rules.labels import nothing_counts
from trainlab.rules.phrases import batch_of, in_rows, means_to_train, ran
from trainlab.rules.rule import finding, rule
from trainlab.wording import counted, listed, quoted

# No one converts between two layers in order to stop the gradient, as they do with `detach`.
_CONVERSIONS = ("numpy", "__array__", "tolist", "tensor")
_LARGEST_RATE = 100  # plain SGD on language models goes up to 30; "2e5" lacks its minus sign


def _backward(facts: Facts) -> Trace | None:
    """The first trace that reached the backward pass on the data as it is."""
    traces = (run.trace for run in facts.training_runs)
    return next((x for x in traces if x.weights and not any(y.bad for y in x.lookups)), None)


def _modules(weights: Sequence[Weight]) -> str:
    return listed(
        dict.fromkeys(weight.name.rpartition(".")[0] or weight.name for weight in weights)
    )


@rule(
    "the model knows all its layers",
    "unregistered-layers",
    view="Gradients",
    needs=ran,
    crashes=True,
)
def registration(facts: Facts) -> Iterator[Finding]:
    trace = _backward(facts)
    hidden = [x.name for x in trace.weights if not x.registered and x.gradient] if trace else []
    strays = [
        (failure, operand)
        for failure in facts.failures
        for operand in failure.operands
        if operand.stray and operand.root == "unregistered" and operand.learned
    ]
    paths = hidden + [operand.origin for _, operand in strays]
    for holder in dict.fromkeys(path.partition("[")[0] for path in paths):
        path = next(path for path in paths if path.startswith(holder))
        kind = "Dict" if re.match(r"\[['\"]", path[len(holder) :]) else "List"
        wrapper = ("Parameter" if path.endswith("]") else "Module") + kind
        attribute = holder.rpartition(".")[2]
        code, what = f"nn.{wrapper}(self.{attribute})", f"a plain {kind.lower()}"
        if path == holder:
            code, what = f"nn.Parameter(self.{attribute})", "a plain tensor"
        harm = "The optimizer does not train it, and checkpoints do not hold it."
        if strays:
            failure, stray = strays[0]
            harm = f"model.to() passed it by, so {stray.origin} is still on {stray.array.device}."
        yield finding(
            "error",
            "unregistered-layers",
            f"{holder} is {what}, so it is missing from the model's parameters",
            harm,
            at=strays[0][0].line if strays else None,
            fix=Fix(
                f"self.{attribute} = {code}  # in __init__",
                placement.register_layers(holder) if path.count("[") == 1 else None,
            ),
        )


@rule(
    "the loss's gradient reaches the weights",
    "nothing-trainable",
    "graph-cut",
    "loss-not-scalar",
    view="Gradients",
    needs=lambda facts: _backward(facts) and means_to_train(facts),
    crashes=True,
)
def gradient_flow(facts: Facts) -> Iterator[Finding]:
    trace = _backward(facts)
    if trace is None or (facts.devices and any(x.offloaded for x in facts.devices.tensors)):
        return
    failure = trace.failure
    if failure and failure.stage == "the backward pass" and "scalar outputs" in failure.text:
        yield finding(
            "error",
            "loss-not-scalar",
            f"the loss has the shape {trace.loss_shape}, and backward() needs one number",
            "The loss was not reduced, or the model's first output is its logits and not a loss.",
            at=failure.line,
            fix=Fix("loss = loss.mean()"),
        )
        return
    if failure and "require grad" not in failure.text:
        return
    trainable = [weight for weight in trace.weights if weight.trainable]
    if not trainable:
        if failure or facts.loop == "trainer":
            yield _nothing_trainable(facts, len(trace.weights))
        return
    flat = any(cut.operation in ("round", "sign", "floor", "ceil") for cut in trace.cuts)
    reached = [x for x in trainable if (x.gradient if flat else x.gradient is not None)]
    missed = [weight for weight in trainable if weight.used and weight.gradient is None]
    inner = [x for x in trace.cuts if x.operation in _CONVERSIONS and x.detail]
    if not reached:
        yield _cut(facts, "no gradient reaches the model: the loss is cut off from it", trace.cuts)
    elif missed and inner:
        yield _cut(facts, f"no gradient reaches {_modules(missed)}: the graph is cut", inner)


def _nothing_trainable(facts: Facts, count: int) -> Finding:
    model, adapter = facts.names.model, facts.model.adapter if facts.model else None
    cause, fix = None, Fix(f"{model}.requires_grad_(True)  # or only the layers to be trained")
    if adapter and adapter.frozen:
        cause = (
            f"PEFT loaded the adapter {quoted(adapter.name)} for inference, as it does by default."
        )
        code = "PeftModel.from_pretrained(base, folder, is_trainable=True)"
        fix = Fix(code, settings.thaw_adapter(adapter.name))
    elif facts.model and facts.model.quantised:
        cause = "Quantised weights cannot be trained themselves."
        fix = Fix(f"{model} = get_peft_model({model}, LoraConfig(...))")
    message = f"all {count:,} parameters are frozen, so there is nothing to train"
    return finding("error", "nothing-trainable", message, cause, fix=fix)


def _cut(facts: Facts, message: str, cuts: Sequence[Event]) -> Finding:
    cut = next((x for x in cuts if x.by_user or x.operation == "no_grad"), None)
    cause = "The loss does not depend on any trainable parameter of this model."
    code = "# Compute the loss from this model's output, with torch operations only."
    if cut and cut.operation == "no_grad":
        cause = "The forward pass runs with gradients off: under no_grad, or in a checkpointed "
        cause += "block whose inputs need none."
        code = f"# Remove no_grad. With gradient checkpointing:\n{facts.names.model}.enable_input_require_grads()"
    elif cut:
        name = {"tensor": "torch.tensor()", "data": ".data"}.get(cut.operation)
        cause = f"{name or '.' + cut.operation.strip('_') + '()'} lets no gradient through. "
        cause += "Setting requires_grad=True on the result hides the error and connects nothing."
        code = "# Keep the tensors themselves: torch.stack(values), not torch.tensor(values)."
        if cut.operation in ("argmax", "round", "sign", "floor", "ceil", "long", "int"):
            code = f"# Give the loss the scores from before {cut.operation}."
        elif cut.operation in ("detach", "data"):
            code = f"# Remove .{cut.operation} from what the loss is computed on."
    return finding(
        "error", "graph-cut", message, cause, at=cut.line if cut else None, fix=Fix(code)
    )


@rule(
    "the optimizer holds the parameters that get gradients",
    "optimizer-misses-parameters",
    view="Gradients",
    needs=lambda facts: (trace := _backward(facts)) and trace.weights[0].optimized is not None,
)
def optimizer_holds(facts: Facts) -> Iterator[Finding]:
    trace = _backward(facts)
    learning = (
        [x for x in trace.weights if x.registered and x.gradient is not None] if trace else []
    )
    if not (missing := [weight for weight in learning if weight.optimized is False]):
        return
    stale, sure = facts.stale_parameters, bool(facts.stale_parameters) or missing == learning
    names = facts.names
    cause = "If that is meant, freeze them with requires_grad_(False), which also saves memory."
    if stale:
        cause = (
            f"It holds {counted(stale, 'parameter')} that the model no longer has. It was built "
            "before a layer was replaced or resized, or for another model."
        )
    elif sure:
        cause = "It was built before these were added or unfrozen."
    yield finding(
        "error" if sure else "warning",
        "optimizer-misses-parameters",
        f"the optimizer does not hold {_modules(missing)}, so "
        f"{counted(sum(weight.count for weight in missing), 'weight')} get gradients and never change",
        cause,
        fix=Fix(
            f"{names.optimizer} = type({names.optimizer})({names.model}.parameters(), "
            f"lr={facts.learning_rates[0]!r})  # create the optimizer last"
            if facts.learning_rates
            else "# Create the optimizer after the last change to the model.",
            optimizer.take_up([weight.name for weight in missing]) if sure else None,
        ),
    )


@rule(
    "the data, the loss and the gradients are finite",
    "non-finite-data",
    "non-finite-loss",
    "non-finite-gradient",
    view="Gradients",
    needs=lambda facts: facts.dry_runs,
    crashes=True,
)
def finite(facts: Facts) -> Iterator[Finding]:
    for run in facts.dry_runs:
        trace, data = run.trace, facts.split(run.split)
        if any(lookup.bad for lookup in trace.lookups) or nothing_counts(run):
            continue
        bad_loss = trace.loss is not None and not math.isfinite(trace.loss)
        exploded = [x for x in trace.weights if x.gradient and not math.isfinite(x.gradient)]
        hurt = bad_loss or exploded or (trace.failure and not trace.failure.mixes_devices)
        # A failure that the first batch shares has another cause than these rows.
        hurt = hurt and (bad_loss or run is not facts.dry_runs[0] or "None" in str(trace.failure))
        for name, column in data.columns.items() if hurt else ():
            if column.non_finite and set(column.non_finite.rows) & set(run.rows):
                yield finding(
                    "error",
                    "non-finite-data",
                    f"{name} holds NaN, infinite or missing values in {in_rows(column.non_finite, data)}",
                    f"A batch with them {'gives a loss of ' + str(trace.loss) if bad_loss else 'fails'}.",
                    fix=Fix(f"# Filter out those rows of {data.variable}, or fill the values in."),
                )
                return
        if bad_loss and not _all_labels_ignored(run.batch.get("labels")):
            event = trace.non_finite
            inside = f" in {event.module}" if event and event.module else ""
            yield finding(
                "error",
                "non-finite-loss",
                f"the loss is {trace.loss} on a batch of {batch_of(run)}",
                event and f"It begins at {event.operation.strip('_')}{inside}: {event.detail}.",
                "float16 overflows past 65,504: try bfloat16, or float32 weights under autocast."
                if trace.half_precision
                else None,
                at=event.line if event else None,
                fix=Fix("x.clamp(min=1e-8)  # before a log, a root or a division")
                if event and re.search("log|sqrt|div|pow", event.operation)
                else None,
            )
            return
        if exploded and not bad_loss and not trace.half_precision:
            yield finding(
                "error",
                "non-finite-gradient",
                f"the loss is finite, and the gradient of {_modules(exploded)} is not",
                f"One step on {batch_of(run)} makes those weights NaN. The usual causes are a "
                "root or a norm of zero, and a torch.where whose unused branch is not finite.",
                fix=Fix(
                    "(x + 1e-8).sqrt()  # keep the input away from where the slope is infinite"
                ),
            )
            return


def _all_labels_ignored(labels: Array | None) -> bool:
    return (
        labels is not None and labels.values is not None and bool((labels.values == IGNORED).all())
    )


@rule(
    "the learning rate can train",
    "learning-rate",
    view="Gradients",
    needs=lambda facts: facts.learning_rates,
)
def learning_rate(facts: Facts) -> Iterator[Finding]:
    rate = max(facts.learning_rates)
    # A hand-written schedule may start from zero; a Trainer's scales the rate that it is given.
    if rate > _LARGEST_RATE or (rate == 0 and facts.training):
        yield finding(
            "warning",
            "learning-rate",
            f"the learning rate is {rate:g}, so the weights "
            + ("blow up in the first steps" if rate else "never change"),
            "Its exponent may lack a minus sign." if rate else None,
            fix=Fix("learning_rate=5e-5  # a usual start for fine-tuning"),
        )


RULES = (registration, gradient_flow, finite, optimizer_holds, learning_rate)
