"""Read a Trainer's frames in a traceback."""

import dataclasses
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import transformers
from transformers import trainer_pt_utils

from trainlab.adapters.objectives import missing_arguments, wrong_count
from trainlab.adapters.subject import LibraryCrash
from trainlab.checkpoints.folder import holds_run
from trainlab.facts.objectives import Groups, RewardFunction
from trainlab.facts.trace import Stage
from trainlab.inspection.containers import columns_in
from trainlab.inspection.kinds import is_data
from trainlab.inspection.stack import Stack, variable_in
from trainlab.source import definition_of, is_library


def crash_in(stack: Stack) -> LibraryCrash | None:
    trainer = stack.owner(transformers.Trainer)
    if trainer is None or not stack.method_calls(trainer, "train", "evaluate", "predict"):
        return None

    def local(name: str, *methods: str) -> object:
        """Read a local variable of the library's own implementation of these methods."""
        calls = stack.method_calls(trainer, *methods)
        return variable_in((x for x in calls if is_library(x.f_code.co_filename)), name)

    objects = {"trainer": trainer}
    predicted = local("test_dataset", "predict")
    passed = local("eval_dataset", "evaluate") if predicted is None else predicted
    if (is_data(passed) or columns_in(passed)) and not _is_own_eval_set(trainer, passed):
        objects["eval_data"] = passed
    resumed = local("resume_from_checkpoint", "train")
    if isinstance(resumed, str | Path) and holds_run(Path(resumed).parent):
        objects["run_dir"] = Path(resumed).parent
    batch = local("inputs", "training_step")
    training = batch is not None
    if training:  # `compute_loss` may have popped the labels from the step's own copy
        batch = local("inputs", "_run_epoch", "_inner_training_loop") or batch
    return LibraryCrash(
        objects,
        stage=_stage(stack, trainer),
        step=trainer.state.global_step,
        batch=batch if training else local("inputs", "prediction_step"),
        training=training,
        predicts=predicted is not None,
        kept_predictions=getattr(local("all_preds", "evaluation_loop"), "tensors", None),
        scoring=_scoring(stack, trainer),
    )


def _scoring(stack: Stack, trainer: Any) -> Groups | None:
    """What a reward function was given, and what it returned, if the error came at that call."""
    calls = stack.method_calls(trainer, "_calculate_rewards")
    function, name, completions, keywords, returned = (
        variable_in(calls, x)
        for x in (
            "reward_func",
            "reward_func_name",
            "completions",
            "reward_kwargs",
            "output_reward_func",
        )
    )
    if not (inspect.isroutine(function) and completions and keywords):
        return None
    lacks = missing_arguments(function, {"prompts", "completions", "completion_ids", *keywords})
    stored = getattr(trainer.train_dataset, "column_names", None) or ()
    dropped = tuple(x for x in stored if x not in (*keywords, "prompt", "completion"))
    found = RewardFunction(name, 1.0, definition_of(function), lacks=lacks)
    if set(lacks) & set(dropped):
        found = dataclasses.replace(found, expects="all columns")
    elif not (lacks or stack.calls_of(function)):  # it has returned, or was never entered
        if not isinstance(returned, list) or len(returned) == len(completions):
            return None
        found = dataclasses.replace(found, malformed=wrong_count(len(returned), len(completions)))
    return Groups(
        trainer.num_generations,
        functions=(found,),
        as_messages=not isinstance(completions[0], str),
        columns=tuple(x for x in stored if x in keywords),
        dropped_columns=dropped,
    )


def _is_own_eval_set(trainer: transformers.Trainer, dataset: object) -> bool:
    own = trainer.eval_dataset
    return dataset is own or (isinstance(own, Mapping) and any(dataset is x for x in own.values()))


def _stage(stack: Stack, trainer: transformers.Trainer) -> Stage | None:
    if stack.calls_of(trainer_pt_utils.nested_concat):
        return "joining predictions"
    metrics = trainer.compute_metrics
    partial_function = getattr(metrics, "func", None)
    call_method = type(metrics).__call__ if metrics else None
    if stack.calls_of(metrics, partial_function, call_method):
        return "compute_metrics"
    evaluating = stack.method_calls(trainer, "prediction_step", "evaluation_loop")
    return "evaluation" if evaluating else None
