"""The repository's address is set in one place."""

import shutil
import subprocess
import sys

import pytest
from notebooks.reader import NOTEBOOKS, ROOT, read


@pytest.fixture
def project(tmp_path):
    for folder in ("notebooks", "scripts"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    for file in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, tmp_path)
    return tmp_path


def set_address(project, *arguments):
    command = [sys.executable, project / "scripts" / "set_address.py", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


def test_the_badges_and_notebooks_agree_with_pyproject(project):
    result = set_address(project)
    assert (result.stdout, result.stderr) == ("", ""), "Run `python scripts/set_address.py`."


def test_a_new_address_reaches_every_link(project):
    assert set_address(project, "https://github.com/an_owner/a.lab.git").returncode == 0
    readme = (project / "README.md").read_text("utf-8")
    assert "colab.research.google.com/github/an_owner/a.lab/blob/" in readme
    assert "mybinder.org/v2/gh/an_owner/a.lab/" in readme
    for path in NOTEBOOKS:
        (cell,) = (x for x in read(project / "notebooks" / path.name).cells if x.id == "colab")
        assert cell.source.endswith(" git+https://github.com/an_owner/a.lab")
    assert set_address(project).stdout == ""


def test_what_is_no_github_address_is_refused(project):
    result = set_address(project, "an_owner/a.lab")
    assert result.returncode == 2
    assert "https://github.com/OWNER/NAME" in result.stderr
