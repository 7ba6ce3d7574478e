"""Run a copy of the tour on an installed trainlab, and see that the lab appears and is right.

python scripts/try_installed.py FOLDER/00-tour.ipynb
"""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

WIDGET = "application/vnd.jupyter.widget-view+json"


def main(path: Path) -> None:
    notebook = nbformat.read(path, as_version=4)
    installed = "assert trainlab.__file__.startswith(sys.prefix), trainlab.__file__"
    notebook.cells.append(nbformat.v4.new_code_cell(installed))
    NotebookClient(notebook).execute(cwd=str(path.parent))  # only a tagged cell may raise

    (lab,) = (cell for cell in notebook.cells if cell.id == "lab")
    shown = [output.get("data", {}) for output in lab.outputs]
    if not any(WIDGET in data for data in shown):
        sys.exit(f"The lab showed no widget: {lab.outputs}")
    if not any("label-out-of-range" in data.get("text/html", "") for data in shown):
        sys.exit(f"The lab did not name the tour's fault: {lab.outputs}")
    print(f"The tour ran in {sys.prefix}, and the lab named its fault.")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
