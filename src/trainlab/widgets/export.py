"""Write a report to a file of its own, and offer it for download."""

import base64
import itertools
from pathlib import Path

from markupsafe import Markup

from trainlab.views.templating import fill

_LARGEST_LINKED = 600_000  # bytes; the link carries the whole file


def export(page: str) -> Markup:
    """Save `page` in the working directory, never over another file, and say where."""
    content = page.encode("utf-8", "backslashreplace")
    names = (f"trainlab-report{f'-{n}' if n > 1 else ''}.html" for n in itertools.count(1))
    path = next(Path(name).absolute() for name in names if not Path(name).exists())
    with path.open("xb") as file:
        file.write(content)
    # On Colab and Binder the file is on a machine that will be gone tomorrow.
    encoded = base64.b64encode(content).decode() if len(content) <= _LARGEST_LINKED else ""
    return fill("exported", path=path, encoded=encoded)
