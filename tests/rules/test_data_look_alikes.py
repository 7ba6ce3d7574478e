"""Healthy data that resembles a fault, and the faults that lie closest to it."""

import kit
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from rules.test_data import (
    blobs,
    encoded,
    findings,
    loop,
    pictures,
    regression,
    sentences,
    small_cnn,
)
from rules.twins import twins
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, Subset

import trainlab


def scored_by(model, loss, train, held=None):
    return loop(train, held, model, lambda batch: loss(model, *batch))


def sampled_negatives():
    def loss(model, x, ones):
        real, drawn = model(x), model(torch.randn_like(x))
        score = F.binary_cross_entropy_with_logits
        return score(real, ones) + score(drawn, torch.zeros_like(ones))

    return scored_by(kit.network(1), loss, (blobs(64)[0], torch.ones(64, 1)))


def columns_that_the_step_drops():
    points, classes = blobs(64)
    table = torch.cat([points, classes[:, None], 50 * torch.arange(64)[:, None]], 1)
    return scored_by(
        kit.network(), lambda net, x, y: F.cross_entropy(net(x[:, :5]), y), (table, classes)
    )


def new_identities():
    def loss(model, x, people):
        signs = 2.0 * (people[:, None] == people) - 1
        return (torch.cdist(model(x), model(x)) * signs).mean()

    points, people = blobs(160)[0], torch.arange(160) // 20
    return scored_by(
        kit.network(), loss, (points[:120], people[:120]), (points[120:], people[120:])
    )


def held_out_ratings():
    seen, hidden = (torch.rand(2, 64, 60) < 0.3).float()
    score = F.binary_cross_entropy_with_logits
    return scored_by(
        nn.Linear(60, 60), lambda net, x, y: score(net(x), y), (seen, seen), (seen, hidden)
    )


def a_wave_with_a_whole_period():
    windows = torch.sin(torch.arange(120) * torch.pi / 6).unfold(0, 13, 1)
    return regression(windows[:, :12], windows[:, 12])


def a_quiet_spectrogram():
    powers, classes = pictures(48)
    return loop((powers / 50, classes), model=small_cnn())


def noise_in_training_only():
    images, classes = pictures(48)
    return loop((images + torch.randn_like(images) / 2, classes), pictures(32, 1), small_cnn())


def outliers_among_the_held_out():
    points, classes = blobs(40, 1)
    points[:2] *= 100
    return loop(blobs(80), (points, classes))


def a_step_that_scales_one_split():
    def loss(model, x, y):
        return F.cross_entropy(model(x if model.training else x / 255), y)

    images, classes = pictures(32, 1)
    return scored_by(small_cnn(), loss, pictures(48), (255 * images, classes))


def a_last_id_that_no_other_row_has():
    class Reader(nn.Sequential):
        def forward(self, ids):
            return self[2](self[1](self[0](ids))[0][:, -1])

    model = Reader(nn.Embedding(400, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 3))
    return loop((torch.randperm(400).view(50, 8), blobs(50)[1]), model=model)


def the_residual_of_an_equation():
    def loss(model, x, zeros):
        return F.mse_loss(model(x) - x[:, :1].sin(), zeros)

    return scored_by(kit.network(1), loss, (blobs(64)[0], torch.zeros(64, 1)))


def counts_that_are_mostly_zero():
    counts = torch.zeros(200, 1)
    counts[::20], counts[150] = 1, 3
    return scored_by(
        kit.network(1), lambda net, x, y: F.poisson_nll_loss(net(x), y), (blobs(200)[0], counts)
    )


@pytest.mark.parametrize(
    "build",
    [
        sampled_negatives,
        columns_that_the_step_drops,
        new_identities,
        held_out_ratings,
        a_wave_with_a_whole_period,
        a_quiet_spectrogram,
        noise_in_training_only,
        outliers_among_the_held_out,
        a_step_that_scales_one_split,
        a_last_id_that_no_other_row_has,
        the_residual_of_an_equation,
        counts_that_are_mostly_zero,
    ],
)
def test_it_is_quiet(build):
    torch.manual_seed(0)
    assert findings(**build()) == {}


def test_labels_that_may_be_placeholders_are_a_note():
    def loss(model, x, y):
        return F.cross_entropy(model(x), y) if model.training else model(x).mean()

    held = blobs(60, 1)[0], torch.zeros(60, dtype=torch.long)
    found = findings(**scored_by(kit.network(), loss, blobs(90), held))
    assert found["class-missing"].severity == "note"


def test_a_check_that_was_not_made_does_not_pass():
    images = pictures(48)[0]
    rare = (images.mean(1) > 0.8).long()  # a target for each pixel, too many to seek a leak for
    passed = trainlab.check(**loop((images, rare), model=nn.Conv2d(3, 2, 1))).to_dict()["passed"]
    assert "the pictures are scaled once" in passed
    assert "no value of the input is a copy of the target" not in passed
    assert "no class has nine in ten of the labels" not in passed


class Jittered(Dataset):
    points, classes = blobs(120)

    def __len__(self):
        return 120

    def __getitem__(self, row):
        return self.points[row] + torch.randn(5) / 10, self.classes[row]


@twins("splits-overlap", "20 of 60 eval rows", "one item of one dataset")
def test_subsets_of_one_augmented_dataset(faulty):
    data = Jittered()
    held = DataLoader(Subset(data, range(60, 120)), 30)
    objects = loop(Subset(data, range(80 if faulty else 60)))
    return objects | {"eval_data": held, "ignore": ["random-eval-dataset"]}


@twins("splits-prepared-differently", "batch[0]")
def test_raw_columns_of_which_some_moved_and_some_widened(faulty):
    points, classes = blobs(60, 1)
    raw = points * torch.tensor([1, 1, 9, 9, 1]) + torch.tensor([20, 20, -9, -9, 0])
    return loop(blobs(120), (raw if faulty else points, classes))


def test_a_position_that_no_training_answer_starts_at_is_no_missing_class():
    def answers(count, seed, first):
        rows = encoded(sentences(count, seed), padding="max_length", max_length=16)
        starts = [first + row % 4 for row in range(count)]
        rows = rows.remove_columns("labels").add_column("start_positions", starts)
        return rows.add_column("end_positions", starts)

    model = kit.bert(transformers.BertForQuestionAnswering)
    trainer = kit.trainer(model, answers(60, 0, 1), eval_dataset=answers(30, 1, 2))
    assert findings(trainer=trainer) == {}


def test_short_rows_that_random_masking_misses_are_healthy():
    transformers.set_seed(0)
    model, rows = kit.bert(transformers.BertForMaskedLM), kit.text_data(100, 8, 14)
    assert findings(trainer=kit.language_trainer(model, rows, mlm=True)) == {}


@pytest.mark.parametrize("table", [torch.as_tensor, np.asarray, pd.DataFrame])
def test_the_lines_that_standardise_the_columns_cure_them(table):
    def checked(train, held):
        train, held = (torch.tensor(np.asarray(x).tolist()) for x in (train, held))
        return findings(**loop((train, classes[:80]), (held, classes[80:])))

    def standardised(x):
        variables = {"train": train, "x": x}
        exec(lines, variables)
        return variables["x"]

    points, classes = blobs(120)
    raw = points * torch.tensor([1, 5000, 1, 0, 1]) + 0.1  # one column is constant
    train, held = table(raw[:80].numpy()), table(raw[80:].numpy())
    advice = checked(train, held)["inputs-not-scaled"].fix.code.splitlines()
    lines = "\n".join(line.removeprefix("# ") for line in advice[1:])
    assert checked(standardised(train), standardised(held)) == {}
