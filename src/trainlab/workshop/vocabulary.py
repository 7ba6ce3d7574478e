"""Three real tokenizers, built from the words of the corpus."""

import re
import string
from collections.abc import Sequence

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from trainlab.workshop.corpus import ADJECTIVES, PLACES, REMARKS, SHELVES, THINGS

# Some words take two tokens, as rare words do in any vocabulary.
_PIECES = {
    "accordion": ("accord", "##ion"),
    "goldfish": ("gold", "##fish"),
    "raincoat": ("rain", "##coat"),
    "saucepan": ("sauce", "##pan"),
    "teapot": ("tea", "##pot"),
    "trombone": ("trom", "##bone"),
    "waistcoat": ("waist", "##coat"),
}
_TEMPLATE = (
    "{% for turn in messages %}<{{ turn.role }}> {{ turn.content }} <done> {% endfor %}"
    "{% if add_generation_prompt %}<assistant> {% endif %}"
)


def bert_tokenizer() -> PreTrainedTokenizerFast:
    """Like BERT's, it brackets a text in [CLS] and [SEP], and begins with a run of unused ids."""
    special = {name: f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")}
    return _build(special, "[CLS] $A [SEP]", unused=[f"[unused{n}]" for n in range(40)])


def gpt_tokenizer() -> PreTrainedTokenizerFast:
    """Like GPT-2's, it has no pad token. It closes each text with <end>."""
    return _build({"unk": "<unk>", "eos": "<end>"}, "$A <end>")


def chat_tokenizer() -> PreTrainedTokenizerFast:
    """Like a base model's with a chat template: a turn ends in <done>, and a text in <end>."""
    markers = ["<user>", "<assistant>", "<done>"]
    special = {"pad": "<pad>", "unk": "<unk>", "eos": "<end>"}
    tokenizer = _build(special, "$A", unused=[*markers, *SHELVES, "it", "goes", "shelf"])
    tokenizer.add_tokens(markers, special_tokens=True)
    tokenizer.chat_template = _TEMPLATE
    return tokenizer


def _build(
    special: dict[str, str], template: str, unused: Sequence[str] = ()
) -> PreTrainedTokenizerFast:
    tokens = dict.fromkeys([*special.values(), *unused, *_pieces()])
    ids = {token: id_ for id_, token in enumerate(tokens)}
    backend = Tokenizer(models.WordPiece(ids, unk_token=special["unk"]))
    backend.normalizer = normalizers.Lowercase()
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.TemplateProcessing(
        single=template, special_tokens=[(token, ids[token]) for token in special.values()]
    )
    backend.decoder = decoders.WordPiece()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        model_input_names=["input_ids", "attention_mask"],
        **{f"{name}_token": token for name, token in special.items()},
    )
    # transformers 4 would otherwise advise, in every lesson, against the use of a collator.
    tokenizer.deprecation_warnings["Asking-to-pad-a-fast-tokenizer"] = True
    return tokenizer


def _pieces() -> list[str]:
    """Single letters are included, so that whatever a reader types can be spelled."""
    items = [item for shelf in THINGS.values() for item in shelf]
    words = re.findall(r"\w+", " ".join(["found", *ADJECTIVES, *items, *PLACES, *REMARKS]))
    return [
        *".,!?",
        *(prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase),
        *(piece for word in words for piece in _PIECES.get(word, [word])),
    ]
