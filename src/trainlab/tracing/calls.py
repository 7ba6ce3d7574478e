"""See what the model, and the transformer within it, are called with."""

import inspect
import sys

import torch
import transformers
from transformers import GenerationMixin

from trainlab.adapters.data_parallel import running_share
from trainlab.facts.trace import Array, Prompts
from trainlab.inspection.fields import describe_fields, numbers_in
from trainlab.inspection.model_parts import predicts_next_token
from trainlab.inspection.stack import Stack
from trainlab.source import Line, outward
from trainlab.tracing.provenance import Provenance, is_called_directly, users_site
from trainlab.tracing.torch_call import Args, Kwargs

_SAY_WHERE_ROWS_END = ("attention_mask", "position_ids", "lengths")
_BETWEEN_USER_AND_HOOK = ("torch.nn.modules.module", "torch._dynamo.eval_frame")


class Calls:
    def __init__(self, provenance: Provenance) -> None:
        self.count = 0
        self.returns_tensor = False
        self.inputs: dict[str, Array] = {}
        self.line: Line | None = None
        self.masked: dict[str, bool] = {}
        self.prompts: Prompts | None = None
        self._provenance = provenance

    def hook_into(self, model: torch.nn.Module | None) -> None:
        """It leaves the hooks on the model, and the rehearsal takes them away."""
        if model is None or isinstance(model, torch.jit.ScriptModule):  # which takes no hooks
            return
        model.register_forward_pre_hook(self.note_inputs, with_kwargs=True)
        model.register_forward_hook(self.note_output)
        for module in model.modules():
            if isinstance(module, transformers.PreTrainedModel):
                module.register_forward_pre_hook(self.note_mask, with_kwargs=True)

    def note_inputs(self, _: object, args: Args, kwargs: Kwargs) -> None:
        share = running_share()
        self.count += share is None or share.number == 0
        if not self.inputs:
            given = {f"[{index}]": part for index, part in enumerate(args)} | kwargs
            self.inputs = describe_fields(given, values=False)
            site = users_site() if is_called_directly(_BETWEEN_USER_AND_HOOK) else None
            self.line = site.line if site else None

    def note_output(self, _: object, __: object, output: object) -> None:
        self.returns_tensor = isinstance(output, torch.Tensor)

    def note_mask(self, module: torch.nn.Module, args: Args, kwargs: Kwargs) -> None:
        takes = inspect.signature(module.forward).parameters
        given = dict(zip(takes, args, strict=False)) | kwargs
        self._note_prompts(module, given.get("attention_mask"))
        ids = given.get("input_ids")
        if "attention_mask" in takes and isinstance(ids, torch.Tensor):
            origin = self._provenance.of(ids)
            if field := origin.carries and self._provenance.twins.get(
                origin.carries, origin.carries
            ):
                told = any(given.get(name) is not None for name in _SAY_WHERE_ROWS_END)
                self.masked.setdefault(field, told)

    def _note_prompts(self, module: torch.nn.Module, mask: object) -> None:
        if (self.prompts and self.prompts.right_padded) or not predicts_next_token(module):
            return
        is_generating = Stack(outward(sys._getframe())).calls_of(GenerationMixin.generate)
        if is_generating and (values := numbers_in(mask)) is not None and values.ndim == 2:
            site = users_site()
            self.prompts = Prompts(len(values), int((values[:, -1] == 0).sum()), site and site.line)
