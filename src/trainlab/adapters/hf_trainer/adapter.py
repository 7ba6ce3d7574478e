"""The adapter for transformers' Trainer."""

import contextlib
import dataclasses
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping, Sequence, Sized
from pathlib import Path
from typing import NoReturn

import transformers
from torch.utils.data import DataLoader

from trainlab import sandbox
from trainlab.adapters import splits
from trainlab.adapters.hf_trainer import crashes, isolation, placement, settings, tasks
from trainlab.adapters.hf_trainer.evaluation import TrainerEvaluator
from trainlab.adapters.hf_trainer.sft import preparation_of
from trainlab.adapters.hf_trainer.training import TrainerLoop
from trainlab.adapters.hf_trainer.watching import watching_trainer
from trainlab.adapters.plain_training import plain_loop
from trainlab.adapters.rehearsal import sandboxed
from trainlab.adapters.splits import Source, Split
from trainlab.adapters.subject import LibraryCrash, Subject
from trainlab.adapters.training_loop import TrainingLoop
from trainlab.adapters.watcher import Watcher
from trainlab.checkpoints import runs
from trainlab.checkpoints.folder import is_checkpoint, numbered_folders, read_folder
from trainlab.checkpoints.history import UnreadableRun, history_of
from trainlab.facts import LoopKind
from trainlab.facts.chat import Preparation
from trainlab.facts.checkpoints import Arguments, Run
from trainlab.facts.setup import OptimizerSetup, Training
from trainlab.facts.trace import Failure, Task
from trainlab.inspection.containers import columns_in
from trainlab.inspection.rows import Table, Workers
from trainlab.inspection.stack import Stack
from trainlab.sandbox.object_graph import Named
from trainlab.skipping import CannotCheck
from trainlab.source import is_users

_ATTRIBUTES = {
    "model": "model",
    "tokenizer": "processing_class",
    "data": "train_dataset",
    "eval_data": "eval_dataset",
    "collate_fn": "data_collator",
    "optimizer": "optimizer",
}


class HuggingFaceTrainer(Subject):
    @classmethod
    def handles(cls, objects: Mapping[str, object]) -> bool:
        return cls.keyword_for(objects.get("trainer")) is not None

    @classmethod
    def keyword_for(cls, thing: object) -> str | None:
        return "trainer" if isinstance(thing, transformers.Trainer) else None

    @classmethod
    def held_by(cls, objects: Mapping[str, object]) -> dict[str, Named]:
        trainer = objects["trainer"]
        return {kind: (f"trainer.{x}", getattr(trainer, x)) for kind, x in _ATTRIBUTES.items()}

    @classmethod
    def crash_in(cls, stack: Stack) -> LibraryCrash | None:
        return crashes.crash_in(stack)

    @classmethod
    def tasks_in(cls, stack: Stack) -> list[Task]:
        return tasks.tasks_in(stack)

    def planned_optimizers(self) -> tuple[OptimizerSetup, ...]:
        args = self.trainer.args
        kind = str(getattr(args.optim, "value", args.optim))
        return (OptimizerSetup(f"{self.names.trainer}.optimizer", kind, (args.learning_rate,)),)

    @property
    def has_made_optimizer(self) -> bool:
        return bool(self.trainer._created_lr_scheduler)  # it keeps no such flag for the optimizer

    @property
    def optimizes_whole_model(self) -> bool:
        return True

    @property
    def places_model(self) -> bool:
        return placement.moves_model(self.trainer)

    def training_settings(self) -> Training:
        return settings.training_of(self.trainer, self._total_steps)

    def preparation(self) -> Preparation | None:
        return preparation_of(self.trainer)

    def batch_device(self) -> str | None:
        return None if self.step else str(self.trainer.args.device)

    def is_sharded(self) -> bool:
        return settings.shards_weights(self.trainer) or super().is_sharded()

    def progress(self) -> Hashable:
        # Each `train()` starts a new state, and may end at the step where the last one did.
        return id(self.trainer.state), self.trainer.state.global_step, super().progress()

    def read_run(self) -> Run:
        arguments = settings.arguments_of(self.trainer, self._total_steps)
        run = dataclasses.replace(
            self._run_under(arguments),
            arguments=arguments,
            running=settings.is_running(self.trainer),
        )
        if arguments.resume_from_checkpoint is None:
            return run
        resumed = Path(arguments.resume_from_checkpoint)
        if numbered_folders(resumed):
            return dataclasses.replace(run, resume_path="run folder")
        if is_checkpoint(resumed):
            return dataclasses.replace(run, resume_path="checkpoint")
        return dataclasses.replace(run, resume_path="nothing")

    def sources(self) -> Iterator[Source]:
        """A Trainer takes several splits only as a dict of datasets to evaluate."""
        data, held_out, names = self.data, self.eval_data, self.names
        if self._reads_rows_of(data):
            yield Source("train", True, names.data, data)
            data = None
        is_one_split = held_out is not None and (self.predicts or self._is_columns(held_out))
        yield from splits.sources_in(data, None if is_one_split else held_out, names)
        if is_one_split:
            yield Source("eval", False, names.eval_data, held_out)

    def loop_kind(self, by_position: bool) -> LoopKind:
        return "step" if self.step else "trainer"

    def reason_to_doubt(self, failure: Failure) -> str | None:
        """A subclass's `train` is never called, and may give the Trainer attributes."""
        trainer = self.trainer
        unprepared = settings.overrides(trainer, "train") and not settings.has_begun(trainer)
        if unprepared and failure.attribute_of == type(trainer).__name__:
            return f"it may need what your own train() sets up: {failure.text}"
        return None

    @property
    def has_set_up_hooks(self) -> bool:
        return bool(settings.users_callbacks(self.trainer))

    def prepare(self, training: bool) -> None:
        """For an evaluation, a Trainer that has trained is left as its run left it."""
        isolation.isolate(self.trainer)
        begins = self.asked and (training or not settings.has_begun(self.trainer))
        if begins and not settings.is_running(self.trainer) and self._total_steps:
            isolation.begin_training(self.trainer, self._total_steps)

    def split_of(self, source: Source) -> Split:
        if isinstance(source.data, DataLoader) and self._reads_rows_of(source.data):
            split = splits.of_rows(source, self.trainer.data_collator, self.collate_fn)
            return dataclasses.replace(split, rows=Table(source.data))
        if isinstance(source.data, DataLoader) or (self.batched and source.training):
            return super().split_of(source)
        trainer = self.trainer
        try:
            loader = isolation.loader_for(trainer, source.data, bool(source.training))
            workers = Workers() if isolation.loader_settings(trainer).num_workers else None
            split = splits.batched_by(loader, source, workers)
        except Exception as error:  # noqa: BLE001  The dry run raises it again, and reports it.
            split = splits.of_rows(source, functools.partial(_raise, error), self.collate_fn)
        cpu_only = None
        if not self.batched:
            cpu_only = splits.cpu_only_for(isolation.loader_settings(trainer), prefix="dataloader_")
        return dataclasses.replace(
            split,
            collator=isolation.users_collator(split.collator),
            kept_columns=isolation.kept_columns(trainer),
            cpu_only_for=cpu_only,
        )

    def set_mode(self, training: bool) -> None:
        isolation.prepare_model_for_step(self.trainer, training)
        super().set_mode(training)

    def take_step(self, batch: object, training: bool) -> object:
        trainer = self.trainer
        if self.step is not None:
            return self.step(batch)
        model = isolation.model_for_step(trainer)
        if not training:
            return trainer.prediction_step(model, batch, True)[0]
        items = trainer._get_num_items_in_batch([batch], trainer.args.device)
        return trainer.training_step(model, batch, items)

    @property
    def accumulated_batches(self) -> int:
        return 1 if self.step else int(self.trainer.args.gradient_accumulation_steps)

    def take_accumulated_step(self, batches: Sequence[object]) -> object:
        trainer = self.trainer
        trainer.current_gradient_accumulation_steps = len(batches)
        items = trainer._get_num_items_in_batch(list(batches), trainer.args.device)
        return trainer.training_step(isolation.model_for_step(trainer), batches[0], items)

    def training_loop(self) -> TrainingLoop:
        return plain_loop(self) if self.step else TrainerLoop(self.trainer, self._total_steps)

    @functools.cached_property
    def evaluator(self) -> TrainerEvaluator | None:
        return None if self.step else TrainerEvaluator(self.trainer)

    def watched(self, watcher: Watcher) -> contextlib.AbstractContextManager[object]:
        return watching_trainer(self.trainer, watcher)

    @functools.cached_property
    def _total_steps(self) -> int | None:
        trainer = self.trainer
        if trainer.args.max_steps > 0:
            return int(trainer.args.max_steps)
        if settings.has_begun(trainer) and settings.is_running(trainer):
            return int(trainer.state.max_steps)
        rows = self._count(trainer.train_dataset)
        return None if rows is None else settings.steps_for(trainer.args, rows)

    def _is_columns(self, data: object) -> bool:
        """A dict of lists may be several splits, unless the model takes one of its keys."""
        takes = inspect.signature(self.trainer.model.forward).parameters
        return any(name in takes or not isinstance(data, dict) for name in columns_in(data))

    def _reads_rows_of(self, data: object) -> bool:
        """Whether the library's own loader will take it for one dataset, whatever it is."""
        trainer, usual = self.trainer, transformers.Trainer
        loaders = [(trainer.train_dataset, "get_train_dataloader")]
        if isinstance(data, DataLoader):
            loaders.append((trainer.eval_dataset, "get_eval_dataloader"))
        return data is not None and any(
            data is held and getattr(getattr(trainer, name), "__func__", None) is vars(usual)[name]
            for held, name in loaders
        )

    def _count(self, dataset: object) -> int | None:
        if not isinstance(dataset, Sized):
            return None
        needs_sandbox = is_users(type(dataset)) and not sandbox.is_running()
        try:
            with sandboxed(self) if needs_sandbox else contextlib.nullcontext():
                return len(dataset)
        except (TypeError, NotImplementedError, CannotCheck):  # a stream may only inherit `__len__`
            return None

    def _run_under(self, arguments: Arguments) -> Run:
        own, state = Path(arguments.output_dir).absolute(), self.trainer.state
        if state.global_step and (self.run_dir or own).resolve() == own.resolve():
            history = history_of(vars(state))
            run = runs.run_in(read_folder(own, history), arguments)
            return dataclasses.replace(run, live=True, finished=history.returned)
        if self.run_dir is not None:
            return runs.read_run(self.run_dir)
        try:
            return runs.run_in(read_folder(own)) if numbered_folders(own) else Run(own)
        except UnreadableRun:  # some earlier run's, which nobody asked about
            return Run(own)


def _raise(error: Exception, _: object) -> NoReturn:
    raise error
