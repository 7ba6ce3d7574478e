"""What a save and a load keep of the model and its tokenizer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class RoundTrip:
    pass
