"""A whole check of a 135M chat model with 50,000 conversations, against its training."""

import random

import datasets
import numpy as np
import transformers
import trl

import trainlab
from benchmarks import setups
from benchmarks.measure import Row, seconds

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


def conversations(count, words):
    draw = random.Random(0)

    def turn(role, longest):
        text = " ".join(draw.choices(words, k=draw.randint(5, longest)))
        return {"role": role, "content": text}

    return [{"messages": [turn("user", 20), turn("assistant", 60)]} for _ in range(count)]


def fine_tuner():
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    words = [x for x in map(str.strip, map(tokenizer.decode, range(1000, 3000))) if x.isalpha()]
    args = trl.SFTConfig(
        setups.FOLDER,
        per_device_train_batch_size=4,
        max_steps=7,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    data = datasets.Dataset.from_list(conversations(50_000, words))
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype="float32")
    made = trl.SFTTrainer(model, args, train_dataset=data, processing_class=tokenizer)
    made.remove_callback(transformers.PrinterCallback)
    return made


def rows():
    trainer = fine_tuner()
    check = seconds(lambda: trainlab.check(trainer))
    step = np.median(setups.step_seconds(trainer))
    work = "the first `check` of SmolLM2-135M with 50,000 conversations"
    yield Row(work, f"one training step ({step:.2f} s)", check / step, 10)
