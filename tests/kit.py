"""Small real parts for tests: a tokenizer, tiny models, data, Trainers and loops."""

import ast
import inspect
import random
import tempfile

import datasets
import tokenizers
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

WORDS = [consonant + vowel for consonant in "bdklmnrst" for vowel in "aeiou"]
VOCABULARY = ["<pad>", "<eos>", "<unk>", "<mask>", *WORDS]
PAD, EOS, SIZE = 0, 1, len(VOCABULARY)
LAYERS = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


def tokenizer(words=VOCABULARY, **changes):
    model = tokenizers.models.WordLevel({word: id_ for id_, word in enumerate(words)}, "<unk>")
    backend = tokenizers.Tokenizer(model)
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    options = {
        "pad_token": "<pad>",
        "eos_token": "<eos>",
        "unk_token": "<unk>",
        "mask_token": "<mask>",
        "model_input_names": ["input_ids", "attention_mask"],
    }
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, **options | changes)


def texts(count=18, shortest=4, longest=10):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(shortest, longest))) for _ in range(count)]


def text_data(count=18, shortest=4, longest=10, **columns):
    """Tokenized rows. Each further column is a list, or a function of the row's number and ids."""
    ids = tokenizer()(texts(count, shortest, longest))["input_ids"]
    made = {
        name: list(map(column, range(count), ids)) if callable(column) else column
        for name, column in columns.items()
    }
    masks = [[1] * len(row) for row in made.get("input_ids", ids)]
    return datasets.Dataset.from_dict({"input_ids": ids, "attention_mask": masks} | made)


def ended(_, ids):
    """A column of targets for `text_data`: the row's ids, with the last replaced by an end."""
    return [*ids[:-1], EOS]


def labelled(count=18, **columns):
    return text_data(count, **{"labels": lambda row, _: row % 2} | columns)


def gpt2(kind=transformers.GPT2LMHeadModel, **changes):
    sizes = {"vocab_size": SIZE, "n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 32}
    tokens = {"bos_token_id": EOS, "eos_token_id": EOS}
    return kind(transformers.GPT2Config(**sizes | tokens | changes))


def bert(kind=transformers.BertForSequenceClassification, **changes):
    sizes = {"vocab_size": SIZE, "max_position_embeddings": 32, "pad_token_id": PAD}
    return kind(kind.config_class(**LAYERS | sizes | changes))


def t5(**changes):
    sizes = {"vocab_size": SIZE, "d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1}
    config = transformers.T5Config(**sizes | changes, num_heads=2, decoder_start_token_id=PAD)
    return transformers.T5ForConditionalGeneration(config)


def bart(kind=transformers.BartForConditionalGeneration, **changes):
    halves = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    sizes = {f"{side}_{key}": x for key, x in halves.items() for side in ("encoder", "decoder")}
    sizes |= {"vocab_size": SIZE, "d_model": 16, "max_position_embeddings": 32, "bos_token_id": EOS}
    sizes |= {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": EOS}
    return kind(transformers.BartConfig(**sizes | changes, forced_eos_token_id=None))


def arguments(kind=transformers.TrainingArguments, **changes):
    quiet = {
        "output_dir": tempfile.mkdtemp(prefix="run-"),
        "num_train_epochs": 1,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return kind(**quiet | changes)


def trainer(model, data, kind=transformers.Trainer, args=None, **parts):
    """By default it pads with the kit's tokenizer. `args` holds changes to the arguments."""
    seq2seq = issubclass(kind, transformers.Seq2SeqTrainer)
    settings = transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments
    parts = {"processing_class": tokenizer()} | parts
    return kind(model, arguments(settings, **args or {}), train_dataset=data, **parts)


def language_trainer(model=None, data=None, words=None, mlm=False, **parts):
    words = tokenizer() if words is None else words
    collator = transformers.DataCollatorForLanguageModeling(words, mlm=mlm)
    parts = {"data_collator": collator, "processing_class": words} | parts
    return trainer(model or gpt2(), text_data() if data is None else data, **parts)


def accuracy(result):
    return {"accuracy": float((result.predictions.argmax(-1) == result.label_ids).mean())}


def network(outputs=3):
    return nn.Sequential(nn.Linear(5, 8), nn.ReLU(), nn.Linear(8, outputs))


def points(count=16, classes=3):
    return TensorDataset(torch.randn(count, 5), torch.arange(count) % classes)


def loop(model, data=None, step=None, **loading):
    """The keywords for a hand-written loop. By default it classifies `points`."""

    def classify(batch):
        features, classes = batch
        return nn.functional.cross_entropy(model(features), classes)

    return {
        "model": model,
        "data": DataLoader(points() if data is None else data, **{"batch_size": 4} | loading),
        "optimizer": torch.optim.Adam(model.parameters()),
        "step": step or classify,
    }


def train(trainer=None, data=None, step=None, optimizer=None, **_):
    """Do what the user would do next with these keywords."""
    if trainer is not None:
        trainer.train()
        if trainer.eval_dataset is not None:
            trainer.evaluate()
        return
    for batch in data:
        optimizer.zero_grad()
        loss = step(batch)
        if "backward" not in step.__code__.co_names:
            loss.backward()
            optimizer.step()


def alarms(report):
    """The errors and warnings. A fault in trainlab itself fails the test."""
    assert [skipped.traceback for skipped in report.skipped if skipped.traceback] == []
    return [finding for finding in report.findings if finding.severity != "note"]


def codes(report):
    return [finding.code for finding in alarms(report)]


def has_statements(fix):
    return bool(ast.parse(fix.code).body)


def variables_of(objects):
    """A notebook's namespace: the keywords of `check`, and what their step closes over."""
    return _closed_over(objects.get("step")) | objects


def _closed_over(function):
    variables = inspect.getclosurevars(function).nonlocals if inspect.isfunction(function) else {}
    for thing in list(variables.values()):
        variables = _closed_over(thing) | variables
    return variables
