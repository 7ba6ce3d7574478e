"""How a language model's rows compare with what it will be given, and must write, when served."""

from dataclasses import dataclass

from trainlab.facts.data import Token


@dataclass(frozen=True)
class ServedRow:
    """One conversation twice. In `served`, the tokens that the model must write are `counted`."""

    split: str
    row: int
    trained: tuple[Token, ...]  # as collated, without padding
    served: tuple[Token, ...]  # the prompt, the answer, and the token that generation stops on


@dataclass(frozen=True)
class Chat:
    examples: tuple[ServedRow, ...] = ()  # a few, with those that differ first
