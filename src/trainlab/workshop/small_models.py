"""Real architectures, small enough to train in seconds on one core."""

import torch
from transformers import (
    BertConfig,
    DistilBertConfig,
    EvalPrediction,
    LlamaConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

_SIZE = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "max_position_embeddings": 32,
    "num_attention_heads": 2,
    "num_hidden_layers": 2,
}
# BERT's defaults suit a model 24 times as wide, and often leave this one stuck at two shelves.
_QUICK_TO_LEARN = {
    "attention_probs_dropout_prob": 0.0,
    "hidden_dropout_prob": 0.0,
    "initializer_range": 0.1,
}


def bert_config(tokenizer: PreTrainedTokenizerBase, **settings: object) -> BertConfig:
    """An encoder with a row for each token that the tokenizer has now."""
    return BertConfig(vocab_size=len(tokenizer), **_SIZE | _QUICK_TO_LEARN | settings)


def distilbert_config(tokenizer: PreTrainedTokenizerBase) -> DistilBertConfig:
    """An encoder for masked words."""
    return DistilBertConfig(
        vocab_size=len(tokenizer),
        dim=32,
        hidden_dim=64,
        max_position_embeddings=32,
        n_heads=2,
        n_layers=2,
        # Trainer logs a harmless "missing keys" whenever it loads a model with tied weights.
        tie_word_embeddings=False,
    )


def gpt_config(tokenizer: PreTrainedTokenizerBase, **settings: object) -> LlamaConfig:
    """A decoder with a row for each token that the tokenizer has now."""
    return LlamaConfig(
        vocab_size=len(tokenizer),
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        tie_word_embeddings=True,
        **_SIZE | settings,
    )


def chat_config(tokenizer: PreTrainedTokenizerBase) -> LlamaConfig:
    """A decoder with room for a conversation, which stops on the tokenizer's `eos_token`."""
    roomy = {"max_position_embeddings": 64, "initializer_range": 0.1}
    return gpt_config(tokenizer, pad_token_id=tokenizer.pad_token_id, **roomy)


def accuracy(evaluation: EvalPrediction) -> dict[str, float]:
    """A `compute_metrics` for a classifier."""
    return {"accuracy": (evaluation.predictions.argmax(-1) == evaluation.label_ids).mean()}


def reply(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, question: str) -> str:
    """What a chat model writes, asked as a server would ask, with room for 20 tokens."""
    prompt = tokenizer.apply_chat_template(
        [{"role": "user", "content": question}],
        add_generation_prompt=True,
        return_dict=True,
        return_tensors="pt",
    ).to(model.device)
    (ids,) = model.eval().generate(**prompt, max_new_tokens=20, pad_token_id=tokenizer.pad_token_id)
    return tokenizer.decode(ids[prompt["input_ids"].shape[1] :])


def write_notes(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> None:
    """Print three notes that a language model makes up, each until it stops or runs out of room."""
    start = torch.tensor([[tokenizer.convert_tokens_to_ids("found")]], device=model.device)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        for _ in range(3):
            (ids,) = model.eval().generate(
                start,
                attention_mask=torch.ones_like(start),
                do_sample=True,
                temperature=0.6,
                max_length=model.config.max_position_embeddings,
                pad_token_id=tokenizer.eos_token_id,
            )
            print(tokenizer.decode(ids))
