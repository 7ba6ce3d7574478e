"""The catalogue, the rules and their tests name the same codes, and no link is broken."""

import ast
import re
from pathlib import Path

import pytest

from trainlab import rules

ROOT = Path(__file__).parents[1]
ENTRIES = [
    (entry.partition("`")[0], entry)
    for page in sorted(ROOT.glob("docs/catalogue/*.md"))
    for entry in page.read_text(encoding="utf-8").split("\n## `")[1:]
]


def test_there_is_one_entry_for_each_code():
    assert sorted(code for code, _ in ENTRIES) == sorted(rules.VIEWS)


def test_each_entry_has_its_four_parts():
    for code, entry in ENTRIES:
        parts = re.findall(r"^\*\*(.+?)\.\*\* \S", entry, re.MULTILINE)
        assert parts == ["Symptom", "Error texts", "Cause", "Fix"], code


def test_every_finding_that_a_rule_writes_has_a_declared_code():
    written = {
        node.args[1].value
        for file in ROOT.glob("src/trainlab/**/*.py")
        for node in ast.walk(ast.parse(file.read_bytes()))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "finding"
        if isinstance(node.args[1], ast.Constant)
    }
    assert len(written) > len(rules.VIEWS) / 2
    assert written <= set(rules.VIEWS)


def test_every_code_is_tested():
    tests = "".join(file.read_text(encoding="utf-8") for file in ROOT.glob("tests/**/*.py"))
    assert [code for code in rules.VIEWS if f'"{code}"' not in tests] == []


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
