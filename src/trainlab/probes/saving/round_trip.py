"""The probe: make the round trip that the user will make after the run."""

import functools
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.checkpoints import sources
from trainlab.checkpoints.saved_adapter import active_adapter, has_adapter
from trainlab.checkpoints.saved_layout import slots_in
from trainlab.checkpoints.saved_tokenizer import has_tokenizer
from trainlab.checkpoints.weight_files import StoredWeights, weights_in
from trainlab.facts.checkpoints import Run
from trainlab.facts.saving import Base, LayerChange, RoundTrip
from trainlab.facts.setup import Tokenizer
from trainlab.inspection import model_parts
from trainlab.probes.checkpoint_weights import is_readable
from trainlab.probes.probe import Context, probe
from trainlab.probes.saving import base, layers, loading, outputs, saving, ties
from trainlab.probes.saving.tokenizer import saved_tokenizer
from trainlab.probes.splits import Surveys
from trainlab.sandbox.network import offline
from trainlab.sandbox.tensors import MOST_WEIGHT_BYTES
from trainlab.skipping import CannotCheck
from trainlab.source import is_users
from trainlab.wording import clipped, quoted, size

CHECK = "saving and loading"
_FULL_LOAD = "a full load of the saved model"
_OUTPUTS = "the outputs of the loaded model"
_BASE = "the adapter's base"


@probe(
    "round_trip",
    needs=("surveys", "tokenizer", "run"),
    check=CHECK,
    doing="Saving and loading",
    thorough=True,
)
def make_round_trip(
    context: Context, surveys: Surveys, tokenizer: Tokenizer | None, run: Run | None
) -> RoundTrip | None:
    subject, model = context.subject, context.subject.model
    if model is None or not subject.asked or context.reason_not_to_run:
        return None
    saves_checkpoints = bool(run and run.arguments and run.arguments.save_strategy != "no")
    # Of a plain module, all that can be asked is whether the trainer can write its tied weights.
    is_loadable = isinstance(_innermost(model), PreTrainedModel)
    if not (is_loadable or (saves_checkpoints and layers.shared_names(model))):
        return None
    subject.require_runnable()
    if not is_readable(model):
        raise CannotCheck("some weights are offloaded")
    split = next((survey.split for survey in surveys.values() if survey.runs), None)
    with rehearsal(subject) as error, offline(), tempfile.TemporaryDirectory() as folder:
        if error:
            raise CannotCheck(f"setting up training raises {type(error).__name__}")
        trip = _Trip(context, model, Path(folder), split).make(bool(tokenizer and tokenizer.added))
    if trip.refusal:
        return replace(trip, refusal=replace(trip.refusal, during_run=saves_checkpoints))
    return trip


class _Trip:
    """A small model is loaded in full. Any other is compared with one that has no weights."""

    def __init__(self, context: Context, model: Any, folder: Path, split: Split | None) -> None:
        self.context, self.subject, self.split = context, context.subject, split
        self.model, self.core, self.folder = model, _innermost(model), folder
        self.nbytes = sum(weight.nbytes for weight in model.parameters())
        self.is_quantised = any(type(x) is not nn.Parameter for x in model.parameters())
        # The sandbox takes back writes to this many bytes of weights.
        self.is_small = self.nbytes <= MOST_WEIGHT_BYTES and not self.is_quantised
        self.adapter = active_adapter(model) if has_adapter(model) else None
        tokenizer = self.subject.tokenizer
        self.tokenizer = tokenizer if isinstance(tokenizer, PreTrainedTokenizerBase) else None

    def make(self, has_added_tokens: bool) -> RoundTrip:
        by_trainer = self.subject.module_to_save() is not None
        trip = RoundTrip(type(self.core).__name__, by_trainer, self.adapter is not None)
        if self.adapter and self.core is not model_parts.base_of(self.model):
            return replace(trip, wrapper=_path_to(self.core, model_parts.base_of(self.model)))
        source, name = self._find_base()
        if self.adapter and sources.holds_adapter(name):
            return replace(trip, base=Base(name, is_adapter=True))
        tests_tokenizer = self._prepare(has_added_tokens)
        if refusal := saving.refusal_to_save(self.subject, self.model, self.folder):
            return replace(trip, refusal=refusal)
        if not isinstance(self.core, PreTrainedModel):
            return trip
        stored = self._stored()
        if by_trainer and (stored.prefix or (self.adapter and not stored)):
            wrapper = _path_to(self.model, self.subject.module_to_save())
            if wrapper := wrapper or stored.prefix:
                return replace(trip, wrapper=wrapper)
        if tests_tokenizer and (by_trainer or self.tokenizer is not None):
            arguments = self.folder, self.tokenizer, self.core
            found = self.context.attempt("the saved tokenizer", saved_tokenizer, *arguments)
            trip = replace(trip, tokenizer=found)
        comparison = self._compare_layers()
        changes = tuple(filter(self._matters, comparison.changes))
        trip = replace(trip, layers=changes, arguments=self._excusing_arguments(changes))
        if self.adapter:
            found_base = self._compare_base(source, name, comparison, stored)
            trip = replace(trip, base=found_base, ties=tuple(ties.ties_under_adapter(comparison)))
        else:
            generation = tuple(loading.generation_changes(self.core, self.folder))
            found_ties = tuple(ties.ties_of_model(comparison, stored))
            trip = replace(trip, generation=generation, ties=found_ties)
        if comparison.changes or any(x.loses_weights and not self.adapter for x in trip.ties):
            return trip
        return self.context.attempt(_OUTPUTS, self._with_outputs, trip, comparison, source) or trip

    def _find_base(self) -> tuple[Path | None, str]:
        """Also point each adapter at its base's folder, or PEFT would ask the Hub about it."""
        found: tuple[Path | None, str] = None, ""
        for adapter, config in self.model.peft_config.items() if self.adapter else ():
            name = config.base_model_name_or_path or self.core.__dict__.get("name_or_path") or ""
            source = sources.folder_of(str(name), config.revision)
            config.base_model_name_or_path = str(source or "")
            if adapter == self.adapter:
                found = source, str(name)
        return found

    def _prepare(self, has_added_tokens: bool) -> bool:
        """Return whether the tokenizer is saved too, which is slow beside the rest."""
        self.subject.set_mode(training=False)
        if self.is_small:
            saving.nudge_trainable_weights(self.model)
            return True
        saving.leave_out_values(self.model, keep_every_key=self.adapter is not None)
        reason = (
            "it is quantised" if self.is_quantised else f"it has {size(self.nbytes)} of weights"
        )
        self.context.skip(
            _FULL_LOAD, f"{reason}: names, shapes and sampled values were compared on meta"
        )
        if self.tokenizer is None or has_added_tokens or self.tokenizer.chat_template:
            return True
        self.tokenizer.save_pretrained = lambda *_, **__: ()
        return False

    @property
    def _weights_folder(self) -> Path:
        """PEFT gives an adapter that has a name a folder of its own."""
        named = self.folder / (self.adapter or "")
        return named if named.is_dir() else self.folder

    def _stored(self) -> StoredWeights:
        stored = weights_in(self._weights_folder)
        config = "adapter_config.json" if self.adapter else "config.json"
        if stored is None or not (self._weights_folder / config).is_file():
            raise CannotCheck("what is saved is not for from_pretrained")
        return stored

    def _compare_layers(self) -> layers.Comparison:
        config = self.core.config
        try:
            config = config if self.adapter else type(config).from_pretrained(self.folder)
            built = layers.without_weights(self.core, config)
        except Exception as error:  # noqa: BLE001  It is reported as the reason.
            reason = f"{type(error).__name__}: {clipped(str(error), 100)}"
            raise CannotCheck(f"its config alone does not build the model: {reason}") from None
        return layers.Comparison(self.core, built, adapted=self.adapter is not None)

    def _matters(self, change: LayerChange) -> bool:
        """Under an adapter, a frozen layer may sit in a wrapper, such as one that casts."""
        if not (self.adapter and change.trained and change.built):
            return True
        layer = self.core.get_submodule(change.path)
        same = list(change.trained.shapes.values()) == list(change.built.shapes.values())
        return not same or any(weight.requires_grad for weight in layer.parameters())

    def _excusing_arguments(self, changes: tuple[LayerChange, ...]) -> tuple[str, ...]:
        """In transformers' own classes, an argument only leaves a layer out, such as a pooler."""
        only_absent = all(change.trained is None for change in changes)
        excused = is_users(type(self.core)) or only_absent
        return layers.constructor_arguments(self.core) if excused else ()

    def _compare_base(
        self, source: Path | None, name: str, comparison: layers.Comparison, stored: StoredWeights
    ) -> Base | None:
        if source is None or weights_in(source) is None:
            absent = f"{quoted(name)} is not on disk, and nothing is downloaded"
            self.context.skip(_BASE, absent if name else "the adapter's config names none")
            return None
        saved = {id(x) for slot in slots_in(self.model, stored) for x in slot.tensors.values()}
        saved |= {
            id(x) for key, x in self.model.state_dict(keep_vars=True).items() if key in stored
        }
        tokenizer = self.tokenizer if has_tokenizer(self.folder) else None
        config = self.model.peft_config[self.adapter]
        found = base.base_against(
            source, self.core, config, comparison, saved, tokenizer, self.is_small
        )
        keeps_stops = (self.folder / "generation_config.json").is_file()
        return replace(found, name=name, lost_stops=() if keeps_stops else found.lost_stops)

    @functools.cached_property
    def _inputs(self) -> dict[str, Any]:
        return outputs.inputs_for(self.core, self.split)

    def _with_outputs(
        self, trip: RoundTrip, comparison: layers.Comparison, source: Path | None
    ) -> RoundTrip:
        exact = outputs.computes_exactly(self.model)
        if comparison.settings:
            ours = outputs.output_of(self.core, self._inputs)
            theirs = outputs.output_of(comparison.with_trained_weights(), self._inputs)
            if gap := outputs.gap_between(ours, theirs, exact):
                settings = tuple(comparison.settings)
                return replace(trip, settings=settings, output_gap=gap, outputs_compared=True)
        if not self.is_small or not self._can_load(trip):
            return trip
        try:
            if source:
                loaded = loading.load_adapter(self.model, self.core, source, self._weights_folder)
            else:
                loaded = loading.load_model(self.core, self.folder)
        except Exception as error:  # noqa: BLE001  It is the finding.
            return replace(trip, refusal=saving.refusal_of("loading", error))
        differing = loading.differing_tensors(self.core, model_parts.base_of(loaded))
        ours, theirs = (outputs.output_of(x, self._inputs) for x in (self.model, loaded))
        exact = exact and next(self.model.parameters()).device.type == "cpu"
        gap = outputs.gap_between(ours, theirs, exact)
        trip = replace(trip, differing=differing, output_gap=gap, outputs_compared=True)
        if gap is None and any(tie.kind == "adapted" for tie in trip.ties):
            merged = outputs.output_of(loaded.merge_and_unload(), self._inputs)
            if exact and not outputs.gap_between(theirs, merged, exact):
                return replace(trip, ties=())
        return trip

    def _can_load(self, trip: RoundTrip) -> bool:
        if not self.adapter:
            return True
        # These are converted, or activated again, by a call that only the user knows.
        is_special = base.changes_its_base(self.model.peft_config[self.adapter])
        active = self.model.active_adapters
        is_alone = len(active() if callable(active) else active) == 1
        return trip.base is not None and is_alone and not is_special


def _innermost(model: nn.Module) -> Any:
    """The model under any number of PEFT's and torch's wrappers."""
    inner = model_parts.unwrapped(model_parts.base_of(model))
    return model if inner is model else _innermost(inner)


def _path_to(inner: nn.Module, outer: Any) -> str:
    path = next(name for name, module in outer.named_modules() if module is inner)
    return f"{path}." if path else ""
