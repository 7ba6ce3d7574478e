"""Small real parts for tests of chat models: a tokenizer, a saved Llama and TRL's trainers."""

import functools
import random
import tempfile

import datasets
import kit
import tokenizers
import transformers

PAD, TEXT_START, TEXT_END, TURN_START, TURN_END = SPECIAL = (
    *("<|pad|>", "<|begin_of_text|>", "<|endoftext|>"),
    *("<|im_start|>", "<|im_end|>"),
)
CHATML = (
    "{% for turn in messages %}"
    "{{ '<|im_start|>' + turn.role + '\\n' + turn.content + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


@functools.cache
def _byte_pairs():
    learner = tokenizers.ByteLevelBPETokenizer()
    words = [*kit.WORDS, "system", "user", "assistant"]
    texts = [*words, *(f" {word}" for word in words)]
    learner.train_from_iterator(texts, min_frequency=1, special_tokens=list(SPECIAL))
    return learner.to_str()


def tokenizer(template=CHATML, adds_start=False, **changes):
    """It can spell any text, so any template works. With `adds_start` it begins as Llama's does."""
    backend = tokenizers.Tokenizer.from_str(_byte_pairs())
    if adds_start:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{TEXT_START} $A", special_tokens=[(TEXT_START, SPECIAL.index(TEXT_START))]
        )
    options = {
        "pad_token": PAD,
        "bos_token": TEXT_START,
        "eos_token": TURN_END,
        "chat_template": template,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options | changes)


def llama(words, kind=transformers.LlamaForCausalLM, **changes):
    """Loaded from a folder of its own, as a model from the hub is."""
    ids = {f"{x}_token_id": getattr(words, f"{x}_token_id") for x in ("pad", "bos", "eos")}
    config = transformers.LlamaConfig(**kit.LAYERS | {"vocab_size": len(words)} | ids | changes)
    folder = tempfile.mkdtemp(prefix="base-")
    kind(config).save_pretrained(folder)
    return kind.from_pretrained(folder)


def sentences(count, shortest=3, longest=8, seed=0):
    draw = random.Random(seed)
    lengths = (draw.randint(shortest, longest) for _ in range(count))
    return [" ".join(draw.choices(kit.WORDS, k=length)) for length in lengths]


def turn(role, content):
    return {"role": role, "content": content}


def conversations(count=12):
    pairs = zip(sentences(count), sentences(count, seed=1), strict=True)
    return [[turn("user", question), turn("assistant", answer)] for question, answer in pairs]


def trl_trainer(name, model, words, rows, args=None, **parts):
    """`name` is SFT, DPO, Reward or GRPO, and `rows` a list of dicts."""
    import trl

    quick = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False}
    settings = kit.arguments(getattr(trl, f"{name}Config"), **quick | (args or {}))
    data = datasets.Dataset.from_list(rows)
    kind = getattr(trl, f"{name}Trainer")
    return kind(model=model, args=settings, train_dataset=data, processing_class=words, **parts)
