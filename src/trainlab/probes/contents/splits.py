"""Read each split once, and gather what all of them say."""

import functools
from dataclasses import replace

import datasets
import numpy as np
from torch.utils.data import Subset

from trainlab.adapters.rehearsal import rehearsal
from trainlab.adapters.splits import Split
from trainlab.adapters.subject import Subject
from trainlab.facts.contents import Comparison, Contents, SplitContents
from trainlab.facts.setup import Model, Tokenizer
from trainlab.facts.trace import DryRun, FirstLayer
from trainlab.probes.contents import reading
from trainlab.probes.contents.comparison import compare
from trainlab.probes.contents.rescaling import Alterations
from trainlab.probes.contents.roles import Roles, roles_in
from trainlab.probes.contents.summary import summarise
from trainlab.probes.probe import Context, probe
from trainlab.probes.splits import Surveys
from trainlab.skipping import CannotCheck
from trainlab.wording import counted


class ContentsReader:
    """Give it the training split first."""

    def __init__(
        self,
        roles: Roles,
        first_layers: tuple[FirstLayer, ...],
        tokenizer: Tokenizer | None,
        pad: int | None,
    ) -> None:
        self._roles, self._first_layers, self._tokenizer = roles, first_layers, tokenizer
        self._pad = pad if tokenizer is None else tokenizer.pad_id
        self._splits: list[SplitContents] = []
        self._comparisons: list[Comparison] = []
        self._train: tuple[Split, reading.Reading] | None = None

    def add(
        self,
        subject: Subject,
        split: Split,
        run: DryRun,
        seconds: float | None,
        is_held_out: bool = True,
        *,
        altered: Alterations | None = None,
        is_all: bool = True,
    ) -> SplitContents:
        """`run` is a batch of this split.

        Without `is_all`, the split holds only the first of the rows.
        """
        roles = self._roles
        if not roles.inputs:
            raise CannotCheck("no field of its batches is known to reach the model")
        with rehearsal(subject, training=split.training):
            found = reading.read(split, run, roles, self._pad, seconds)
        summary = summarise(split, found, roles, self._tokenizer, altered or {})
        total = summary.total if is_all else None
        self._splits.append(replace(summary, total=total, is_held_out=is_held_out))
        if split.training:
            self._train = self._train or (split, found)
        elif self._train:
            self._comparisons.append(self._compare(split, found, *self._train))
        return self._splits[-1]

    def _compare(
        self, held: Split, asked: reading.Reading, train: Split, taught: reading.Reading
    ) -> Comparison:
        is_same = _are_one_dataset(held, train)
        by_value = compare(held.name, asked, taught, self._roles, is_same)
        if by_value.shared or is_same or not (held.size_known and train.size_known):
            return by_value
        # A random augmentation gives a shared row other values each time.
        (whole, asked), (other, taught) = _as_items(held, asked), _as_items(train, taught)
        if whole is not other:
            return by_value
        return replace(compare(held.name, asked, taught, self._roles, is_same), by_index=True)

    def free_name(self, name: str) -> str:
        """`eval`, and then `eval 2`."""
        taken = sum(split.name.startswith(name) for split in self._splits)
        return f"{name} {taken + 1}" if taken else name

    def contents(self) -> Contents | None:
        found = Contents(tuple(self._splits), tuple(self._comparisons), self._first_layers)
        return found if self._splits else None


@probe(
    "contents",
    needs=("surveys", "tokenizer", "model"),
    check="what the data says",
    doing="Reading the rows",
    cost=10,
    thorough=True,
)
def read_contents(
    context: Context, surveys: Surveys, tokenizer: Tokenizer | None, model: Model | None
) -> Contents | None:
    collated = [each for each in surveys.values() if each.runs and each.runs[0].batch]
    if not (collated and context.subject.asked):  # after a crash, only its cause is looked for
        return None
    traced, pad = collated[0].runs[0], model.pad_id if model else None
    roles = roles_in(traced, model)
    reader = ContentsReader(roles, traced.trace.first_layers, tokenizer, pad)
    # With no other split and no classes, a sample tells all that is asked.
    seconds = context.scan_seconds / 2 if len(collated) > 1 or roles.task == "classes" else None
    for survey in collated:
        check, run = f"the classes, overlap and values of {survey.split.name}", survey.runs[0]
        add = functools.partial(reader.add, altered=_altered_in_one(run, traced))
        found = context.attempt(check, add, context.subject, survey.split, run, seconds)
        if found and seconds is not None and survey.split.sampled_all and not found.is_whole:
            reason = f"{counted(len(found.read), 'row')} were compared; raise scan_seconds"
            context.skip(f"the rest of {check}", reason)
    return reader.contents()


def _altered_in_one(run: DryRun, other: DryRun) -> Alterations:
    """The fields that the step changes for one of two splits only, so that they do not compare."""
    unchanged = {layer.field: layer.is_unchanged for layer in other.trace.first_layers}
    layers = (layer for layer in run.trace.first_layers if layer.field in unchanged)
    return {layer.field: None for layer in layers if layer.is_unchanged != unchanged[layer.field]}


def _as_items(split: Split, found: reading.Reading) -> tuple[object, reading.Reading]:
    """The dataset within any Subsets, and the reading with its indices in place of the hashes."""
    dataset, indices = split.original, found.rows
    while type(dataset) is Subset and not getattr(dataset.indices, "is_cuda", False):
        indices = np.asarray(dataset.indices)[indices]
        dataset = dataset.dataset
    return dataset, replace(found, digests=indices)


def _are_one_dataset(one: Split, other: Split) -> bool:
    first, second = one.original, other.original
    if one.sampled or other.sampled:  # a sampler may pick other rows for each
        return first is second and set().union(*one.sampled) == set().union(*other.sampled)
    is_arrow = isinstance(first, datasets.Dataset) and isinstance(second, datasets.Dataset)
    return first is second or (is_arrow and first._fingerprint == second._fingerprint)
