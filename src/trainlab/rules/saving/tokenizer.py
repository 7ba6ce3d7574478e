"""The tokenizer that is loaded is the one that the model was trained with."""

from collections.abc import Iterator

from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.saving import SavedModel, SavedTokenizer
from trainlab.finding import Finding
from trainlab.rules.rule import Code, finding, rule
from trainlab.wording import counted, listed, quoted

AFTER = ("saving.adapters",)

TOKENIZER_NOT_SAVED = Code("tokenizer-not-saved")
LOADED_TOKENIZER_DIFFERS = Code("loaded-tokenizer-differs")
SAVED_TOKENIZER_TOO_LARGE = Code("saved-tokenizer-too-large")
SAVED_STOP_TOKENS_MISS_TURN_END = Code("saved-stop-tokens-miss-turn-end")

_MOST_ADDED = 256  # a table that is further from the default has another vocabulary
_PADDED_TO = 64
_STOCK_IS_TAKEN = "Whoever loads the model takes the stock tokenizer"


@rule(
    "the tokenizer is saved, and loads as it is",
    needs=lambda facts: facts.round_trip and facts.round_trip.tokenizer,
)
def tokenizer_kept(facts: Facts) -> Iterator[Finding]:
    if not (facts.round_trip and (tokenizer := facts.round_trip.tokenizer)):
        return
    if not (losses := list(_losses(tokenizer))):
        return
    name = facts.names.tokenizer
    if tokenizer.saved:
        name = f"{facts.names.collate_fn}.tokenizer" if tokenizer.of_collator else name
        yield finding(
            "warning",
            LOADED_TOKENIZER_DIFFERS,
            f"the saved tokenizer does not load as {name} is now",
            *losses,
            fix=Edit(
                "Give the trainer this very tokenizer as processing_class. Pass its settings to "
                "from_pretrained, since some that are set on the object are not saved."
            ),
        )
        return
    code = f"{facts.names.trainer}.processing_class = {name}" if facts.tokenizer else ""
    yield finding(
        "warning",
        TOKENIZER_NOT_SAVED,
        "the tokenizer was changed, and is not saved with the model",
        f"The trainer has no processing_class. {_STOCK_IS_TAKEN}.",
        *losses,
        fix=Edit("Give the trainer the tokenizer as processing_class.", code, safe=bool(code)),
    )


def _losses(tokenizer: SavedTokenizer) -> Iterator[str]:
    if tokens := tokenizer.lost_tokens:
        yield f"The added tokens {listed(map(quoted, tokens))} lose their ids."
    if tokenizer.grown_table:
        rows, stock = tokenizer.grown_table
        yield f"The token table has grown from {stock:,} rows to {rows:,}."
    for each in tokenizer.settings:
        yield f"{each.name} is {each.trained} in memory, and {each.loaded} once loaded."


@rule(
    "the saved tokenizer and the saved table belong together",
    needs=lambda facts: facts.saved_model and facts.saved_model.table_rows,
    shown=lambda facts: facts.saved_model and facts.saved_model.tokenizer_size,
)
def folder_has_tokenizer(facts: Facts) -> Iterator[Finding]:
    if not ((saved := facts.saved_model) and (rows := saved.table_rows)):
        return
    if not saved.has_tokenizer and saved.stock_rows and _has_grown(saved, rows - saved.stock_rows):
        stock = quoted(saved.stock) if saved.stock else "its architecture's default"
        yield finding(
            "warning",
            TOKENIZER_NOT_SAVED,
            f"{saved.path.name} holds no tokenizer, and its token table has {rows:,} rows, "
            f"{rows - saved.stock_rows:,} more than {stock}",
            f"{_STOCK_IS_TAKEN}, which splits the added tokens and never uses their rows.",
            None if saved.stock else "That tokens were added is a suspicion: no base is named.",
            fix=Edit(
                "Call save_pretrained on the tokenizer that was used in training, with this "
                "folder. A Trainer does so if it has the tokenizer as processing_class."
            ),
        )
    if saved.tokenizer_size and saved.tokenizer_size > rows:
        names = listed(map(quoted, saved.beyond_table))
        yield finding(
            "warning",
            SAVED_TOKENIZER_TOO_LARGE,
            f"the tokenizer in {saved.path.name} has {counted(saved.tokenizer_size, 'token')}, and "
            f"the saved token table has {counted(rows, 'row')}",
            f"These have no row: {names}." if names else None,
            "A text with such a token raises an index error.",
            fix=Edit(
                "Save the tokenizer that was used in training. If this is it, call "
                f"resize_token_embeddings({saved.tokenizer_size}) and train the new rows."
            ),
        )


def _has_grown(saved: SavedModel, extra: int) -> bool:
    """A table that is only padded, for speed, needs no other tokenizer."""
    is_padded = (saved.table_rows or 0) % _PADDED_TO == 0
    return extra > 0 and not is_padded and (bool(saved.stock) or extra <= _MOST_ADDED)


@rule(
    "the saved chat template writes a token that generation stops on",
    needs=lambda facts: facts.saved_model and facts.saved_model.stops,
    shown=lambda facts: (x := facts.saved_model) and x.stops and x.stops.in_template,
)
def folder_stops(facts: Facts) -> Iterator[Finding]:
    if not ((saved := facts.saved_model) and (stops := saved.stops)):
        return
    if stops.turn_ends and not stops.in_template:
        ends = listed(f"{quoted(token)} (id {id_})" for token, id_ in stops.turn_ends.items())
        ids, file = listed(stops.turn_ends.values()), "generation_config.json"
        advice = f"Add {ids} to eos_token_id in {file}."
        if saved.adapter:
            file = f"its base's {file}"
            advice = f"Add {ids} to generation_config.eos_token_id after you load the adapter."
        # A base model may come with a template, and be trained on plain text.
        yield finding(
            "note" if stops.at_eos else "warning",
            SAVED_STOP_TOKENS_MISS_TURN_END,
            f"the chat template in {saved.path.name} ends a turn with {ends}, and "
            f"{file} stops only at {listed(map(quoted, stops.tokens))}",
            "The template writes no stop token, so a model that was trained on it never stops.",
            "One that was trained on plain text stops at its eos token." if stops.at_eos else None,
            fix=Edit(advice),
        )
