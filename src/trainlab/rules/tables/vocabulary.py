"""The tokenizer, the token table and the output layer agree."""

from collections.abc import Iterator

from trainlab.edits import tables
from trainlab.edits.edit import Edit
from trainlab.facts import Facts
from trainlab.facts.data import Data, TableUse
from trainlab.facts.setup import Tokenizer
from trainlab.facts.trace import Failure
from trainlab.finding import Finding
from trainlab.rules.accounting import bad_index, bad_labels, crash_first
from trainlab.rules.measurements import INDICES
from trainlab.rules.phrases import in_rows
from trainlab.rules.rule import Code, finding, rule
from trainlab.rules.tables.sizes import growing_own_table, id_range
from trainlab.wording import counted, listed, quoted

TOKEN_ID_OUT_OF_RANGE = Code("token-id-out-of-range", view="Embeddings")
TOKENIZER_MISMATCH = Code("tokenizer-mismatch", view="Embeddings")
OUTPUT_SIZE_MISMATCH = Code("output-size-mismatch", view="Embeddings")
TOKENS_WITHOUT_ROWS = Code("tokens-without-rows", view="Embeddings")

# Tables are padded to a round size: T5's by 28 rows, Phi-2's by 905 of 51,200.
_SPARE_SHARE, _SPARE_ROWS = 0.03, 256


def too_large_tokens(facts: Facts) -> list[TableUse]:
    """Uses of a token id past its table's end, the inputs' before the labels'."""
    uses = [use for use in facts.tables if use.bad and use.bad[-1] >= use.rows]
    tokens = [use for use in uses if use.kind == "token"]
    model = facts.transformer or facts.model
    size = model.tokens.rows if model and model.tokens else None
    labels = [use for use in uses if use.kind == "label" and use.rows == size]
    return crash_first(facts, tokens + labels)


def occurrences(facts: Facts, use: TableUse) -> str | None:
    """How often, and where, the bad ids of a use occur."""
    data, offenders = facts.split(use.split), use.offenders
    if not data.scanned:
        return None
    if offenders is None:
        return _where_not_counted(use, data)
    subject = "It occurs" if len(offenders.uses) == 1 else "Such ids occur"
    return f"{subject} {counted(offenders.total, 'time')} in {in_rows(offenders, data)}."


def _where_not_counted(use: TableUse, data: Data) -> str:
    """A collator may join several columns into one field, as a prompt and its answer."""
    sequences = (column for column in data.columns.values() if column.longest.value > 1)
    for column in sequences if use.field and use.kind == "token" else ():
        if column.high and column.high.value in use.bad:
            return f"It is stored in {column.name}, as in {use.split} row {column.high.row:,}."
    maker = data.collator if data.collator and use.field else "the model"
    if data.scanned != data.rows:
        return f"No {use.split} row that was read holds it, so it seems to come from {maker}."
    return f"No stored {use.split} row holds it: it first appears in {maker}."


@rule(
    "the token ids that were read fit their table",
    needs=lambda facts: too_large_tokens(facts) or any(x.kind == "token" for x in facts.tables),
    rests_on=INDICES,
    explains=bad_index(too_large_tokens),
)
def token_ids(facts: Facts) -> Iterator[Finding]:
    if not (uses := too_large_tokens(facts)):
        return
    use, model, tokenizer = uses[0], facts.transformer, facts.tokenizer
    large = sorted({*use.bad, *(use.offenders.uses if use.offenders else ())} - {-100})
    large = [id_ for id_ in large if id_ >= use.rows]
    named = [f"{id_} {quoted(use.texts[id_])}" if id_ in use.texts else id_ for id_ in large]
    ids = f"token id {named[0]} has" if len(large) == 1 else f"token ids {listed(named, 3)} have"
    symptom = f"{ids} no row in {use.table} ({use.rows:,} rows)"
    where = occurrences(facts, use)
    if model and large == [model.start_id] and not use.offenders:
        cause = "It is config.decoder_start_token_id, which the model puts before every target."
        advice = (
            f"Set {model.variable}.config.decoder_start_token_id to the tokenizer's start token."
        )
        yield finding("error", TOKEN_ID_OUT_OF_RANGE, symptom, cause, fix=Edit(advice))
        return
    own_table = not tables.models_with_rows(facts, use.rows)
    too_many_tokens = tokenizer is not None and tokenizer.base_size > use.rows and not own_table
    if tokenizer is not None and (too_many_tokens or large[-1] >= tokenizer.size):
        yield _foreign_ids(facts, use, tokenizer, symptom, where)
        return
    if tokenizer is None:
        cause = "Pass tokenizer= to tell an added token from another model's vocabulary."
    elif tokenizer.base_size > use.rows:
        cause = f"The tokenizer has {tokenizer.size:,} tokens, and each needs a row."
    elif tokenizer.base_size < use.rows:
        cause = f"The tokenizer has {tokenizer.size:,} tokens with those added to it"
        cause += f", so the table is {counted(tokenizer.size - use.rows, 'row')} short."
    else:
        what = "The pad token was" if large == [tokenizer.pad_id] else "Tokens were"
        cause = f"{what} added to the tokenizer and the table was not grown."
    fix = _growing(facts, use)
    yield finding("error", TOKEN_ID_OUT_OF_RANGE, symptom, cause, where, at=use.line, fix=fix)


def _growing(facts: Facts, use: TableUse) -> Edit:
    models, ids = tables.models_with_rows(facts, use.rows), id_range(facts, use)
    if facts.tokenizer is None and not ids.complete:
        return Edit(f"Build {use.table} with {ids.rows} rows.{ids.caveat}")
    size = f"len({facts.names.tokenizer})" if facts.tokenizer else ids.rows
    if models:
        return tables.grow(facts, models, size, sure=facts.tokenizer is not None)
    rows = facts.tokenizer.size if facts.tokenizer else ids.high + 1
    return growing_own_table(facts, use, rows, f"Build {use.table} as nn.Embedding({size}, ...).")


def _foreign_ids(
    facts: Facts, use: TableUse, tokenizer: Tokenizer, symptom: str, where: str | None
) -> Finding:
    names, checkpoint = facts.names, facts.transformer.checkpoint if facts.transformer else ""
    if tokenizer.base_size <= use.rows:
        message = f"the data does not match the tokenizer: {symptom}"
        cause = f"The tokenizer has {tokenizer.size:,} tokens, so another one made this id."
        advice = f"Tokenize {facts.split(use.split).variable} again with {names.tokenizer}."
    else:
        message = f"the tokenizer does not match the model: {symptom}"
        cause = f"{_tokenizer_name(tokenizer)} has {tokenizer.base_size:,} tokens of its own"
        if checkpoint:
            cause += f", and the model is {quoted(checkpoint)}. The ids that fit mean other words"
            cause += " to it, so growing the table would only hide the fault."
            advice = _own_tokenizer(checkpoint)
        else:
            cause += ". A model that trains from scratch needs a row for each."
            advice = f"Build the model with vocab_size=len({names.tokenizer})."
    return finding(
        "error", TOKENIZER_MISMATCH, message, cause, where, at=use.line, fix=Edit(advice)
    )


def _tokenizer_name(tokenizer: Tokenizer) -> str:
    return f"The tokenizer {quoted(tokenizer.checkpoint)}" if tokenizer.checkpoint else "It"


def _own_tokenizer(checkpoint: str) -> str:
    return f"Tokenize the data again, with AutoTokenizer.from_pretrained({checkpoint!r})."


def has_vocabulary(facts: Facts) -> bool:
    return bool(facts.tokenizer and facts.model and facts.model.tokens)


def _raised_by_sizes(facts: Facts, failure: Failure) -> object:
    named = failure.message.numbers.intersection(_vocabulary_sizes(facts).values())
    return named or bad_index(bad_labels)(facts, failure)


@rule(
    "the output layer is as large as the token table",
    needs=lambda facts: facts.model and facts.model.head and facts.dry_runs,
    shown=lambda facts: len(set(_vocabulary_sizes(facts).values())) == 1,
    explains=_raised_by_sizes,
)
def output_size(facts: Facts) -> Iterator[Finding]:
    if not (sizes := head_disagrees(facts)):
        return
    largest = max(sizes, key=lambda name: sizes[name])
    behind = [f"{name} has {size:,}" for name, size in sizes.items() if size < sizes[largest]]
    fix = Edit(f"Build each of them with {sizes[largest]} rows.")
    if facts.model and facts.model.resizable:
        fix = tables.grow(facts, [facts.model], str(sizes[largest]))
    yield finding(
        "error",
        OUTPUT_SIZE_MISMATCH,
        f"{largest} has {sizes[largest]:,} rows, but {listed(behind)}",
        "The vocabulary was grown in a part of the model only. The table, the output layer and "
        "the config must all change together.",
        fix=fix,
    )


@rule(
    "the tokenizer's size suits the token table",
    needs=has_vocabulary,
    shown=lambda facts: not too_large_tokens(facts),
)
def vocabulary_size(facts: Facts) -> Iterator[Finding]:
    model, tokenizer = facts.model, facts.tokenizer
    if not (model and model.tokens and tokenizer) or too_large_tokens(facts):
        return
    table = model.tokens
    spare = table.rows - tokenizer.size
    both_named = model.checkpoint and tokenizer.checkpoint
    foreign = both_named and model.checkpoint != tokenizer.checkpoint
    sizes = f"it has {tokenizer.size:,} tokens and {table.name} has {table.rows:,} rows"
    if foreign and (tokenizer.base_size > table.rows or spare > _spare_allowed(table.rows)):
        yield finding(
            "warning",
            TOKENIZER_MISMATCH,
            f"the tokenizer seems to belong to another model: {sizes}",
            f"{_tokenizer_name(tokenizer)} is used with {quoted(model.checkpoint)}.",
            "Every id fits, so nothing is raised, but each would mean another word to the model.",
            fix=Edit(_own_tokenizer(model.checkpoint)),
        )
    elif spare < 0:
        without_rows = [quoted(text) for id_, text in tokenizer.added.items() if id_ >= table.rows]
        growable = model.resizable and tokenizer.base_size <= table.rows
        models = tables.models_with_rows(facts, table.rows)
        fix = tables.grow(facts, models, f"len({facts.names.tokenizer})")
        drawer = next((data.collator for data in facts.data if data.draws_tokens), None)
        use = "No row that was read uses them." if facts.tables else None
        yield finding(
            "note" if facts.tables and not drawer else "warning",
            TOKENS_WITHOUT_ROWS,
            f"the tokenizer can make ids that have no row: {sizes}",
            f"These have none: {listed(without_rows)}." if without_rows else None,
            f"{drawer} puts in ids at random, so sooner or later it draws one." if drawer else use,
            fix=fix if growable else None,
        )


def _spare_allowed(rows: int) -> float:
    return max(_SPARE_ROWS, _SPARE_SHARE * rows)


def _vocabulary_sizes(facts: Facts) -> dict[str, int]:
    model = facts.model
    if not (model and model.tokens and model.head):
        return {}
    sizes = {model.tokens.name: model.tokens.rows, **model.head_sizes}
    return sizes | ({} if model.vocab_size is None else {"config.vocab_size": model.vocab_size})


def head_disagrees(facts: Facts) -> dict[str, int]:
    """The vocabulary sizes within the model, if they differ and that made the dry run fail."""
    model, sizes = facts.model, _vocabulary_sizes(facts)
    if not (model and model.tokens and model.head):
        return {}
    named = any(each.message.numbers.intersection(sizes.values()) for each in facts.failures)
    beyond_head = any(
        use.kind == "label" and use.rows == model.head.rows <= id_ < model.tokens.rows
        for use in facts.tables
        for id_ in use.bad
    )
    return sizes if len(set(sizes.values())) > 1 and (named or beyond_head) else {}
