"""Whatever holds the state, and on whichever device, training after a check is the same."""

import builtins
import contextlib
import gc
import io
import logging
import os
import signal
import sys
import tempfile
import threading
import traceback
import typing
import warnings
from pathlib import Path

import habits
import kit
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader, Dataset, Sampler

import trainlab

HABITS = habits.STATE + habits.FILES
NEEDS_CUDA = pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA")


def history(chosen, look, device="cpu", optimizer=torch.optim.AdamW, updates=True):
    """The state right after the look, and the state and weights after training."""
    transformers.set_seed(0)
    model = nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 3))
    objects = kit.loop(model.to(device), kit.points(8), shuffle=True)
    objects["optimizer"] = adam = optimizer(model.parameters(), lr=0.01)

    def update(loss):
        adam.zero_grad()
        loss.backward()
        adam.step()

    def step(batch):
        loss = nn.functional.cross_entropy(model(batch[0].to(device)), batch[1].to(device))
        loss = loss * (1 + sum(float(use() or 0) for use in uses) / 100)
        if updates:
            update(loss)
        return loss

    with tempfile.TemporaryDirectory() as folder:
        made = [habit(model, Path(folder)) for habit in chosen]
        uses = [use for use, _ in made]
        if look:
            report = trainlab.check(**objects | {"step": step})
            assert kit.codes(report) == [], report
            assert "a dry run reaches its end" in report.to_dict()["passed"], report
        at_once = [show() for _, show in made]
        for batch in objects["data"]:
            loss = step(batch)
            if not updates:
                update(loss)
        weights = {name: x.tolist() for name, x in model.state_dict().items()}
        return at_once, [show() for _, show in made], weights


@pytest.mark.parametrize("habit", HABITS)
def test_each_kind_of_state(habit):
    assert history([habit], look=True) == history([habit], look=False)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=[pytest.mark.gpu, NEEDS_CUDA])])
def test_all_of_them_with_the_model_on_a_gpu(real):
    with contextlib.nullcontext() if real else trainlab.simulate_gpu():
        assert history(HABITS, True, "cuda") == history(HABITS, False, "cuda")


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(HABITS), min_size=2, max_size=8, unique=True),
    st.sampled_from([torch.optim.SGD, torch.optim.AdamW, torch.optim.RMSprop]),
    st.booleans(),
    st.booleans(),
)
@pytest.mark.slow
def test_any_mix_of_them(chosen, optimizer, updates, on_gpu):
    with trainlab.simulate_gpu() if on_gpu else contextlib.nullcontext():
        options = ("cuda" if on_gpu else "cpu", optimizer, updates)
        assert history(chosen, True, *options) == history(chosen, False, *options)


def test_a_model_that_holds_type_variables():
    """Every Trainer reaches one, and since Python 3.12 they have no `__dict__`."""
    model = kit.network()
    model.kinds = typing.TypeVar("T"), typing.ParamSpec("P"), typing.TypeVarTuple("Ts")
    assert kit.codes(trainlab.check(**kit.loop(model))) == []


def test_a_dataset_that_writes_into_its_own_rows():
    pixels, tokens = np.full((300, 5), 255, np.float32), [[3] for _ in range(300)]

    class Careless(Dataset):
        def __len__(self):
            Careless.asked = True
            return 300

        def __getitem__(self, row):
            pixels[row] /= 255
            tokens[row].append(1)
            return torch.from_numpy(pixels[row]), len(tokens[row]) - 2

    report = trainlab.check(**kit.loop(kit.network(), Careless(), num_workers=1))
    assert kit.codes(report) == ["constant-input", "one-class"]
    assert (pixels == 255).all()
    assert tokens == [[3]] * 300
    assert not hasattr(Careless, "asked")


def test_a_trainers_dataset_that_loads_when_it_is_first_measured(tmp_path):
    class Late(Dataset):
        rows = None

        def __len__(self):
            self.rows = self.rows or list(kit.labelled())
            (tmp_path / "index").touch()
            return len(self.rows)

        def __getitem__(self, row):
            return self.rows[row]

    trainer = kit.trainer(kit.bert(), Late())
    trainer.train_dataset.rows = None
    (tmp_path / "index").unlink(missing_ok=True)
    assert trainlab.check(trainer).findings == []
    assert trainer.train_dataset.rows is None
    assert list(tmp_path.iterdir()) == []


def test_small_methods_that_run_outside_a_dry_run(tmp_path):
    class Rows(list):
        def __len__(self):
            if trainlab_is_calling():
                (tmp_path / "counted").touch()
            return super().__len__()

    class Classifier(transformers.BertForSequenceClassification):
        def get_input_embeddings(self):
            if trainlab_is_calling():
                (tmp_path / "asked").touch()
            return super().get_input_embeddings()

    def trainlab_is_calling():
        return any("trainlab/" in frame.filename for frame in traceback.extract_stack())

    trainer = kit.trainer(kit.bert(Classifier), Rows(kit.labelled()))
    assert trainlab.check(trainer).ok
    with trainlab.watch(trainer):
        pass
    assert list(tmp_path.iterdir()) == []


def test_what_a_callback_sets_up_for_the_real_run(tmp_path):
    logger = logging.getLogger("the real run")

    class Scratch:
        def __del__(self):
            (tmp_path / "features").unlink()

    class SetUp(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            self.scratch = Scratch()
            self.scratch.itself = self.scratch
            logger.addHandler(logging.FileHandler(tmp_path / "log", delay=True))
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            sys.stdout = io.StringIO()

    (tmp_path / "features").touch()
    before = signal.getsignal(signal.SIGINT), sys.stdout
    assert trainlab.check(kit.trainer(kit.bert(), kit.labelled(), callbacks=[SetUp()])).ok
    gc.collect()
    assert (signal.getsignal(signal.SIGINT), sys.stdout) == before
    assert logger.handlers == []
    assert [path.name for path in tmp_path.iterdir()] == ["features"]


def test_a_module_of_the_users_that_the_step_imports(tmp_path, monkeypatch):
    (tmp_path / "late_helpers.py").write_text("steps = []")
    monkeypatch.syspath_prepend(tmp_path)
    objects = kit.loop(kit.network())

    def step(batch):
        import late_helpers

        late_helpers.steps.append(1)
        return objects["step"](batch)

    assert trainlab.check(**objects | {"step": step}).ok
    assert "late_helpers" not in sys.modules


def test_a_generator_on_the_gpu():
    with trainlab.simulate_gpu():
        generator, objects = torch.Generator("cuda"), kit.loop(kit.network())
        before = generator.get_state()

        def step(batch):
            return (
                objects["step"](batch) * torch.rand((), generator=generator, device="cuda").item()
            )

        trainlab.check(**objects | {"step": step})
        assert torch.equal(generator.get_state(), before)


def test_a_samplers_epoch():
    class Shuffling(Sampler):
        def __init__(self):
            self.epoch, self.order = 0, np.arange(16)

        def __iter__(self):
            self.epoch += 1
            np.random.shuffle(self.order)
            return iter(self.order.tolist())

    sampler = Shuffling()
    trainlab.check(**kit.loop(kit.network(), sampler=sampler))
    assert (sampler.epoch, sampler.order.tolist()) == (0, list(range(16)))


def test_what_compute_metrics_keeps_and_writes(tmp_path):
    confusion = np.zeros((2, 2))

    def compute_metrics(result):
        np.add.at(confusion, (result.label_ids, result.predictions.argmax(-1)), 1)
        np.save(tmp_path / "predictions.npy", result.predictions)
        return kit.accuracy(result)

    parts = {"eval_dataset": kit.labelled(), "compute_metrics": compute_metrics}
    report = trainlab.check(kit.trainer(kit.bert(), kit.labelled(), **parts))
    assert "compute_metrics runs on what it is given" in report.to_dict()["passed"]
    assert not confusion.any()
    assert list(tmp_path.iterdir()) == []


def test_a_tokenizers_last_settings():
    words = kit.tokenizer()

    def collate(texts):
        words.padding_side = "left"
        return words(texts, padding=True, truncation=True, max_length=6, return_tensors="pt")

    before = words.backend_tokenizer.to_str()
    trainlab.check(kit.gpt2(), DataLoader(kit.texts(), 4, collate_fn=collate))
    assert (words.padding_side, words.backend_tokenizer.to_str()) == ("right", before)


def test_a_large_model_is_neither_copied_nor_changed():
    model = nn.Sequential(nn.Linear(5, 2_000_000, bias=False), nn.AdaptiveAvgPool1d(3))
    objects, before = kit.loop(model, kit.points(4)), model[0].weight.clone()

    def step(batch):
        loss = objects["step"](batch)
        loss.backward()
        objects["optimizer"].step()
        model[0].weight.data.mul_(0.5)
        assert not objects["optimizer"].state, "Adam's moments would be twice the model"
        objects["optimizer"].zero_grad()
        return loss

    assert kit.codes(trainlab.check(**objects | {"step": step})) == []
    assert torch.equal(model[0].weight, before)
    assert objects["optimizer"].param_groups[0]["params"] == [model[0].weight]


def test_a_graph_from_before_survives_a_step_that_updates_its_weights():
    model = kit.network()
    objects, pending = kit.loop(model), model(torch.randn(4, 5)).sum()

    def step(batch):
        objects["optimizer"].zero_grad()
        objects["step"](batch).backward()
        objects["optimizer"].step()

    trainlab.check(**objects | {"step": step})
    pending.backward()
    assert model[0].weight.grad is not None


def test_nothing_stays_patched_and_no_temporary_file_stays(tmp_path, monkeypatch):
    def process():
        return open, builtins.open, os.stat, sys.stdout, threading.Thread.start, [*warnings.filters]

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    history([habits.with_torch], look=True)  # which imports whatever adds a filter of its own
    before = process()
    history([habits.with_torch], look=True)
    assert all(type(x) is type(y) and x == y for x, y in zip(process(), before, strict=True))
    assert list(tmp_path.glob("trainlab-*")) == []


def test_the_rows_of_a_large_dataset():
    tokens = [list(range(100)) for _ in range(10_001)] + [[1, np.int64(2)]]
    pictures = [torch.ones(5) for _ in tokens]

    def careless(batch):
        tokens[7].append(1)
        tokens[8][0] = 0.0
        tokens[-1].pop()
        tokens[-1].append(3)
        pictures[7].unsqueeze_(0).mul_(2)
        return objects["step"](batch)

    objects = kit.loop(kit.network())
    assert kit.codes(trainlab.check(**objects | {"step": careless})) == []
    assert repr(tokens[7:9]) == repr([list(range(100))] * 2)
    assert [type(x) for x in tokens[-1]] == [int, np.int64]
    assert pictures[7].tolist() == [1] * 5
