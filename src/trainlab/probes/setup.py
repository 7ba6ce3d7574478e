"""Describe the model, tokenizer, Trainer and optimizer without running them."""

import inspect
import json
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn

from trainlab.facts.setup import Adapter, Model, Table, Tokenizer, Training
from trainlab.sandbox.object_graph import reach
from trainlab.subject import Subject, anatomy, trainer
from trainlab.subject.checkpoint_arguments import arguments_of
from trainlab.subject.fields import is_readable

_SAMPLED_ROWS = 512


def name_of(thing: Any) -> str:
    """What the user calls a collator or a dataset's kind."""
    return getattr(thing, "__name__", type(thing).__name__)


def describe_model(model: Any, tokenizer: Tokenizer | None) -> Model:
    base = anatomy.base_of(model)
    config: Any = getattr(base, "config", None)
    config = config if isinstance(config, transformers.PretrainedConfig) else None
    text = config and config.get_text_config()
    table, head = anatomy.token_table(model), anatomy.output_head(model)
    checkpoint = getattr(config, "name_or_path", "") or ""
    causal = {module.is_causal for module in model.modules() if "is_causal" in vars(module)}
    generates = config is not None and hasattr(base, "can_generate") and base.can_generate()
    encoder_decoder = getattr(config, "is_encoder_decoder", False)
    classifies = config is not None and "Classif" in type(base).__name__
    return Model(
        kind=type(base).__name__,
        checkpoint=checkpoint,
        tokens=_table(model, table),
        head=_table(model, head),
        head_sizes=_head_sizes(model, head),
        positions=_positions(model),
        tied=table is not None and head is not None and table.weight is head.weight,
        resizable=hasattr(base, "resize_token_embeddings"),
        vocab_size=getattr(text, "vocab_size", None),
        classes=config.num_labels if classifies else None,
        max_positions=getattr(text, "max_position_embeddings", None),
        pad_id=getattr(text, "pad_token_id", None),
        start_id=getattr(config, "decoder_start_token_id", None),
        new_head=classifies and type(base).__name__ not in (config.architectures or ()),
        problem_type=getattr(config, "problem_type", None),
        causal=not encoder_decoder and (generates or causal == {True}),
        generates=generates,
        arguments=tuple(anatomy.forward_parameters(model)),
        adapter=_adapter(model),
        quantised=bool(getattr(base, "is_quantized", False)),
        trainable=sum(weight.requires_grad for weight in model.parameters()),
        trainable_in_float16=sum(
            weight.requires_grad and weight.dtype is torch.float16 for weight in model.parameters()
        ),
        new_tokens=_new_tokens(table, tokenizer, checkpoint),
    )


def describe_tokenizer(tokenizer: Any) -> Tokenizer:
    base = tokenizer.vocab_size
    added = {id_: str(token) for id_, token in tokenizer.added_tokens_decoder.items()}
    return Tokenizer(
        checkpoint=tokenizer.name_or_path,
        size=max(base, max(added, default=0) + 1),
        base_size=base,
        added={id_: text for id_, text in added.items() if id_ >= base},
        special=frozenset(tokenizer.all_special_ids),
        pad_id=tokenizer.pad_token_id,
        pad=tokenizer.pad_token,
        eos_id=tokenizer.eos_token_id,
        eos=tokenizer.eos_token,
        pads_left=tokenizer.padding_side == "left",
        masks="attention_mask" in tokenizer.model_input_names,
    )


def describe_training(live: Any) -> Training:
    args = live.args
    computes_metrics = live.compute_metrics is not None and not args.prediction_loss_only
    steps = arguments_of(live).total_steps
    warms_up = steps and live.lr_scheduler is None and args.lr_scheduler_type != "constant"
    return Training(
        label_names=tuple(live.label_names),
        collator=name_of(live.data_collator),
        computes_metrics=computes_metrics,
        metrics_argument=_first_argument(live.compute_metrics),
        silences_metrics=live.compute_metrics is not None and not computes_metrics,
        aligns_tokens=live.processing_class is not None,
        custom_loss=trainer.overrides(live, "compute_loss"),
        custom_evaluate=trainer.overrides(live, "evaluate"),
        seq2seq=isinstance(live, transformers.Seq2SeqTrainer),
        predict_with_generate=getattr(args, "predict_with_generate", False),
        keeps_predictions=computes_metrics and not args.batch_eval_metrics,
        offloads_predictions=args.eval_accumulation_steps is not None,
        evaluates=args.eval_strategy != "no",
        use_cpu=args.use_cpu,
        scales_loss=live.accelerator.scaler is not None,
        steps=steps,
        warmup_steps=args.get_warmup_steps(steps) if warms_up else 0,
    )


def optimizer_kind(subject: Subject) -> str | None:
    if subject.optimizer is not None:
        return type(subject.optimizer).__name__
    return subject.trainer and getattr(subject.trainer.args.optim, "value", None)


def learning_rates(subject: Subject) -> tuple[float, ...]:
    if subject.optimizer is not None:
        rates = (
            group.get("initial_lr", group.get("lr")) for group in subject.optimizer.param_groups
        )
        return tuple(float(rate) for rate in rates if rate is not None)
    return () if subject.trainer is None else (subject.trainer.args.learning_rate,)


def stale_parameters(subject: Subject) -> list[torch.Tensor]:
    """What the optimizer holds and neither the model nor the step can reach."""
    if subject.optimizer is None:
        return []
    users = {**subject.variables, "the model": subject.model, "the step": subject.step}
    reached = reach(users, avoid=torch.optim.Optimizer)
    live = {id(thing) for _, thing in reached}
    groups = subject.optimizer.param_groups
    return [weight for group in groups for weight in group["params"] if id(weight) not in live]


def outgrown_state(subject: Subject) -> dict[str, tuple[int, int]]:
    """The weights that were resized in place, with the rows of their moments and their own."""
    if subject.optimizer is None or subject.model is None:
        return {}
    return {
        name: (len(moment), len(weight))
        for name, weight in subject.model.named_parameters()
        for moment in subject.optimizer.state.get(weight, {}).values()
        if isinstance(moment, torch.Tensor) and moment.ndim == weight.ndim == 2
        if moment.shape[1] == weight.shape[1] and len(moment) not in (1, len(weight))
    }


def _first_argument(function: Any) -> str:
    plain = inspect.isfunction(function)
    return next(iter(inspect.signature(function).parameters if plain else ()), "result")


def _path_to(model: nn.Module, layer: nn.Module) -> str:
    return next((name for name, module in model.named_modules() if module is layer), "the model")


def _table(model: nn.Module, layer: Any) -> Table | None:
    if layer is None:
        return None
    trainable = any(weight.requires_grad for weight in layer.parameters())
    return Table(_path_to(model, layer), anatomy.row_count(layer), trainable)


def _positions(model: nn.Module) -> Table | None:
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Embedding) and re.search(r"\b(position_embeddings|wpe)$", name):
            offset = 0 if layer.padding_idx is None else layer.padding_idx + 1
            return Table(name, layer.num_embeddings, offset=offset)
    return None


def _head_sizes(model: nn.Module, head: Any) -> dict[str, int]:
    if head is None:
        return {}
    path = _path_to(model, head)
    sizes = {f"{path}.weight": anatomy.row_count(head)}
    if isinstance(getattr(head, "bias", None), torch.Tensor):
        sizes[f"{path}.bias"] = len(head.bias)
    return sizes


def _adapter(model: Any) -> Adapter | None:
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict) or not configs:
        return None
    active = getattr(model, "active_adapter", None)
    name = active if isinstance(active, str) else next(iter(configs))
    return Adapter(name, frozen=bool(configs[name].inference_mode))


def _new_tokens(table: Any, tokenizer: Tokenizer | None, checkpoint: str) -> tuple[int, ...]:
    """Chat models ship with added tokens that are trained, so being added does not make one new.

    A row is new if the checkpoint had no such row, or if it still sits at the mean of the
    others, which is where `resize_token_embeddings` puts it.
    """
    if table is None or tokenizer is None or table.weight.requires_grad:
        return ()
    weight = table.weight.detach()
    added = [id_ for id_ in tokenizer.added if id_ < len(weight)]
    if not added or not is_readable(weight):
        return ()
    saved = _saved_vocab_size(checkpoint)
    if saved is not None:
        return tuple(id_ for id_ in added if id_ >= saved)
    old = weight[: tokenizer.base_size]
    mean = old.mean(0)
    usual = (old[:: max(1, len(old) // _SAMPLED_ROWS)] - mean).float().norm(dim=1).median()
    untrained = (weight[added] - mean).float().norm(dim=1) < 0.05 * usual
    return tuple(id_ for id_, new in zip(added, untrained.tolist(), strict=True) if new)


def _saved_vocab_size(checkpoint: str) -> int | None:
    """From the config on this machine's disk, if there is one."""
    try:
        cached = (
            None if Path(checkpoint).is_dir() else try_to_load_from_cache(checkpoint, "config.json")
        )
        path = Path(cached) if isinstance(cached, str) else Path(checkpoint, "config.json")
        config = json.loads(path.read_bytes()) if checkpoint else {}
    except (OSError, ValueError):
        return None
    size: int | None = config.get("text_config", config).get("vocab_size")
    return size
