"""The course's corpus: notes from the lost-property office of a railway."""

import random
from collections.abc import Callable, Sequence

import datasets

THINGS = {
    "clothes": ("scarf", "glove", "raincoat", "slipper", "waistcoat", "bonnet"),
    "music": ("trombone", "violin", "accordion", "banjo", "flute", "drum"),
    "animals": ("parrot", "tortoise", "goldfish", "ferret", "hamster", "goose"),
    "kitchen": ("teapot", "saucepan", "whisk", "ladle", "kettle", "toaster"),
}
SHELVES = tuple(THINGS)
ADJECTIVES = ("red", "green", "striped", "muddy", "tiny", "very damp", "rather sticky", "splendid")
PLACES = (
    "under a seat",
    "in the dining car",
    "on the luggage rack",
    "behind the ticket machine",
    "on the roof of the night train",
    "in the waiting room",
)
REMARKS = (
    "",
    "",
    ", smelling of cheese",
    ", with no ticket",
    ", wrapped in a timetable",
    ", for the third time this week",
)
_TRAINING_NOTES = 400


def notes(count: int, seed: int = 0) -> datasets.Dataset:
    """Rows of `text` and `label`, the number of the shelf that the item belongs on.

    With a seed other than 0, none is among the `notes(400)` that the course trains on.
    """
    choose = random.Random(seed).choice
    labels = [choose(range(len(SHELVES))) for _ in range(count)]
    texts = [_note(label, choose) for label in labels]
    trained_on = set(notes(_TRAINING_NOTES)["text"]) if seed else set()
    for row, label in enumerate(labels):
        while texts[row] in trained_on:
            texts[row] = _note(label, choose)
    return datasets.Dataset.from_dict({"text": texts, "label": labels})


def chats(count: int) -> list[list[dict[str, str]]]:
    """Each of the `notes` as a conversation, whose answer names the shelf."""
    return [
        [
            {"role": "user", "content": note["text"]},
            {"role": "assistant", "content": f"it goes on the {SHELVES[note['label']]} shelf."},
        ]
        for note in notes(count)
    ]


def _note(label: int, choose: Callable[[Sequence[str]], str]) -> str:
    return (
        f"found a {choose(ADJECTIVES)} {choose(THINGS[SHELVES[label]])} "
        f"{choose(PLACES)}{choose(REMARKS)}."
    )
