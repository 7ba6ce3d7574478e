"""Take a Trainer's optimizer steps outside `train()`. Use this only inside a rehearsal."""

from collections.abc import Sequence

import torch
from accelerate.optimizer import AcceleratedOptimizer
from transformers import Trainer

from trainlab.adapters.hf_trainer import generating, isolation
from trainlab.adapters.training_loop import TrainingLoop, loss_scaler
from trainlab.skipping import CannotCheck


class TrainerLoop(TrainingLoop):
    def __init__(self, trainer: Trainer, total_steps: int | None) -> None:
        if generating.generates(trainer):
            raise CannotCheck("each step generates its own data, so a falling loss shows nothing")
        if total_steps is None:
            raise CannotCheck("the data has no length, so the Trainer needs max_steps")
        if trainer._created_lr_scheduler:  # as each `train()` does
            trainer.lr_scheduler = None
        trainer.create_optimizer()
        optimizer = trainer.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        trainer.create_scheduler(total_steps, optimizer)
        self.optimizers, self.schedulers = [optimizer], [trainer.lr_scheduler]
        self.accumulation = trainer.args.gradient_accumulation_steps
        self.total_steps = total_steps
        self._trainer, self._model = trainer, isolation.model_for_step(trainer)
        self._scaler = loss_scaler(enabled=trainer.accelerator.scaler is not None)
        trainer.accelerator.scale_loss = self._scaler.scale

    def update(self, batches: Sequence[object]) -> float:
        trainer, args, (optimizer,) = self._trainer, self._trainer.args, self.optimizers
        trainer.current_gradient_accumulation_steps = len(batches)
        items = trainer._get_num_items_in_batch(list(batches), args.device)
        losses = [trainer.training_step(self._model, batch, items) for batch in batches]
        if args.max_grad_norm and args.max_grad_norm > 0:
            self._scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(self._model.parameters(), args.max_grad_norm)
        self._scaler.step(optimizer)
        self._scaler.update()
        self._model.zero_grad()
        trainer.state.global_step += 1
        return float(sum(losses))  # each is its batch's share of the mean
