"""Props for the notebooks, so that each is one file that needs no download.

Nothing here is faulty, since a lesson's faults stand in its cells. It is no part of trainlab's
interface, and changes whenever the notebooks do.
"""

from trainlab.workshop import answers
from trainlab.workshop.office import SHELVES, THINGS, notes
from trainlab.workshop.small_models import (
    accuracy,
    bert_config,
    distilbert_config,
    gpt_config,
    write_notes,
)
from trainlab.workshop.small_runs import arguments, begin, scratch_folder
from trainlab.workshop.vocabulary import bert_tokenizer, gpt_tokenizer

__all__ = [
    "SHELVES",
    "THINGS",
    "accuracy",
    "answers",
    "arguments",
    "begin",
    "bert_config",
    "bert_tokenizer",
    "distilbert_config",
    "gpt_config",
    "gpt_tokenizer",
    "notes",
    "scratch_folder",
    "write_notes",
]
