"""TRL's healthy recipes raise no alarm, under real chat templates."""

import re
from pathlib import Path

import chat_kit
import kit
import peft
import pytest
import transformers

import trainlab

pytestmark = pytest.mark.slow

trl = pytest.importorskip("trl")

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
MARKER = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")


def tokenizer_for(name):
    """As with the real one, each marker is a token, and the first after an answer is the eos."""
    path = TEMPLATES / f"{name}.jinja"
    if not path.exists():
        pytest.skip(f"this version of TRL has no {path.name}")
    words = chat_kit.tokenizer(path.read_text(encoding="utf-8"))
    turns = [chat_kit.turn(role, "@@") for role in ("user", "assistant") * 2]
    text = words.apply_chat_template(turns, tokenize=False)
    prompt = words.apply_chat_template(turns[:1], tokenize=False, add_generation_prompt=True)
    words.add_tokens(sorted(set(MARKER.findall(text + prompt))), special_tokens=True)
    words.eos_token = next(iter(MARKER.findall(text.rpartition("@@")[2])), words.eos_token)
    return words


def rows_as(form):
    chats = chat_kit.conversations(8)
    if form == "completions":
        return [{"prompt": chat[:1], "completion": chat[1:]} for chat in chats]
    system = [chat_kit.turn("system", "ba da")]
    longer = [system + first + second for first, second in zip(chats[:4], chats[4:], strict=True)]
    return [{"messages": chat} for chat in chats[:4] + longer]


@pytest.mark.parametrize(
    ("name", "form", "args", "adapter"),
    [
        ("llama3_2", "messages", {}, False),
        ("llama3", "completions", {"packing": True, "max_length": 256}, True),
        ("qwen2_5", "messages", {"assistant_only_loss": True}, True),
        ("qwen3", "completions", {}, False),
        (
            "gemma3",
            "messages",
            {"packing": True, "packing_strategy": "wrapped", "max_length": 64},
            False,
        ),
        ("phi3", "messages", {"packing": True, "max_length": 128}, False),
        ("mistral", "completions", {}, False),
        ("deepseek_r1_distill", "completions", {}, False),
        ("gptoss", "messages", {}, False),
    ],
)
def test_a_real_template(name, form, args, adapter):
    words = tokenizer_for(name)
    config = peft.LoraConfig(task_type="CAUSAL_LM") if adapter else None
    model = chat_kit.llama(words)
    trainer = chat_kit.trl_trainer("SFT", model, words, rows_as(form), args, peft_config=config)
    is_wrapped = args.get("packing_strategy") == "wrapped"  # which keeps no conversation apart
    report = trainlab.check(trainer, ignore=["packed-texts-see-each-other"] * is_wrapped)
    assert kit.codes(report) == [], report
    chat = report._facts.chat
    assert chat.form == "template"
    assert chat.compared["end"]


def test_four_bit_weights():
    pytest.importorskip("bitsandbytes")
    words = tokenizer_for("smollm2")
    folder = chat_kit.llama(words, hidden_size=64, intermediate_size=64).name_or_path
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, quantization_config=four_bits)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM")
    trainer = chat_kit.trl_trainer("SFT", model, words, rows_as("messages"), peft_config=adapter)
    report = trainlab.check(trainer)
    assert kit.codes(report) == [], report
    assert report._facts.chat.compared["end"]
