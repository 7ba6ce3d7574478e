"""Run parts of a Trainer outside `train()`. Call these only inside a rehearsal."""

import contextlib
import copy
import math
from collections.abc import Callable
from typing import Any

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import GradientState
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerControl, TrainerState, TrainingArguments, trainer_utils
from transformers.trainer_callback import CallbackHandler

from trainlab import sandbox
from trainlab.adapters.data_parallel import keep_on_one_device
from trainlab.adapters.hf_trainer import generating, placement
from trainlab.adapters.hf_trainer.settings import has_begun, users_callbacks
from trainlab.adapters.splits import LoaderSettings
from trainlab.inspection.fields import map_tensors
from trainlab.source import is_users

_ARGUMENT_OVERRIDES = {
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
    "tpu_metrics_debug": False,
    "report_to": (),  # TRL sends its timings to these itself
}
_BACKWARD_OPTIONS = frozenset({"gradient", "retain_graph", "create_graph", "inputs"})


class _GradientState:
    """Holds private values for two fields of `GradientState`, which the whole process shares."""

    def __init__(self, shared: GradientState) -> None:
        self._shared, self.end_of_dataloader, self.remainder = shared, False, 0

    def __getattr__(self, name: str) -> object:
        return getattr(self._shared, name)


class _SilentHandler(CallbackHandler):
    """Holds the callbacks, for code that looks one up, and calls none."""

    def call_event(
        self,
        event: str,
        args: TrainingArguments,
        state: TrainerState,
        control: TrainerControl,
        **_: object,
    ) -> TrainerControl:
        return control


class SingleProcessAccelerator:
    """Wraps the user's accelerator, so that it runs no collective and prepares nothing."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._accelerator = accelerator
        self.gradient_state = _GradientState(accelerator.gradient_state)
        self.scale_loss: Callable[[torch.Tensor], torch.Tensor] = lambda loss: loss

    def __getattr__(self, name: str) -> object:
        return getattr(self._accelerator, name)

    def _identity(self, thing: object = None, *_: object, **__: object) -> object:
        return thing

    prepare_model = prepare_data_loader = _identity
    gather = reduce = pad_across_processes = wait_for_everyone = _identity

    def prepare(self, *things: object, **_: object) -> object:
        return things if len(things) > 1 else things[0]

    def backward(self, loss: torch.Tensor, **options: Any) -> None:
        loss = self.scale_loss(loss)
        # The others are for DeepSpeed and for LOMO optimizers.
        loss.backward(**{key: options[key] for key in options.keys() & _BACKWARD_OPTIONS})

    def gather_for_metrics(self, thing: object, **_: object) -> object:
        """As accelerate does, cut what the last batch gave to the number of rows left."""
        state = self.gradient_state
        if not (state.end_of_dataloader and state.remainder):
            return thing
        return map_tensors(lambda part: part[: state.remainder] if part.ndim else part, thing)


def isolate(trainer: Trainer) -> None:
    """Cut the Trainer off from its callbacks, logs, workers and other processes."""
    args = trainer.args = copy.copy(trainer.args)
    context = getattr(args, "dataloader_multiprocessing_context", None)
    args.real_loaders = LoaderSettings(
        args.dataloader_num_workers, args.dataloader_pin_memory, context
    )
    args.real_full_eval = args.fp16_full_eval or args.bf16_full_eval
    vars(args).update(
        {key: value for key, value in _ARGUMENT_OVERRIDES.items() if key in vars(args)}
    )
    if args.world_size > 1:  # where this is a collective
        args.average_tokens_across_devices = False
    wrap = trainer._wrap_model
    trainer._wrap_model = lambda *given, **named: keep_on_one_device(wrap(*given, **named))
    trainer.accelerator = SingleProcessAccelerator(trainer.accelerator)
    trainer.gather_function = trainer.accelerator.gather_for_metrics
    silent = _SilentHandler([], trainer.model, trainer.processing_class, None, None)
    silent.callbacks = list(trainer.callback_handler.callbacks)
    trainer.callback_handler = silent
    trainer._memory_tracker = trainer_utils.TrainerMemoryTracker(skip_memory_metrics=True)
    trainer.log = lambda *_, **__: None
    trainer.current_gradient_accumulation_steps = 1
    vars(trainer).pop("_eval_dataloaders", None)
    if generating.generates(trainer):
        generating.use_placeholders(trainer)


def loader_settings(trainer: Trainer) -> LoaderSettings:
    """Return the loader settings that the Trainer had before `isolate`."""
    return trainer.args.real_loaders


def begin_training(trainer: Trainer, steps: int) -> None:
    """Make the state and the optimizer, and tell the user's callbacks, as `train()` does first."""
    args, state, callbacks = trainer.args, trainer.state, users_callbacks(trainer)
    if not has_begun(trainer):
        state.compute_steps(args, steps)
        state.max_steps, state.num_train_epochs = steps, math.ceil(args.num_train_epochs)
        state.epoch, state.train_batch_size = 0, args.train_batch_size
    if not (callbacks or is_users(type(trainer)) or trainer.compute_loss_func):
        return  # no code of the user's can ask for the rest
    if callbacks:
        placement.prepare_model(trainer)
    is_new = trainer.optimizer is None
    trainer.create_optimizer()
    if is_new:
        sandbox.skip_steps_if_costly(trainer.optimizer)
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


def prepare_model_for_step(trainer: Trainer, training: bool) -> None:
    """Do to the model what `train()` does before its first step."""
    model, args = trainer.model, trainer.args
    tokens = (transformers.PreTrainedTokenizerBase, transformers.ProcessorMixin)
    if isinstance(trainer.processing_class, tokens) and hasattr(model, "config"):
        if align := getattr(trainer_utils, "align_special_tokens", None):
            align(model, trainer.processing_class)
        elif hasattr(trainer, "_align_special_tokens"):
            trainer._align_special_tokens()
    placement.prepare_model(trainer)
    if training:
        _enable_checkpointing(model, args)


def model_for_step(trainer: Trainer) -> torch.nn.Module:
    """What the Trainer hands to its own methods: with several GPUs, a `DataParallel`."""
    if trainer.args.n_gpu <= 1:
        return trainer.model
    return trainer._wrap_model(trainer.model, training=False)


def _enable_checkpointing(model: torch.nn.Module, args: TrainingArguments) -> None:
    for name in ("activation_checkpointing", "gradient_checkpointing"):
        if getattr(args, name, False) and hasattr(model, f"{name}_enable"):
            options = dict(getattr(args, f"{name}_kwargs") or {})
            own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
            getattr(model, f"{name}_enable")(options or None, **own)
            break


def loader_for(trainer: Trainer, dataset: object, training: bool) -> DataLoader[object]:
    if training:
        trainer.train_dataset = dataset
        return trainer.get_train_dataloader()
    trainer.eval_dataset = dataset
    return trainer.get_eval_dataloader()


def kept_columns(trainer: Trainer) -> list[str] | None:
    """Return the keys that the Trainer passes to the collator, or None if it passes all."""
    return trainer._signature_columns if trainer.args.remove_unused_columns else None


def users_collator(collate: Any) -> object:
    wrapped = isinstance(collate, trainer_utils.RemoveColumnsCollator)
    return collate.data_collator if wrapped else collate
