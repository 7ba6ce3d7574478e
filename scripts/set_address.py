"""Write the repository's address into the README's badges and each notebook's Colab cell.

    python scripts/set_address.py https://github.com/OWNER/NAME

The address is kept in pyproject.toml. With no argument, the one there is used.
"""

import argparse
import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
BRANCH = "main"
TOUR = "notebooks/00-tour.ipynb"

_ADDRESS = r"https://github\.com/[\w.-]+/[\w.-]+"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("address", nargs="?", type=github_address, metavar="URL")
    for path, text in changes(parser.parse_args().address or recorded_address()).items():
        path.write_text(text, encoding="utf-8", newline="\n")
        print(f"rewrote {path.relative_to(ROOT)}")


def github_address(text: str) -> str:
    address = text.removesuffix("/").removesuffix(".git")
    if not re.fullmatch(_ADDRESS, address):
        # Colab opens a notebook by link from no other host.
        raise argparse.ArgumentTypeError(f"{text!r} is not like https://github.com/OWNER/NAME")
    return address


def recorded_address() -> str:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
    return github_address(project["urls"]["Repository"])


def changes(address: str) -> dict[Path, str]:
    """The new text of each file that does not yet agree with the address."""
    edits = {
        ROOT / "pyproject.toml": (r'(?m)(?<=^Repository = ").*(?=")', address),
        ROOT / "README.md": (r"(?s)(?<=<!-- badges -->).*?(?=<!-- /badges -->)", badges(address)),
    }
    for notebook in sorted(ROOT.glob("notebooks/*.ipynb")):
        edits[notebook] = (rf"(?<=git\+){_ADDRESS}", address)
    changed = {}
    for path, (pattern, replacement) in edits.items():
        old = path.read_text("utf-8")
        new, count = re.subn(pattern, replacement, old)
        if not count:
            raise SystemExit(f"{path} has no place for the address: nothing matches {pattern}")
        if new != old:
            changed[path] = new
    return changed


def badges(address: str) -> str:
    name = address.removeprefix("https://github.com/")
    colab, binder = "https://colab.research.google.com", "https://mybinder.org"
    return (
        f"\n[![Open the tour in Colab]({colab}/assets/colab-badge.svg)]"
        f"({colab}/github/{name}/blob/{BRANCH}/{TOUR})"
        f"\n[![Open the tour in Binder]({binder}/badge_logo.svg)]"
        f"({binder}/v2/gh/{name}/{BRANCH}?urlpath=lab/tree/{TOUR})\n"
    )


if __name__ == "__main__":
    main()
