"""Installing trainlab on Colab upgrades nothing."""

import tomllib

import pytest
from notebooks.reader import ROOT
from packaging.requirements import Requirement

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
NEEDS = {need.name: need.specifier for need in map(Requirement, PROJECT["dependencies"])}
NEEDS["python"] = Requirement(f"python{PROJECT['requires-python']}").specifier

_PINS = (ROOT / "constraints" / "colab.txt").read_text("utf-8").splitlines()
COLAB = dict(pin.split("==") for pin in _PINS if not pin.startswith("#"))
COLAB |= {"python": "3.13", "torch": "2.11"}


@pytest.mark.parametrize("name", sorted(NEEDS.keys() & COLAB.keys()))
def test_the_range_admits_colabs_version(name):
    assert COLAB[name] in NEEDS[name]


def test_nothing_that_would_replace_colabs_kernel_is_required():
    assert not NEEDS.keys() & {"anywidget", "ipykernel", "ipython", "jupyterlab", "notebook"}
