"""A checker for each exercise.

Each tries the reader's objects, and refuses the ways of hiding a fault that people reach for
first. An objection says what is still wrong, and leaves the cause for the reader to find.
"""

import copy
import statistics
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import torch
from torch.utils.data import DataLoader
from transformers import Trainer

import trainlab
from trainlab.wording import counted, quoted
from trainlab.workshop.office import THINGS
from trainlab.workshop.verdict import exercise

Step: TypeAlias = Callable[[Any], torch.Tensor]


@exercise("The guard has been cut short, and the goose is on its shelf.")
def talkative_guard(trainer: Trainer) -> Iterator[str]:
    if len(trainer.train_dataset) < 401:
        yield "A note has gone missing. Keep all 401 of them."
    yield from _faults(trainer)
    yield from _unfinished(trainer)


@exercise("The model and the tokenizer speak the same language again.")
def night_shift(trainer: Trainer) -> Iterator[str]:
    yield from _faults(trainer)
    if "<bites>" not in trainer.data_collator.tokenizer.get_vocab():
        yield "The error is gone, but these ids mean other words than those the model learned."
    yield from _unfinished(trainer)
    if _training_loss(trainer) > 1.5:
        yield "It trains, but it is not the model that the day shift taught."


@exercise("Both stowaways are aboard, and the model still runs anywhere.")
def stowaways(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    yield from _faults(model, loader, step=step)
    try:
        copy.deepcopy(model).cpu()(next(iter(loader))["input_ids"])
    except RuntimeError:
        yield "It runs on the GPU, and no longer on the CPU."


@exercise("Every note gets its prediction, whatever the batch size.")
def last_in_queue(trainer: Trainer) -> Iterator[str]:
    if len(trainer.eval_dataset) < 65:
        yield "A note has gone missing. Keep all 65 of them."
    yield from _faults(trainer)
    for size in (1, 8, 32):
        batch = trainer.data_collator(_inputs(trainer.eval_dataset, size))
        if (shape := trainer.model(**batch)["logits"].shape) != (size, 4):
            yield f"A batch of {counted(size, 'note')} gives logits of {tuple(shape)}."


@exercise("The best model is now the one that makes the fewest mistakes.")
def best_of_the_worst(trainer: Trainer) -> Iterator[str]:
    yield from _unfinished(trainer)
    history = trainer.state.log_history
    lowest = min(record["eval_error_rate"] for record in history if "eval_error_rate" in record)
    held = trainer.predict(trainer.eval_dataset).metrics["test_error_rate"]
    if held > lowest:
        yield f"The model in memory gets {held:.0%} wrong, and the run had one with {lowest:.0%}."
    yield from _faults(trainer)


@exercise("The highlighter now lands on the thing itself.")
def highlighter(trainer: Trainer) -> Iterator[str]:
    yield from _faults(trainer)
    tokenizer = trainer.data_collator.tokenizer
    for note in trainer.train_dataset:
        tags = zip(note["input_ids"], note["labels"], strict=True)
        marked = tokenizer.decode([id_ for id_, tag in tags if tag == 1])
        # It is as usual to tag only the first token of a word as to tag them all.
        if not (marked and _thing_in(note["text"]).startswith(marked)):
            yield f"In {quoted(note['text'])} the tag is on {quoted(marked)}."
    yield from _unfinished(trainer)


@exercise("One softmax is enough, and the floor is gone.")
def glass_floor(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    yield from _unlearned(model, loader, step)


@exercise("Every word is paid for. Stop.")
def telegram(trainer: Trainer) -> Iterator[str]:
    yield from _faults(trainer)
    if any(note["labels"] != note["input_ids"] for note in trainer.train_dataset):
        yield "The labels are still not the ones that this model expects."
    yield from _unfinished(trainer)


@exercise("The number 13 has a row of its own.")
def ghost_train(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    if sum(len(batch["shelf"]) for batch in loader) < 240:
        yield "Some journeys have gone missing. Keep all 240 of them."
    yield from _unlearned(model, loader, step)


@exercise("It wakes up knowing all that it knew.")
def amnesia(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    yield from _unlearned(model, loader, step)


@exercise("Each parcel is weighed on its own.")
def scales(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    yield from _unlearned(model, loader, step)


@exercise("One exam, sixty notes, one answer.")
def examiner(trainer: Trainer) -> Iterator[str]:
    yield from _faults(trainer)
    if (scored := len(trainer.predict(trainer.eval_dataset).predictions)) < 60:
        yield f"Only {scored} of the 60 notes are scored."


def _faults(*objects: object, **keywords: Any) -> Iterator[str]:
    findings = trainlab.check(*objects, **keywords).findings
    if count := sum(finding.severity != "note" for finding in findings):
        yield f"The lab finds {counted(count, 'fault')} in this set-up."


def _unlearned(model: torch.nn.Module, loader: DataLoader[Any], step: Step) -> Iterator[str]:
    yield from _faults(model, loader, step=step)
    with torch.no_grad():
        loss = statistics.fmean(step(batch).item() for batch in loader)
    if not loss < 0.1:
        yield f"The loss is {loss:.2f}, and a trained model gets it below 0.1."


def _unfinished(trainer: Trainer) -> Iterator[str]:
    if not 0 < trainer.state.max_steps <= trainer.state.global_step:
        yield "The training has not run to its end. Run trainer.train()."


def _thing_in(text: str) -> str:
    return next(thing for shelf in THINGS.values() for thing in shelf if thing in text.split())


def _training_loss(trainer: Trainer) -> float:
    return next(record["loss"] for record in trainer.state.log_history if "loss" in record)


def _inputs(notes: Any, count: int) -> list[dict[str, Any]]:
    return notes.select_columns(["input_ids", "label"]).to_list()[:count]
