"""Any transformers architecture, shrunk from its default config, with data and a Trainer."""

import contextlib

import datasets
import kit
import torch
import transformers

ROWS = 64  # of each token table
_WIDTHS = """hidden_size d_model n_embd dim embedding_size embed_dim word_embed_proj_dim emb_dim
    pooler_hidden_size d_embed intermediate_size d_ff ffn_dim n_inner hidden_dim d_inner
    encoder_ffn_dim decoder_ffn_dim ffn_hidden_size moe_intermediate_size attention_hidden_size
    shared_expert_intermediate_size classifier_proj_size output_hidden_size"""
_COUNTS = """num_hidden_layers num_layers n_layer n_layers encoder_layers decoder_layers
    num_decoder_layers num_attention_heads n_head n_heads num_heads num_key_value_heads
    encoder_attention_heads decoder_attention_heads num_experts_per_tok
    num_conv_pos_embedding_groups"""
_SMALL = (
    dict.fromkeys(_WIDTHS.split(), 32)
    | dict.fromkeys(_COUNTS.split(), 2)
    | dict.fromkeys(("num_local_experts", "num_experts", "n_routed_experts"), 8)
    | dict.fromkeys(("head_dim", "d_kv", "d_head"), 16)
    | {"vocab_size": ROWS, "image_size": 32, "patch_size": 16, "rotary_dim": 8}
    | {"num_conv_pos_embeddings": 4, "conv_dim": (8,) * 7}
)
_TOKENS = {"pad_token_id": kit.PAD, "bos_token_id": kit.EOS, "eos_token_id": kit.EOS}


def model(task, name, **changes):
    kind = transformers.CONFIG_MAPPING[name]
    default = kind()
    stored = {default.attribute_map.get(key, key): x for key, x in _SMALL.items()}
    known = default.to_dict()
    sizes = {
        key: x for key, x in stored.items() if isinstance(known.get(key), type(x) | list | None)
    }
    sizes = {
        k: x
        for k, x in sizes.items()
        if k in known and (k == "conv_dim" or not isinstance(known[k], list))
    }
    config = kind(**sizes | changes)
    starts = {"decoder_start_token_id": kit.EOS} if config.is_encoder_decoder else {}
    for key, value in (_TOKENS | starts | {"forced_eos_token_id": None}).items():
        with contextlib.suppress(AttributeError):
            setattr(config, key, value)
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


def trainer(task, network, faulty=False, **args):
    """With `faulty`, one late row holds an id or a label that is one past its table."""
    rows, collator = _TASKS[task](network, faulty)
    parts = {"data_collator": collator, "eval_dataset": rows.select(range(5))}
    if "input_ids" not in rows.column_names:
        parts["processing_class"] = None
    return kit.trainer(network, rows, args=args, **parts)


def _text(network, faulty, **columns):
    beyond = [network.get_input_embeddings().weight.shape[0]] * faulty
    ids = {"input_ids": lambda row, ids: [*ids, *beyond * (row == 13), kit.EOS]}
    return kit.text_data(shortest=14, longest=24, **ids | columns)


def _language(mlm):
    collator = transformers.DataCollatorForLanguageModeling(kit.tokenizer(), mlm=mlm)
    return lambda network, faulty: (_text(network, faulty), collator)


def _classes(network, faulty):
    return _text(network, faulty, labels=lambda row, _: row % 2), None


def _tags(network, faulty):
    rows = _text(network, faulty).map(lambda row: {"labels": [x % 2 for x in row["input_ids"]]})
    return rows, transformers.DataCollatorForTokenClassification(kit.tokenizer())


def _spans(network, faulty):
    return _text(network, faulty, start_positions=[1] * 18, end_positions=[3] * 18), None


def _pairs(network, faulty):
    rows = _text(network, faulty, labels=lambda row, ids: [*ids[2 : 8 + row % 3], kit.EOS])
    return rows, transformers.DataCollatorForSeq2Seq(kit.tokenizer(), network)


def _signals(name, shape, labels):
    def build(network, faulty):
        wrong = [labels(network, faulty and row == 13, row) for row in range(18)]
        rows = {name: torch.randn(18, *shape(network.config)).numpy(), "labels": wrong}
        return datasets.Dataset.from_dict(rows).with_format("torch"), None

    return build


def _class(network, bad, row):
    return 2 if bad else row % 2


def _letters(network, bad, row):
    return [4 + row, ROWS if bad else 5, kit.EOS]


_TASKS = {
    "CausalLM": _language(mlm=False),
    "MaskedLM": _language(mlm=True),
    "SequenceClassification": _classes,
    "TokenClassification": _tags,
    "QuestionAnswering": _spans,
    "Seq2SeqLM": _pairs,
    "ImageClassification": _signals("pixel_values", lambda config: (3, 32, 32), _class),
    "AudioClassification": _signals("input_values", lambda config: (4000,), _class),
    "CTC": _signals("input_values", lambda config: (4000,), _letters),
    "SpeechSeq2Seq": _signals(
        "input_features", lambda x: (x.num_mel_bins, 2 * x.max_source_positions), _letters
    ),
}
