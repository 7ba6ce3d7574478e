"""Healthy runs whose first rows are not all that they train on."""

import pytest
from loops.programs import watched
from loops.test_data import ROWS

FOLDS = """
for held in torch.arange(200).chunk(3):  # the last fold is smaller
    kept = ~torch.isin(torch.arange(200), held)
    net = nn.Linear(6, 2)
    adam = torch.optim.Adam(net.parameters(), lr=0.01)
    loader = DataLoader(TensorDataset(points[kept], sides[kept]), 32, shuffle=True)
    val_loader = DataLoader(TensorDataset(points[held], sides[held]), 32)
"""
TRAIN = """
    for x, y in loader:
        update(x, y)
"""
SCORE = """
    with torch.no_grad():
        for x, y in val_loader:
            F.cross_entropy(net(x), y)
"""
CLIENTS = """
for side in (0, 1):
    rows = (sides == side).nonzero()[:64, 0]
    loader = DataLoader(TensorDataset(points[rows], sides[rows]), 16, shuffle=True)
"""
BANDIT = """
for step in range(6):
    scores = net(torch.ones(32, 6))
    arms = scores.softmax(1).multinomial(1)[:, 0]
    adam.zero_grad()
    (F.cross_entropy(scores, arms, reduction="none") * arms).mean().backward()
    adam.step()
"""
PROGRAMS = {
    "folds": FOLDS + TRAIN + SCORE,
    "folds that are scored first": FOLDS + SCORE + TRAIN + SCORE,
    "a loader for each class": CLIENTS + TRAIN,
    "a bandit": BANDIT,
}


@pytest.mark.parametrize("program", PROGRAMS.values(), ids=PROGRAMS)
def test_the_data_is_not_accused(program, tmp_path):
    report = watched(ROWS + program, tmp_path)
    assert [finding.code for finding in report.findings if finding._view == "Data"] == []
    assert not any(skipped.traceback for skipped in report.skipped)
