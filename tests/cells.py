"""Run code as it stands at the top level of a cell, until it fails."""

import linecache
import textwrap

import kit
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

import trainlab

NAMES = {"torch": torch, "nn": nn, "tqdm": tqdm, "DataLoader": DataLoader, "kit": kit}


def crash(source, readable=True, **variables):
    """Run a cell that fails. Return its error and its variables."""
    source, file = textwrap.dedent(source), f"cell-{hash(source) % 1000}" * readable or "<string>"
    if readable:
        linecache.cache[file] = (len(source), None, source.splitlines(True), file)
    variables |= NAMES | {"__name__": "__main__"}
    try:
        exec(compile(source, file, "exec"), variables)
    except (Exception, KeyboardInterrupt) as error:  # noqa: BLE001
        return error, variables
    pytest.fail("the cell ran to its end")


def first(error):
    return kit.alarms(trainlab.explain(error))[0]


def classifier(classes=3, device="cpu"):
    net, data = kit.network().to(device), kit.points(40)
    data.tensors[1][29] = classes - 1
    parts = {"criterion": nn.CrossEntropyLoss(), "adam": torch.optim.Adam(net.parameters())}
    return parts | {"net": net, "points": data, "loader": DataLoader(data, 4)}
