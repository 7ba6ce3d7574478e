"""A split is judged by the rows that its sampler draws."""

import itertools

import pytest
import torch
from rules.test_data import blobs, findings, loop
from rules.twins import twins
from torch.utils.data import WeightedRandomSampler

import trainlab

RARE = (torch.arange(200) % 20 == 0).long()
EVENING = 1 / RARE.bincount()[RARE]


@pytest.mark.parametrize(
    ("sampler", "is_noted"),
    [
        (WeightedRandomSampler(EVENING, 200), False),
        ([*range(200), *list(range(0, 200, 20)) * 15], False),
        (WeightedRandomSampler(1 / EVENING, 200), True),
        (WeightedRandomSampler(EVENING, 200, replacement=False), True),
    ],
    ids=["weighted", "repeated", "weighted the wrong way", "each row once"],
)
def test_an_imbalance_is_noted_unless_the_sampler_evens_it_out(sampler, is_noted):
    found = findings(**loop((blobs(200)[0], RARE), shuffle=False, sampler=sampler))
    assert list(found) == ["class-imbalance"] * is_noted


@twins("sampler-weights-not-per-row", "2 weights for 200 train rows")
def test_a_weight_for_each_class(faulty):
    class_weights = 1 / RARE.bincount()
    sampler = WeightedRandomSampler(class_weights if faulty else class_weights[RARE], 200)
    return loop((blobs(200)[0], RARE), shuffle=False, sampler=sampler)


def test_the_first_rows_of_a_sampler_are_not_the_whole_split():
    points, classes = blobs(90)

    class EasyClassesFirst:
        def __iter__(self):
            easy = itertools.cycle((classes < 2).nonzero().flatten().tolist())
            return itertools.chain(itertools.islice(easy, 20_000), range(90))

    objects = loop((points, classes), blobs(60, 1), shuffle=False, sampler=EasyClassesFirst())
    report = trainlab.check(**objects)
    assert not report.findings
    assert "each split has the classes of the other" not in report.to_dict()["passed"]
    assert "raise scan_seconds" not in str(report.skipped)
