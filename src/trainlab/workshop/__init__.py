"""Data, models and exercise checkers for the notebooks, so that each needs no download.

Nothing here is faulty, since each lesson's faults are in its own cells. The released notebooks use
these names, so they must keep working. They are not meant for other code.
"""

from trainlab.workshop import answers
from trainlab.workshop.corpus import SHELVES, THINGS, chats, notes
from trainlab.workshop.run_setup import arguments, begin, scratch_folder
from trainlab.workshop.small_models import (
    accuracy,
    bert_config,
    chat_config,
    distilbert_config,
    gpt_config,
    reply,
    write_notes,
)
from trainlab.workshop.vocabulary import bert_tokenizer, chat_tokenizer, gpt_tokenizer

__all__ = [
    "SHELVES",
    "THINGS",
    "accuracy",
    "answers",
    "arguments",
    "begin",
    "bert_config",
    "bert_tokenizer",
    "chat_config",
    "chat_tokenizer",
    "chats",
    "distilbert_config",
    "gpt_config",
    "gpt_tokenizer",
    "notes",
    "reply",
    "scratch_folder",
    "write_notes",
]
