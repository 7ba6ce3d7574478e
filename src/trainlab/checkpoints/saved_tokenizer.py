"""What a folder's tokenizer files say. The chat template is searched, and never rendered."""

import re
from pathlib import Path

from trainlab.checkpoints.sources import json_in, stop_ids_in
from trainlab.facts.saving import Stops

_FILES = ("tokenizer_config.json", "tokenizer.json", "tokenizer.model", "vocab.txt", "vocab.json")
_PLACEHOLDERS = ("image_token", "audio_token", "video_token")
_ENDS_A_TURN = re.compile(r"(im|turn)_end|end.?of.?(turn|text)|eot|\|end\||<turn\|>|</s>", re.I)


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).is_file() for name in _FILES)


class TokenizerFiles:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._config = json_in(folder / "tokenizer_config.json")
        content = json_in(folder / "tokenizer.json")
        model, added = content.get("model"), content.get("added_tokens")
        vocabulary = model.get("vocab") if isinstance(model, dict) else None
        # A model of text alone may share its tokenizer with one that sees, as in Gemma 3.
        placeholders = [self._token(name) for name in _PLACEHOLDERS]
        self.added: dict[str, int] = {
            token["content"]: token["id"]
            for token in (added if isinstance(added, list) else ())
            if isinstance(token, dict)
            if isinstance(token.get("content"), str) and isinstance(token.get("id"), int)
            if token["content"] not in placeholders
        }
        self.size: int | None = None  # one more than the largest id
        if isinstance(vocabulary, dict | list):
            self.size = max(len(vocabulary), max(self.added.values(), default=-1) + 1)

    def stops(self, model: Path) -> Stops | None:
        """None unless there is a template, and the model's folder names its stop tokens."""
        template, ids = self._template(), stop_ids_in(model)
        if not (template and (model / "generation_config.json").is_file()):
            return None
        tokens = tuple(token for token, id_ in self.added.items() if id_ in ids)
        if not ids or len(tokens) < len(set(ids)):
            return None
        written = {token: id_ for token, id_ in self.added.items() if token in template}
        ends = {token: id_ for token, id_ in written.items() if _ENDS_A_TURN.search(token)}
        eos = self._token("eos_token")
        if "eos_token" in template and isinstance(eos, str) and eos in self.added:
            written[eos] = ends[eos] = self.added[eos]
        return Stops(tokens, any(token in written for token in tokens), ends, eos in tokens)

    def _token(self, name: str) -> object:
        token = self._config.get(name)
        return token.get("content") if isinstance(token, dict) else token

    def _template(self) -> str:
        file = self._folder / "chat_template.jinja"
        if file.is_file():
            return file.read_text("utf-8", "replace")
        template = self._config.get("chat_template")
        return template if isinstance(template, str) else ""
