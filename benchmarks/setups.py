"""The models, data and Trainers that are measured."""

import tempfile
import time

import datasets
import numpy as np
import transformers

datasets.disable_progress_bars()
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()

_FOLDER = tempfile.TemporaryDirectory(prefix="trainlab-bench-")
FOLDER = _FOLDER.name


def tiny(rows=1000, positions=1024):
    sizes = {"vocab_size": rows, "n_positions": positions, "n_embd": 16, "n_layer": 1, "n_head": 2}
    tokens = {"bos_token_id": 0, "eos_token_id": 0}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, **tokens))


def distilgpt2():
    name = "distilbert/distilgpt2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.eos_token
    return transformers.AutoModelForCausalLM.from_pretrained(name), tokenizer


def random_rows(count, length, ids):
    drawn = np.random.default_rng(0).integers(ids, size=(count, length))
    return datasets.Dataset.from_dict({"input_ids": drawn, "labels": drawn})


def trainer(model, tokenizer=None, length=64, **arguments):
    """2,000 train rows and 200 eval rows, in batches of 4."""
    ids = model.config.vocab_size - 1
    args = transformers.TrainingArguments(
        FOLDER,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **arguments,
    )
    data = {"train_dataset": random_rows(2000, length, ids)}
    data["eval_dataset"] = random_rows(200, length, ids)
    made = transformers.Trainer(model, args, processing_class=tokenizer, **data)
    made.remove_callback(transformers.PrinterCallback)
    return made


class Stopwatch(transformers.TrainerCallback):
    """The time from each step's end to the next one's, which leaves nothing out."""

    def __init__(self):
        self.ends = []

    def on_step_end(self, *_, **__):
        self.ends.append(time.perf_counter())


def step_seconds(live):
    """Train, and return each step's time but the first two, which allocate."""
    live.add_callback(stopwatch := Stopwatch())
    live.train()
    live.remove_callback(stopwatch)
    return np.diff(stopwatch.ends)[1:]
