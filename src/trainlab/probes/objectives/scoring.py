"""Find the token at which a row's score is read: the only one whose last state gets a gradient."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import transformers

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.subject import Subject
from trainlab.facts.objectives import Scoring
from trainlab.facts.setup import Model
from trainlab.facts.trace import DryRun
from trainlab.probes.dry_run import set_mode
from trainlab.probes.survey import Survey


class _Reads(NamedTuple):
    """One call of a transformer. Each has the shape (rows, tokens)."""

    ids: torch.Tensor
    real: torch.Tensor
    read: torch.Tensor


def find_reads(subject: Subject, survey: Survey, model: Model | None) -> Scoring | None:
    """It takes a step, so it is left out for language models, and for encoders padded as usual."""
    run = max(survey.runs, key=_padding_in)
    if subject.model is None or model is None or not _padding_in(run):
        return None
    is_decoder = run.trace.left_to_right or any(x.causal for x in model.inner or (model,))
    pads_left = getattr(subject.tokenizer, "padding_side", None) == "left"
    predicts_tokens = model.generates or any(
        x.kind == "label" and x.rows > 1000 for x in run.trace.lookups
    )
    if predicts_tokens or not (is_decoder or pads_left):
        return None
    calls: list[_Reads] = []
    with rehearsal(subject), torch.enable_grad():
        for module in subject.model.modules():
            if isinstance(module, transformers.PreTrainedModel) and module.base_model is module:
                module.register_forward_hook(functools.partial(_follow, calls), with_kwargs=True)
        batch = survey.split.collate(survey.split.rows.fetch(run.rows))
        set_mode(subject, survey.split, training=True)
        loss = subject.loss_in(subject.take_step(batch, training=True))
        if not calls and loss is not None and loss.requires_grad:
            loss.backward()
    if not calls or any(call.read.sum(1).max() != 1 for call in calls):
        return None
    return _summary(calls, is_decoder, getattr(subject.tokenizer, "eos_token_id", None))


def _padding_in(run: DryRun) -> int:
    masks = (x.values for name, x in run.batch.items() if "attention_mask" in name)
    return sum(int((mask == 0).sum()) for mask in masks if mask is not None)


def _follow(
    calls: list[_Reads], module: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any], output: Any
) -> None:
    given = dict(zip(inspect.signature(module.forward).parameters, args, strict=False), **kwargs)
    ids, mask, states = given.get("input_ids"), given.get("attention_mask"), output[0]
    if ids is None or mask is None or not ids.shape == mask.shape == states.shape[:2]:
        return

    def note(gradient: torch.Tensor) -> None:
        calls.append(_Reads(ids.cpu(), mask.cpu() != 0, gradient.ne(0).any(-1).cpu()))

    states.requires_grad_().register_hook(note)  # a frozen transformer's need none otherwise


def _summary(calls: list[_Reads], is_decoder: bool, eos: int | None) -> Scoring:
    rows = [_Reads(*row) for call in calls for row in zip(*call, strict=True) if row[2].any()]
    padded = [row for row in rows if not row.real.all()]
    pad_id = int(padded[0].ids[~padded[0].real][0]) if padded else None
    at_padding = early = 0
    for ids, real, read in rows:
        place = int(read.nonzero())
        # Where padding is the eos token, a model reads the token before that, in use as well.
        unseen = set(ids[place + 1 :][real[place + 1 :]].tolist()) - {pad_id, eos}
        at_padding += not real[place]
        early += bool(is_decoder and real[place] and unseen)
    pads_left = any(not row.real[0] for row in padded)
    return Scoring(len(rows), len(padded), at_padding, early, pad_id, pads_left)
