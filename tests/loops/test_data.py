"""What the data says, in a watched loop."""

import pytest
from loops.programs import alarms, edited, run, watched

import trainlab

ROWS = """
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
points = torch.randn(200, 6)
sides = (points.sum(1) > 0).long()
x_train, y_train = points[:128], sides[:128]
x_test, y_test = points[128:], sides[128:]
net = nn.Linear(6, 2)
adam = torch.optim.Adam(net.parameters(), lr=0.01)

def update(x, y):
    adam.zero_grad()
    F.cross_entropy(net(x), y).backward()
    adam.step()
"""
LOADERS = f"""{ROWS}
loader = DataLoader(TensorDataset(x_train, y_train), 16, shuffle=True)
test_loader = DataLoader(TensorDataset(x_test, y_test), 32)
for epoch in range(2):
    net.train()
    for x, y in loader:
        update(x, y)
    net.eval()
    with torch.no_grad():
        for x, y in test_loader:
            F.cross_entropy(net(x), y)
"""
WHOLE = f"""{ROWS}
for epoch in range(8):
    update(x_train, y_train)
with torch.no_grad():
    F.cross_entropy(net(x_train), y_train)
    F.cross_entropy(net(x_test), y_test)
"""
LEAKED = ("points[128:], sides[128:]", "points[64:], sides[64:]")
CHANGES = {
    "healthy": ((), []),
    "shared rows": (LEAKED, ["splits-overlap"]),
    "one class": (("sides[:128]", "0 * sides[:128]"), ["one-class"]),
    "unscaled": (("x_train, y_train =", "points[:, 2] *= 9000\nx_train, y_train ="), ["inputs-not-scaled"]),
    "a leak": (("x_train, y_train =", "points[:, 2] = sides\nx_train, y_train ="), ["target-among-inputs"]),
    "unlike": (("points[128:]", "9 * points[128:]"), ["splits-prepared-differently"]),
}  # fmt: skip


@pytest.mark.parametrize("program", [LOADERS, WHOLE], ids=["loaders", "no loader"])
@pytest.mark.parametrize(("changes", "codes"), CHANGES.values(), ids=CHANGES)
def test_the_same_rules_fire(program, changes, codes, tmp_path):
    found = alarms(watched(edited(program, *changes), tmp_path))
    assert [finding.code for finding in found[:1]] == codes


@pytest.mark.parametrize("name", ["probe", "train_eval_loader"])
def test_a_score_on_some_training_rows_is_no_leak(name, tmp_path):
    program = edited(LOADERS, *LEAKED).replace("test_loader", name)
    assert alarms(watched(program, tmp_path)) == []


def given(source, folder):
    """The report of a watch that is given the program's model and optimizer."""
    set_up, loop = source.split("def update")
    objects = run(set_up, folder)
    with trainlab.watch(objects["net"], objects["adam"]) as watch:
        exec(f"def update{loop}", objects)
    assert [each for each in watch.report.skipped if each.traceback] == []
    return watch.report


def data_codes(report):
    return [finding.code for finding in alarms(report) if finding._view == "Data"]


@pytest.mark.parametrize(("changes", "codes"), CHANGES.values(), ids=CHANGES)
def test_the_same_rules_fire_when_the_objects_are_given(changes, codes, tmp_path):
    assert data_codes(given(edited(LOADERS, *changes), tmp_path))[:1] == codes


STORED = ("x_train, y_train =", "points = 900 * points + 5000\nx_train, y_train =")
SCALINGS = {  # in training, in evaluation, and what is found
    "alike": ("(x - 5000) / 900", "(x - 5000) / 900", []),
    "by column": ("(x - points.mean(0)) / points.std(0)", "(x - 5000) / 900", []),
    "by batch": ("(x - x.mean(0)) / x.std(0)", "(x - x.mean(0)) / x.std(0)", []),
    "by row": ("F.normalize(x)", "F.normalize(x)", []),
    "too little": ("x / 2", "x / 2", ["inputs-not-scaled"]),
    "in training only": ("(x - 5000) / 900", "x", ["splits-prepared-differently"]),
}


@pytest.mark.parametrize("watch", [watched, given])
@pytest.mark.parametrize(("trained", "scored", "codes"), SCALINGS.values(), ids=SCALINGS)
def test_values_are_judged_as_the_loop_scales_them(watch, trained, scored, codes, tmp_path):
    program = edited(
        LOADERS,
        *STORED,
        *("net(x), y).backward", f"net({trained}), y).backward"),
        *("net(x), y)\n", f"net({scored}), y)\n"),
    )
    assert data_codes(watch(program, tmp_path)) == codes


PICTURES = """
points = torch.randint(256, (200, 8, 8, 3), dtype=torch.uint8)
net = nn.Sequential(nn.Conv2d(3, 2, 8), nn.Flatten())
adam = torch.optim.Adam(net.parameters())
x_train, y_train ="""


@pytest.mark.parametrize(
    ("divisor", "codes"), [(255, []), (1, ["inputs-not-scaled"]), (255**2, ["images-scaled-twice"])]
)
def test_pictures_are_judged_as_the_loop_scales_them(divisor, codes, tmp_path):
    program = edited(LOADERS, "net = nn.Linear(6, 2)\n", "", "\nx_train, y_train =", PICTURES)
    program = program.replace("net(x)", f"net(x.permute(0, 3, 1, 2) / {divisor})")
    assert data_codes(watched(program, tmp_path)) == codes


DETECTION = """
class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes = nn.Conv2d(3, 4, 3)

    def forward(self, images, targets):
        found = [self.boxes(image[None]).mean((2, 3)) for image in images]
        return sum((x - y["boxes"]).abs().mean() for x, y in zip(found, targets))

def loader_of(rows):
    return DataLoader(rows, 4, collate_fn=lambda rows: tuple(zip(*rows)))

rows = [(torch.rand(3, 8 + n % 3, 9), {"boxes": torch.rand(1 + n % 2, 4)}) for n in range(80)]
loader, test_loader, net = loader_of(rows[:48]), loader_of(rows[48:]), Detector()
adam = torch.optim.Adam(net.parameters())
for images, targets in loader:
    adam.zero_grad()
    net(list(images), targets).backward()
    adam.step()
with torch.no_grad():
    for images, targets in test_loader:
        net(list(images), targets)
"""


@pytest.mark.parametrize(
    ("changes", "codes"),
    [
        ((), []),
        (("rows[48:]", "rows[30:]"), ["splits-overlap"]),
        (("(torch.rand(3", "(255 * torch.rand(3"), ["inputs-not-scaled"]),
    ],
)
def test_a_list_of_pictures_is_read(changes, codes, tmp_path):
    assert data_codes(watched(ROWS + edited(DETECTION, *changes), tmp_path)) == codes


@pytest.mark.parametrize("watch", [watched, given])
@pytest.mark.parametrize(("end", "codes"), [(128, []), (200, ["splits-overlap"])])
def test_a_second_training_loader_is_read(watch, end, codes, tmp_path):
    second = f"""
    loader = DataLoader(TensorDataset(points[64:{end}], sides[64:{end}]), 16, shuffle=True)
"""
    assert data_codes(watch(LOADERS + second, tmp_path)) == codes


def test_a_dataset_is_measured_as_often_as_it_is_unwatched(tmp_path):
    counting = """
class Counting(TensorDataset):
    asked = 0

    def __len__(self):
        Counting.asked += 1
        return super().__len__()

loader = DataLoader(Counting("""
    program = edited(LOADERS, "\nloader = DataLoader(TensorDataset(", counting)
    unwatched = run(program, tmp_path)["Counting"].asked
    with trainlab.watch():
        assert run(program, tmp_path)["Counting"].asked == unwatched
