"""Go through a notebook in a real kernel as a reader would, hints and solutions included.

An exercise is three cells, found by their ids: `NAME` holds the faulty code, `NAME-check` judges
it, and `NAME-solution` folds away a hint as a `python` block and the solution as `diff` blocks.
"""

import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbformat import NotebookNode

ROOT = Path(__file__).parents[2]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


@dataclass(frozen=True)
class Outcome:
    outputs: list[NotebookNode]

    @property
    def error(self) -> str | None:
        errors = (each for each in self.outputs if each.output_type == "error")
        return next((f"{error.ename}: {error.evalue}" for error in errors), None)

    @property
    def text(self) -> str:
        """What is printed or displayed, apart from Trainer's progress tables."""
        texts = (x.get("text") or x.get("data", {}).get("text/plain", "") for x in self.outputs)
        return "".join(text for text in texts if not text.startswith("<IPython"))

    @property
    def stderr(self) -> str:
        return "".join(each.text for each in self.outputs if each.get("name") == "stderr")

    @property
    def findings(self) -> list[str]:
        """The codes of the errors and warnings that a lab or a report shows."""
        return re.findall(r"^(?:error|warning)\[([\w-]+)\]", self.text, re.MULTILINE)


def read(path: Path) -> NotebookNode:
    return nbformat.read(path, as_version=4)


def work_through(
    path: Path, shortcuts: Mapping[str, list[str]], folder: Path
) -> dict[str, Outcome]:
    """Each step's outcome. `shortcuts` are diffs to try on exercises before their solutions."""
    sources = dict(steps(read(path), shortcuts))
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, sources.values()))
    )
    client = NotebookClient(notebook, allow_errors=True, store_widget_state=False)
    ran = client.execute(cwd=str(folder), env=os.environ | {"HF_HUB_OFFLINE": "1"})
    return {name: Outcome(cell.outputs) for name, cell in zip(sources, ran.cells, strict=True)}


def steps(notebook: NotebookNode, shortcuts: Mapping[str, list[str]]) -> Iterator[tuple[str, str]]:
    sources = {cell.id: cell.source for cell in notebook.cells}
    for cell in notebook.cells:
        if cell.cell_type == "code":
            yield cell.id, cell.source
        elif cell.id.endswith("-solution"):
            name = cell.id.removesuffix("-solution")
            (hint,) = blocks("python", cell.source)
            yield f"{name} hint", hint
            attempts = {"shortcut": shortcuts[name]} if name in shortcuts else {}
            for attempt, diffs in (attempts | {"solved": blocks("diff", cell.source)}).items():
                yield f"{name} {attempt}", patched(sources[name], diffs)
                yield f"{name}-check {attempt}", sources[f"{name}-check"]


def blocks(language: str, markdown: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)\n```", markdown, re.MULTILINE | re.DOTALL)


def patched(source: str, diffs: list[str]) -> str:
    for diff in diffs:
        old, new = (
            "\n".join(line[1:] for line in diff.splitlines() if not line.startswith(other))
            for other in "+-"
        )
        assert source.count(old) == 1, f"The solution changes lines that are not there:\n{old}"
        source = source.replace(old, new)
    return source
