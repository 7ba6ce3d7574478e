"""Describe the models, the tokenizer and the training's settings, without running them."""

import contextlib
import dataclasses
import json
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import try_to_load_from_cache
from torch import nn
from transformers import PreTrainedTokenizerBase

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.subject import Subject
from trainlab.facts.setup import Adapter, Model, Names, Table, Tokenizer, Training
from trainlab.inspection import model_parts
from trainlab.inspection.fields import is_readable
from trainlab.probes.probe import Context, probe
from trainlab.skipping import CannotCheck
from trainlab.source import Line, definition_of
from trainlab.wording import submodule

_SAMPLED_ROWS = 512


@probe("names", default=Names())
def users_names(context: Context) -> Names:
    return context.subject.names


@probe("tokenizer")
def read_tokenizer(context: Context) -> Tokenizer | None:
    tokenizer = context.subject.tokenizer
    return None if tokenizer is None else describe_tokenizer(tokenizer)


@probe("model", needs=("tokenizer",), doing="Reading the model")
def read_model(context: Context, tokenizer: Tokenizer | None) -> Model | None:
    subject = context.subject
    if subject.model is None:
        return None
    # With a tokenizer, rows of the token table are read.
    readable = None if context.reason_not_to_run else tokenizer
    model = _as_training_meets_it(subject, readable)
    if any(map(nn.parameter.is_lazy, subject.model.parameters())):
        context.skip("where the lazy parameters are", "they have no values until the first call")
    if model.quantised:
        context.skip("the values of quantised weights", "they are stored packed")
    return model


def _as_training_meets_it(subject: Subject, tokenizer: Tokenizer | None) -> Model:
    """A callback may unfreeze or resize it first."""
    if subject.has_set_up_hooks:
        with contextlib.suppress(CannotCheck), rehearsal(subject):  # the dry run says why not
            return describe_model(subject.model, tokenizer, subject.names.model)
    return describe_model(subject.model, tokenizer, subject.names.model)


@probe("other_models", check="other models", default=())
def read_other_models(context: Context) -> tuple[Model, ...]:
    return describe_other_models(context.subject)


def describe_other_models(subject: Subject) -> tuple[Model, ...]:
    others = ((name, x) for name, x in subject.models().items() if x is not subject.model)
    return tuple(describe_model(model, None, name) for name, model in others)


@probe("training", check="Trainer's arguments")
def read_training(context: Context) -> Training | None:
    return context.subject.training_settings()


@probe("torch_format_fails", default=False)
def try_torch_format(context: Context) -> bool:
    """datasets 4.0 imports a class for it that torchvision 0.26 lacks, and Colab has both."""
    if (formatting := sys.modules.get("datasets.formatting")) is None:
        return False
    try:
        formatting.get_formatter("torch").recursive_tensorize(0)
    except ImportError:
        return True
    return False


def describe_model(model: Any, tokenizer: Tokenizer | None, variable: str = "model") -> Model:
    base = model_parts.base_of(model)
    config: Any = getattr(base, "config", None)
    config = config if isinstance(config, transformers.PretrainedConfig) else None
    text = config and config.get_text_config()
    table, head = model_parts.token_table(model), model_parts.output_head(model)
    checkpoint = getattr(config, "name_or_path", "") or ""
    causal = {module.is_causal for module in model.modules() if "is_causal" in vars(module)}
    generates = config is not None and hasattr(base, "can_generate") and base.can_generate()
    encoder_decoder = getattr(config, "is_encoder_decoder", False)
    classifies = config is not None and "Classif" in type(base).__name__
    return Model(
        kind=type(base).__name__,
        variable=variable,
        checkpoint=checkpoint,
        tokens=_table(model, table),
        head=_table(model, head),
        head_sizes=_head_sizes(model, head),
        last_linear=_table(model, _last_linear(model)),
        positions=_positions(model),
        tied=table is not None and head is not None and table.weight is head.weight,
        resizable=hasattr(base, "resize_token_embeddings"),
        table_adapted=_is_table_adapted(model, (table, head)),
        vocab_size=getattr(text, "vocab_size", None),
        classes=config.num_labels if classifies else None,
        max_positions=getattr(text, "max_position_embeddings", None),
        pad_id=getattr(text, "pad_token_id", None),
        start_id=getattr(config, "decoder_start_token_id", None),
        new_head=classifies and type(base).__name__ not in (config.architectures or ()),
        problem_type=getattr(config, "problem_type", None),
        causal=not encoder_decoder and (generates or causal == {True}),
        generates=generates,
        arguments=tuple(model_parts.forward_parameters(model)),
        adapter=_adapter(model),
        quantised=bool(getattr(base, "is_quantized", False)),
        trainable=sum(weight.requires_grad for weight in model.parameters()),
        trainable_in_float16=_trainable_in(model, torch.float16),
        trainable_in_bfloat16=_trainable_in(model, torch.bfloat16),
        new_tokens=_new_tokens(table, tokenizer, checkpoint),
        has_config=config is not None,
        inner=() if isinstance(base, transformers.PreTrainedModel) else _inner(model, variable),
        ties_itself=bool(getattr(config, "tie_word_embeddings", False)),
        table_in_graph=table is not None and _is_in_graph(table.weight),
        recurrent=any(isinstance(module, nn.RNNBase) for module in model.modules()),
        channels=getattr(getattr(config, "vision_config", config), "num_channels", None),
        constructors=_constructors(model),
    )


def _trainable_in(model: nn.Module, dtype: torch.dtype) -> int:
    return sum(weight.requires_grad and weight.dtype is dtype for weight in model.parameters())


def _inner(wrapper: nn.Module, variable: str) -> tuple[Model, ...]:
    """The outermost models of transformers within a module of another kind."""
    found: dict[str, nn.Module] = {}
    for path, module in wrapper.named_modules():
        is_new = not path.startswith(tuple(f"{outer}." for outer in found))
        if is_new and isinstance(model_parts.base_of(module), transformers.PreTrainedModel):
            found[path] = module
    described = (describe_model(x, None, submodule(variable, path)) for path, x in found.items())
    return tuple(dataclasses.replace(model, wrapper=variable) for model in described)


def _is_in_graph(weight: torch.Tensor) -> bool:
    """Whether it has a gradient, or a graph that was built from it is still alive."""
    if not (is_readable(weight) and weight.is_leaf and weight.requires_grad):
        return False
    if weight.grad is not None:
        return True

    def notes() -> Any:
        """Of the node that adds up its gradient, which lives only as long as a graph holds it."""
        with torch.inference_mode(False), torch.enable_grad():
            return torch.autograd.graph.get_gradient_edge(weight).node.metadata

    notes()["trainlab"] = True
    return notes().pop("trainlab", False)


def _constructors(model: nn.Module) -> dict[str, Line]:
    lines = ((path, definition_of(type(x).__init__)) for path, x in model.named_modules())
    return {path: line for path, line in lines if line}


def describe_tokenizer(tokenizer: PreTrainedTokenizerBase) -> Tokenizer:
    base = tokenizer.vocab_size
    added = {id_: str(token) for id_, token in tokenizer.added_tokens_decoder.items()}
    return Tokenizer(
        checkpoint=tokenizer.name_or_path,
        size=max(base, max(added, default=0) + 1),
        base_size=base,
        added={id_: text for id_, text in added.items() if id_ >= base},
        special=frozenset(tokenizer.all_special_ids),
        markers=added,
        pad_id=tokenizer.pad_token_id,
        pad=tokenizer.pad_token,
        eos_id=tokenizer.eos_token_id,
        eos=tokenizer.eos_token,
        unknown_id=tokenizer.unk_token_id,
        pads_left=tokenizer.padding_side == "left",
        masks="attention_mask" in tokenizer.model_input_names,
    )


def _path_to(model: nn.Module, layer: nn.Module) -> str:
    return next((name for name, module in model.named_modules() if module is layer), "the model")


def _table(model: nn.Module, layer: Any) -> Table | None:
    if layer is None:
        return None
    trainable = any(weight.requires_grad for weight in layer.parameters())
    return Table(_path_to(model, layer), model_parts.row_count(layer), trainable)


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
    sizes = {f"{path}.weight": model_parts.row_count(head)}
    if isinstance(getattr(head, "bias", None), torch.Tensor):
        sizes[f"{path}.bias"] = len(head.bias)
    return sizes


def _adapter(model: Any) -> Adapter | None:
    configs = getattr(model, "peft_config", None)
    if not isinstance(configs, dict) or not configs:
        return None
    active = getattr(model, "active_adapter", None)
    name = active if isinstance(active, str) else next(iter(configs))
    config = configs[name]
    return Adapter(name, bool(config.inference_mode), bool(config.is_prompt_learning))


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


def _is_table_adapted(model: nn.Module, tables: Collection[nn.Module | None]) -> bool:
    """PEFT's wrappers keep the layer that they replace under one of these names."""
    return any(
        inner in tables
        for module in model.modules()
        if hasattr(module, "base_layer") or hasattr(module, "original_module")
        for inner in module.modules()
    )


def _last_linear(model: nn.Module) -> nn.Linear | None:
    layers = [x for x in model.modules() if type(x) is nn.Linear]
    return layers[-1] if layers else None
