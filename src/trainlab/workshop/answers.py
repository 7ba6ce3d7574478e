"""A checker for each exercise, named after its title in the notebook.

Each judges what the reader's objects do, and not how they are written. So any right answer passes,
and one that only hides the fault does not.
"""

import math
import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import pairwise

import torch
from torch.nn import Linear, Module, RNNBase, RNNCellBase
from torch.nn.functional import cross_entropy
from transformers import Trainer

from trainlab.wording import counted, quoted
from trainlab.workshop import measuring, requirements
from trainlab.workshop.corpus import SHELVES, THINGS, chats, notes
from trainlab.workshop.grading import exercise
from trainlab.workshop.loop_trial import Loop, Trial
from trainlab.workshop.measuring import Loader, Step
from trainlab.workshop.small_models import reply
from trainlab.workshop.vocabulary import bert_tokenizer, chat_tokenizer, gpt_tokenizer

_ITEMS = {item for shelf in THINGS.values() for item in shelf}
_SCORES = torch.arange(4.0).log_softmax(-1)
_GUARDS_NOTE = "found a goose on the roof of the night train"
_ANOTHER_MYSTERY = "These objects belong to another mystery. Run this one's cell, then its check."


@exercise("The guard's note fits, and the goose is on its shelf.")
def talkative_guard(trainer: Trainer) -> Iterator[str]:
    tokenizer, rows = bert_tokenizer(), measuring.training_rows(trainer)
    yield from requirements.all_kept(len(rows), 401)
    texts = [tokenizer.decode(row.ids, skip_special_tokens=True) for row in rows]
    handed, ordinary = Counter(texts), Counter(note["text"] for note in notes(400))
    if cut := (ordinary - handed).total():
        yield f"That cuts {counted(cut, 'note')} that the model had room for. Only one is too long."
    guards = [row for row, text in zip(rows, texts, strict=True) if text.startswith(_GUARDS_NOTE)]
    if not guards:
        yield f"The guard's note no longer begins {quoted(_GUARDS_NOTE)}. There is room for that."
    if any(row.labels != [SHELVES.index("animals")] for row in guards):
        yield "The goose belongs on the animals' shelf. Keep its label as it was."
    yield from requirements.no_findings(trainer)
    yield from requirements.finished(trainer)


@exercise("The model and the tokenizer speak the same language again.")
def night_shift(trainer: Trainer) -> Iterator[str]:
    day_tokenizer = gpt_tokenizer()
    for row in measuring.training_rows(trainer):
        if "found a" not in (read := day_tokenizer.decode(row.ids)):
            yield f"In the words that it learned, the model reads a note as {quoted(read)}."
    yield from requirements.no_findings(trainer)
    yield from requirements.finished(trainer)
    losses = (log.get("loss", log.get("train_loss")) for log in trainer.state.log_history)
    if (first := next(loss for loss in losses if loss is not None)) > 1.5:
        yield f"It starts at a loss of {first:.1f}, so it is not the day shift's model."


@exercise("Both stowaways are aboard, and the model still runs anywhere.")
def stowaways(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    if measuring.device_of(model).type != "cuda":
        yield "The model is not on the GPU. Move it there, and bring the stowaways along."
    yield from requirements.no_findings(model, loader, step=step)
    layers = measuring.layers_used(model, loader, step)
    if not any(isinstance(layer, RNNBase | RNNCellBase) for layer in layers):
        yield "The model no longer reads a note word by word. Keep its GRU."
    loss, labels = measuring.loss_for_scores(_SCORES, model, loader, step)
    weights = torch.tensor([1.0, 1.0, 3.0, 1.0])[labels]
    total = -(_SCORES[labels] * weights).sum().item()
    if not _is_one_of(loss, total / weights.sum().item(), total / len(labels), total):
        yield "A misplaced animal no longer counts three times over. Keep the class weights."
    if not measuring.runs_on_cpu(model, loader, step):
        yield "It runs on the GPU, and no longer on the CPU. Take the device from an input."


@exercise("Every note gets its prediction, whatever the batch size.")
def last_in_queue(trainer: Trainer) -> Iterator[str]:
    count = len(trainer.eval_dataset or ())
    yield from requirements.all_kept(count, 65)
    yield from requirements.no_findings(trainer)
    for size in (1, 8):
        yield from requirements.every_note_scored(trainer, count, size)
    if (rate := measuring.predict(trainer, 8).error_rate()) > 0.2:
        yield f"{rate:.0%} of the predictions are wrong. Does each stay with its own note?"


@exercise("The best model is now the one that makes the fewest mistakes.")
def best_of_the_worst(trainer: Trainer) -> Iterator[str]:
    yield from requirements.finished(trainer)
    if not (trainer.args.load_best_model_at_end and trainer.state.best_model_checkpoint):
        yield "This is the last model, which may or may not be the best. Let the Trainer choose."
    if (rate := measuring.predict(trainer, 16).error_rate()) > 0.05:
        yield f"The model in memory gets {rate:.0%} wrong. Which row of the table is it?"
    yield from requirements.no_findings(trainer)


@exercise("The highlighter now lands on the thing itself.")
def highlighter(trainer: Trainer) -> Iterator[str]:
    tokenizer, rows = bert_tokenizer(), measuring.training_rows(trainer)
    yield from requirements.all_kept(len(rows), 400)
    yield from requirements.no_findings(trainer)
    for ids, tags in rows:
        text = tokenizer.decode(ids, skip_special_tokens=True)
        marked = tokenizer.decode([id_ for id_, tag in zip(ids, tags, strict=True) if tag == 1])
        # It is as usual to tag only the first token of a word as to tag them all.
        if not (marked and any(x.startswith(marked) for x in _ITEMS.intersection(text.split()))):
            yield f"In {quoted(text)} the tag is on {quoted(marked) if marked else 'no token'}."
        tokens = tokenizer.convert_ids_to_tokens(ids)
        for token, (before, tag) in zip(tokens[1:], pairwise(tags), strict=True):
            if token.startswith("##") and (before, tag) == (1, 0):
                yield f"In {quoted(text)}, {quoted(token)} is part of the thing, and is tagged 0."
    yield from requirements.finished(trainer)
    ids = tokenizer("found a muddy trombone in the dining car.")["input_ids"]
    (logits,) = measuring.logits_for(trainer.model, [ids])
    marks = zip(tokenizer.convert_ids_to_tokens(ids), logits.argmax(-1), strict=True)
    if (words := [token for token, mark in marks if mark and token.isalpha()]) != ["trom"]:
        yield f"In the note about the trombone, the model highlights {quoted(' '.join(words))}."


@exercise("One softmax is enough, and the floor is gone.")
def glass_floor(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    yield from requirements.no_findings(model, loader, step=step)
    loss, labels = measuring.loss_for_scores(_SCORES, model, loader, step)
    total = -_SCORES[labels].sum().item()
    if not _is_one_of(loss, total / len(labels), total):
        yield "This loss is not the cross-entropy of the model's answers, so it proves nothing."
    yield from requirements.low_loss(
        measuring.mean_loss(model, loader, step, 16), "Let it train to the end."
    )
    yield from requirements.sorts_notes(model)


@exercise("Every word is paid for. Stop.")
def telegram(trainer: Trainer) -> Iterator[str]:
    if not trainer.model.can_generate():
        yield _ANOTHER_MYSTERY
    yield from requirements.no_findings(trainer)
    yield from requirements.finished(trainer)
    sample = gpt_tokenizer()([note["text"] for note in notes(20)])["input_ids"]
    pairs = zip(measuring.logits_for(trainer.model, sample), sample, strict=True)
    loss = statistics.fmean(cross_entropy(x[:-1], torch.tensor(ids[1:])).item() for x, ids in pairs)
    if not loss < 1:
        yield f"Its loss on the next word of a note is {loss:.1f}, and a good writer's is below 1."


@exercise("The number 13 has a row of its own.")
def ghost_train(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    if _has_notes(loader) or _has_lengths(loader):
        yield _ANOTHER_MYSTERY
    yield from requirements.no_findings(model, loader, step=step)
    shelves = measuring.shelves_chosen(model, loader, step)
    yield from requirements.all_kept(len(shelves), 240, "journeys")
    together, alone = (measuring.mean_loss(model, loader, step, size) for size in (16, 1))
    yield from requirements.low_loss(together, "Do two trains share a row?")
    if not alone < 0.1:
        yield "It is wrong about a train that comes alone. A row must not depend on its batch."
    if Counter(shelves) != Counter([0, 3, 1, 0, 3, 2] * (len(shelves) // 6)):
        yield "Some trains now go to another shelf. Keep the timetable as it was."


@exercise("It wakes up knowing all that it knew.")
def amnesia(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    if not _has_notes(loader):
        yield _ANOTHER_MYSTERY
    yield from requirements.no_findings(model, loader, step=step)
    if sum(isinstance(x, Linear) for x in set(measuring.layers_used(model, loader, step))) < 3:
        yield "A note no longer goes through two hidden layers that are saved. Keep them both."
    yield from requirements.sorts_notes(model)


@exercise("Each parcel is weighed on its own.")
def scales(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    if not _has_lengths(loader):
        yield _ANOTHER_MYSTERY
    yield from requirements.no_findings(model, loader, step=step)
    for metres in (0.4, 2.0):
        kilos = model(next(model.parameters()).new_tensor([[metres]])).item()
        if not abs(kilos - 10 * metres) < 0.5:
            yield f"It says {kilos:.1f} kg for {metres} m, and the parcel weighs {10 * metres} kg."
    if not (loss := measuring.mean_loss(model, loader, step, 16)) < 1:
        yield f"The weights are right, and yet in batches of 16 the loss is {loss:.1f}."


@exercise("One exam, sixty notes, one answer.")
def examiner(trainer: Trainer) -> Iterator[str]:
    if trainer.model.can_generate():
        yield _ANOTHER_MYSTERY
    yield from requirements.all_kept(count := len(trainer.eval_dataset or ()), 60)
    yield from requirements.no_findings(trainer)
    for size in (16, 7):
        yield from requirements.every_note_scored(trainer, count, size)
    large, small = (measuring.predict(trainer, size).outputs for size in (16, 7))
    if not torch.allclose(large, small, atol=1e-3):
        yield "A note's scores change with the batch size. Is the dropout off in evaluation?"
    if not measuring.is_random_in_training(trainer):
        yield "The dropout has gone from training too, where it was wanted. Keep its rate of 0.5."


@exercise("The brake holds, and the dropout knows a lesson from an exam.")
def runaway(model: Module, train: Loop) -> Iterator[str]:
    trial = Trial(model, train)
    lessons = [each for each in trial.passes if each.trained]
    exams = [each for each in trial.passes if not each.trained]
    if not trial.updates:
        yield "No optimizer takes a step. Keep optimizer.step(), with its brackets."
    if not trial.passes:
        yield "No note goes through the dropout of the model that the function is given. Keep it."
    for number, update in enumerate(trial.updates, 1):
        if not update.norm < 1.001:
            yield (
                f"Step {number} uses a gradient with a norm of {update.norm:,.2f}, and the limit "
                "is 1. What is there to clip when the clipping runs?"
            )
        if not update.norm and not update.is_fresh:
            yield f"Step {number} finds no gradient. Is it cleared before it is used?"
        if not update.is_fresh:
            yield f"Step {number} does not follow its own batch's gradient. Is an old one left in?"
    if not any(each.rate >= 0.2 for each in lessons):
        yield "The dropout has gone from training, where it was wanted. Keep its rate of 0.2."
    if not exams:
        yield "The model no longer sits an exam. Keep the exams."
    if any(each.rate for each in exams):
        yield "The brake holds, but the model sits an exam with its dropout on."
    if not all(each.rate for each in lessons):
        yield "After an exam the model trains with its dropout off. What turns it back on?"
    yield from requirements.sorts_notes(trial.model)


@exercise("The model reads far enough, and takes steps that get it somewhere.")
def economy(model: Module, loader: Loader, step: Step) -> Iterator[str]:
    tokenizer, rows = bert_tokenizer(), measuring.rows_in(loader)
    yield from requirements.all_kept(len(rows), 400)
    for row in rows:
        text = tokenizer.decode(row.ids, skip_special_tokens=True)
        if not (things := _ITEMS.intersection(text.split())):
            yield f"The model reads a note as {quoted(text)}. Which shelf would you choose?"
        if not things.issubset(THINGS[SHELVES[row.labels[0]]]):
            yield f"{quoted(text)} is labelled {SHELVES[row.labels[0]]}. Keep each note's shelf."
    loss = measuring.mean_loss(model, loader, step, 16)
    yield from requirements.low_loss(loss, "The notes are right now. What does a trial say?")
    if measuring.shelves_chosen(model, loader, step) != [row.labels[0] for row in rows]:
        yield "The loss is low, and some notes still go on the wrong shelf."


@exercise("The desk names the shelf, and then it stops.")
def night_desk(trainer: Trainer) -> Iterator[str]:
    yield from requirements.all_kept(len(trainer.train_dataset), 400, "conversations")
    yield from requirements.no_findings(trainer)
    yield from requirements.finished(trainer)
    tokenizer = chat_tokenizer()
    for question, answer in chats(20):
        with measuring.unchanged(trainer):
            said = reply(trainer.model, tokenizer, question["content"])
        if said != f"{answer['content']} <done>":
            yield f"Asked as a server would ask, the desk says {quoted(said)}."


def _is_one_of(loss: float, *right: float) -> bool:
    return any(math.isclose(loss, value, rel_tol=1e-3) for value in right)


def _has_notes(loader: Loader) -> bool:
    row = loader.dataset[0]
    return isinstance(row, Mapping) and "input_ids" in row


def _has_lengths(loader: Loader) -> bool:
    row = loader.dataset[0]
    fields = row.values() if isinstance(row, Mapping) else row
    return any(torch.is_tensor(field) and field.is_floating_point() for field in fields)
