"""Hold the tokenizer in memory against the one that will be loaded."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from transformers import PreTrainedModel, PreTrainedTokenizerBase

from trainlab.checkpoints import sources
from trainlab.checkpoints.saved_tokenizer import has_tokenizer
from trainlab.facts.saving import SavedTokenizer, Setting
from trainlab.skipping import CannotCheck
from trainlab.wording import error_text, quoted

_TEXT = "The Café's 2 cats,  asleep.\nOK?"
_SPECIAL = ("bos_token", "eos_token")


def saved_tokenizer(
    folder: Path, tokenizer: Any, collator: object, model: PreTrainedModel
) -> SavedTokenizer | None:
    """None if there is nothing to compare."""
    if not has_tokenizer(folder):
        return _unsaved(tokenizer, model)
    collators = getattr(collator, "tokenizer", None)
    used = [x for x in (tokenizer, collators) if isinstance(x, PreTrainedTokenizerBase)]
    if not used:
        return None
    loaded = _load(used[0], folder)
    # A processor saves its own template in place of its tokenizer's.
    has_processor = any(folder.glob("*processor_config.json"))
    for trained in used:
        lost = _lost_tokens(trained, loaded)
        settings = () if has_processor else _template(trained, loaded)
        if trained is used[0]:  # a collator's only pads, so how it encodes does not matter
            settings += tuple(_settings(trained, loaded))
        if lost or settings:
            return SavedTokenizer(True, trained is not used[0], lost, settings)
    return SavedTokenizer(True)


def _unsaved(tokenizer: Any, model: PreTrainedModel) -> SavedTokenizer | None:
    stock = sources.vocab_size_in(sources.folder_of(model.config.name_or_path)) or 0
    rows = getattr(model.config.get_text_config(), "vocab_size", None) or 0
    grown = (rows, stock) if rows > stock > 0 else None
    name = getattr(tokenizer, "name_or_path", "")
    source = sources.folder_of(name, holding="tokenizer_config.json")
    if not (source and has_tokenizer(source)):
        is_padding = grown and (rows % 64 == 0 if tokenizer is None else len(tokenizer) <= stock)
        return SavedTokenizer(False, grown_table=grown) if grown and not is_padding else None
    loaded = _load(tokenizer, source)
    lost = _lost_tokens(tokenizer, loaded)
    return SavedTokenizer(False, False, lost, _template(tokenizer, loaded), grown if lost else None)


def _load(tokenizer: Any, folder: Path) -> Any:
    try:
        return type(tokenizer).from_pretrained(folder)
    except Exception as error:  # noqa: BLE001  It is reported as the reason.
        raise CannotCheck(f"it does not load: {error_text(error)}") from None


def _lost_tokens(trained: Any, loaded: Any) -> tuple[str, ...]:
    added = trained.get_added_vocab().items()
    return tuple(token for token, id_ in added if loaded.convert_tokens_to_ids(token) != id_)


def _template(trained: Any, loaded: Any) -> tuple[Setting, ...]:
    ours, theirs = trained.chat_template, loaded.chat_template
    if not ours or theirs in (ours, isinstance(ours, dict) and ours.get("default")):
        return ()
    return (Setting("chat_template", "set", "another one" if theirs else "missing"),)


def _settings(trained: Any, loaded: Any) -> Iterator[Setting]:
    for name in _SPECIAL:
        ours, theirs = getattr(trained, name), getattr(loaded, name)
        if ours is not None and ours != theirs:
            yield Setting(name, repr(ours), repr(theirs))
    try:
        ours, theirs = (each(_TEXT)["input_ids"] for each in (trained, loaded))
    except Exception:  # noqa: BLE001  Some take words with boxes, or lack an unknown token.
        return
    if ours != theirs:
        pairs = enumerate(zip(ours, theirs, strict=False))
        start = next((at for at, (x, y) in pairs if x != y), min(len(ours), len(theirs)) - 1)
        pieces = (trained.convert_ids_to_tokens(ids[start : start + 3]) for ids in (ours, theirs))
        yield Setting(f"the encoding of {quoted(_TEXT)}, from token {start},", *map(str, pieces))
