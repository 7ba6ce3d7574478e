"""Run parts of a Trainer outside `train()`. Call these only inside a rehearsal."""

import contextlib
import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import transformers
from accelerate.utils import convert_outputs_to_fp32
from torch.utils.data import DataLoader
from transformers import trainer_utils
from transformers.trainer_callback import CallbackHandler

from trainlab import sandbox
from trainlab.source import is_users
from trainlab.subject.checkpoint_arguments import is_running, total_steps
from trainlab.subject.fields import map_tensors

_QUIET_ARGUMENTS = {
    "dataloader_num_workers": 0,
    "dataloader_persistent_workers": False,
    "dataloader_prefetch_factor": None,
    "dataloader_multiprocessing_context": None,
    "dataloader_pin_memory": False,
    # These read every row's length before the first batch.
    "group_by_length": False,
    "train_sampling_strategy": "random",
    # These cast the weights in place.
    "fp16_full_eval": False,
    "bf16_full_eval": False,
    # This is a collective.
    "average_tokens_across_devices": False,
    "tpu_metrics_debug": False,
}
_OF_BACKWARD = frozenset({"gradient", "retain_graph", "create_graph", "inputs"})
_TIMINGS = ("_runtime", "_per_second", "_model_preparation_time", "_jit_compilation_time")


class _GradientState:
    """The accelerator's own is shared by the whole process."""

    def __init__(self, shared: Any) -> None:
        self._shared, self.end_of_dataloader, self.remainder = shared, False, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._shared, name)


class _SilentHandler(CallbackHandler):
    """Holds the callbacks, for code that looks one up, and calls none."""

    def call_event(self, event: str, args: Any, state: Any, control: Any, **_: Any) -> Any:
        return control


class LoneAccelerator:
    """The user's accelerator as if it ran one process, preparing and remembering nothing."""

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator
        self.gradient_state = _GradientState(accelerator.gradient_state)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._accelerator, name)

    def _as_it_is(self, thing: Any = None, *_: Any, **__: Any) -> Any:
        return thing

    prepare_model = prepare_data_loader = _as_it_is
    gather = reduce = pad_across_processes = wait_for_everyone = _as_it_is

    def prepare(self, *things: Any, **_: Any) -> Any:
        return things if len(things) > 1 else things[0]

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        # The others are for DeepSpeed and for LOMO optimizers.
        loss.backward(**{key: options[key] for key in options.keys() & _OF_BACKWARD})

    def gather_for_metrics(self, thing: Any, **_: Any) -> Any:
        """As accelerate does, cut what the last batch gave to the number of rows left."""
        state = self.gradient_state
        if not (state.end_of_dataloader and state.remainder):
            return thing
        return map_tensors(lambda part: part[: state.remainder] if part.ndim else part, thing)


def isolate(trainer: Any) -> None:
    """Cut the Trainer off from its callbacks, logs, workers and other processes."""
    args = trainer.args = copy.copy(trainer.args)
    args.workers_when_training = args.dataloader_num_workers
    vars(args).update({key: value for key, value in _QUIET_ARGUMENTS.items() if key in vars(args)})
    args._n_gpu = min(args._n_gpu, 1)
    trainer.accelerator = LoneAccelerator(trainer.accelerator)
    trainer.gather_function = trainer.accelerator.gather_for_metrics
    silent = _SilentHandler([], trainer.model, trainer.processing_class, None, None)
    silent.callbacks, trainer.callback_handler = [*trainer.callback_handler.callbacks], silent
    trainer._memory_tracker = trainer_utils.TrainerMemoryTracker(skip_memory_metrics=True)
    trainer.log = lambda *_, **__: None
    trainer.current_gradient_accumulation_steps = 1
    vars(trainer).pop("_eval_dataloaders", None)


def has_workers(trainer: Any) -> bool:
    """Whether its loaders had workers before it was isolated."""
    return bool(trainer.args.workers_when_training)


def users_callbacks(trainer: Any) -> list[Any]:
    """Those that the user wrote, other than subclasses of a logging or upload integration."""

    def integrates(callback: Any) -> bool:
        homes = (cls.__module__ for cls in type(callback).__mro__)
        return any(home.startswith("transformers.integrations") for home in homes)

    callbacks = trainer.callback_handler.callbacks
    return [each for each in callbacks if is_users(type(each)) and not integrates(each)]


def has_begun(trainer: Any) -> bool:
    """Whether `train()` has been called."""
    return bool(trainer.state.max_steps)


def begin_training(trainer: Any) -> None:
    """Make the state and the optimizer, and tell the user's callbacks, as `train()` does first."""
    args, state, callbacks = trainer.args, trainer.state, users_callbacks(trainer)
    if is_running(trainer) or not (steps := total_steps(trainer)):
        return
    if not has_begun(trainer):
        state.compute_steps(args, steps)
        state.max_steps, state.num_train_epochs = steps, math.ceil(args.num_train_epochs)
        state.epoch, state.train_batch_size = 0, args.train_batch_size
    if not (callbacks or is_users(type(trainer)) or trainer.compute_loss_func):
        return  # no code of the user's can ask for the rest
    is_new = trainer.optimizer is None
    trainer.create_optimizer()
    if is_new:
        sandbox.idle_if_costly(trainer.optimizer)
    trainer.create_scheduler(steps, trainer.optimizer)
    parts = (trainer.model, trainer.processing_class, trainer.optimizer, trainer.lr_scheduler)
    handler = CallbackHandler([], *parts)
    if callbacks:
        with contextlib.suppress(Exception):  # The dry run raises it again, and reports it.
            handler.train_dataloader = trainer.get_train_dataloader()
    for event in ("on_train_begin", "on_epoch_begin", "on_step_begin"):
        for callback in callbacks:
            handler.callbacks = [callback]
            with sandbox.optional(f"{type(callback).__name__}.{event}"):
                trainer.control = getattr(handler, event)(args, state, trainer.control)


def warm_up(trainer: Any, training: bool) -> None:
    """Do to the model what `train()` does before its first step."""
    model, args, accelerator = trainer.model, trainer.args, trainer.accelerator
    tokens = (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
    if isinstance(trainer.processing_class, tokens) and hasattr(model, "config"):
        if align := getattr(trainer_utils, "align_special_tokens", None):
            align(model, trainer.processing_class)
        elif hasattr(trainer, "_align_special_tokens"):
            trainer._align_special_tokens()
    if accelerator.native_amp and not hasattr(model, "_original_forward"):
        model.forward = convert_outputs_to_fp32(accelerator.autocast()(model.forward))
    for name in ("activation_checkpointing", "gradient_checkpointing") if training else ():
        if getattr(args, name, False) and hasattr(model, f"{name}_enable"):
            options = dict(getattr(args, f"{name}_kwargs") or {})
            own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
            getattr(model, f"{name}_enable")(options or None, **own)
            break


def train_loader(trainer: Any, dataset: Any) -> DataLoader[Any]:
    trainer.train_dataset = dataset
    return trainer.get_train_dataloader()


def eval_loader(trainer: Any, dataset: Any) -> DataLoader[Any]:
    trainer.eval_dataset = dataset
    return trainer.get_eval_dataloader()


def kept_columns(trainer: Any) -> list[str] | None:
    """The keys that Trainer lets through to the collator; None if it lets all through."""
    return trainer._signature_columns if trainer.args.remove_unused_columns else None


def users_collator(collate: Any) -> Any:
    wrapped = isinstance(collate, trainer_utils.RemoveColumnsCollator)
    return collate.data_collator if wrapped else collate


def training_step(trainer: Any, batch: Any) -> torch.Tensor:
    items = trainer._get_num_items_in_batch([batch], trainer.args.device)
    return trainer.training_step(trainer.model, batch, items)


def overrides(trainer: Any, method: str) -> bool:
    """Whether the user wrote this method, in a subclass."""
    return any(is_users(cls) and method in vars(cls) for cls in type(trainer).__mro__)


def evaluate(
    trainer: Any, batches: Iterable[tuple[Any, bool]], remainder: int, prefix: str
) -> Mapping[str, Any]:
    """The library's own `evaluate` on these batches, each paired with whether it is the last."""
    state = trainer.accelerator.gradient_state
    state.remainder = remainder

    def loader() -> Iterator[Any]:
        for batch, state.end_of_dataloader in batches:
            yield batch

    trainer.eval_dataset = ()
    trainer.get_eval_dataloader = lambda *_, **__: loader()
    # A user's own `evaluate` may read the whole set, or write files.
    library: Callable[..., dict[str, Any]] = next(
        vars(cls)["evaluate"]
        for cls in type(trainer).__mro__
        if "evaluate" in vars(cls) and not is_users(cls)
    )
    metrics = library(trainer, metric_key_prefix=prefix)
    return {key: value for key, value in metrics.items() if not key.endswith(_TIMINGS)}


def with_predictions(result: Any, predictions: Any, labels: Any) -> Any:
    """An `EvalPrediction` like `result`, with other predictions and labels."""
    return transformers.EvalPrediction(predictions, labels, result.inputs, result.losses)


def is_sharded(trainer: Any) -> bool:
    return bool(trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
