"""What the sandbox adds to a check whose data is held in Python objects."""

import itertools

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import trainlab
from benchmarks.measure import Row, in_new_process, peak_bytes, seconds

ROWS, LENGTH = 100_000, 128


class Texts(Dataset):
    def __init__(self, count):
        self.rows = [
            {"ids": list(range(300, 300 + LENGTH)), "mask": [1] * LENGTH} for _ in range(count)
        ]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return torch.tensor(self.rows[row]["ids"])


class Endless:
    def __iter__(self):
        return ([(start + row) % 1000 for row in range(256)] for start in itertools.count())


def check(data, **batching):
    loader = DataLoader(data, **batching or {"batch_size": 4})
    trainlab.check(nn.Embedding(500, 2), loader, scan_seconds=0)


def resident():
    return psutil.Process().memory_info().rss


def long_list():
    check(Texts(10))
    first_rows = Texts(10_001)
    scan = seconds(lambda: check(first_rows))
    before = resident()
    data = Texts(ROWS)
    built = resident()
    return seconds(lambda: check(data)) - scan, peak_bytes() - built, built - before


def endless_sampler():
    data = Texts(1000)
    check(data)
    before = peak_bytes()
    check(data, batch_sampler=Endless())
    return peak_bytes() - before


def rows():
    added_seconds, added_bytes, own_bytes = in_new_process(long_list)
    work = f"what a list of {ROWS:,} rows of {2 * LENGTH} numbers adds to `check`"
    yield Row(work, "a tenth of the rows", added_seconds, 5, "s")
    against = f"the list's own ({own_bytes / 1e9:.2f} GB)"
    yield Row("memory that this check adds", against, added_bytes / own_bytes, 0.5)
    added_bytes = in_new_process(endless_sampler)
    yield Row("memory that an endless sampler adds", "", added_bytes / 1e6, 50, "MB")
