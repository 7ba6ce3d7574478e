"""A real JupyterLab in a real Chromium, and a notebook in it that a test can type into."""

import contextlib
import itertools
import json
import os
import secrets
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from importlib.metadata import version
from pathlib import Path
from shutil import which

from playwright.sync_api import Browser, Locator, Page, expect, sync_playwright

PATIENCE_SECONDS = 240  # nothing waits this long unless the machine is overloaded, or a test fails

_TESTS = str(Path(__file__).parents[1])  # importable in a cell
_SETTINGS = {
    # With windowing, a cell that is out of sight is not in the page.
    "notebook-extension/tracker": {"windowingMode": "none"},
    "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
}
_CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
]


def find_chromium() -> str | None:
    names = ("chromium", "chromium-browser", "google-chrome", "chrome")
    return next(filter(None, map(which, names)), None)


class Cell:
    """A cell's output, with a short way to the parts of a lab in it."""

    def __init__(self, notebook: "Notebook", index: int) -> None:
        self._notebook = notebook
        self.index = index
        self.output = (
            notebook.page.locator(".jp-Notebook .jp-Cell").nth(index).locator(".jp-OutputArea")
        )
        self.lab = self.output.locator(".jupyter-widgets.trainlab").last

    def start(self) -> "Cell":
        """Run the cell, and do not wait for it."""
        self._notebook.page.evaluate(
            """index => {
                jupyterapp.shell.currentWidget.content.activeCellIndex = index;
                window.running = jupyterapp.commands.execute("notebook:run-cell");
            }""",
            self.index,
        )
        return self

    def wait(self, *, fails: bool = False) -> "Cell":
        error = self._notebook.page.evaluate(
            """async ([index, seconds]) => {
                const late = new Promise((_, no) => setTimeout(no, seconds * 1000, "timed out"));
                await Promise.race([window.running, late]);
                const cell = jupyterapp.shell.currentWidget.content.model.cells.get(index);
                const error = cell.outputs.toJSON().find(each => each.output_type == "error");
                return error && error.traceback.join("\\n");
            }""",
            [self.index, PATIENCE_SECONDS],
        )
        assert bool(error) == fails, error or "The cell did not fail."
        return self

    def part(self, name: str) -> Locator:
        """What a template marks with `data-test`."""
        return self.lab.locator(f'[data-test="{name}"]')

    def button(self, text: str) -> Locator:
        return self.lab.get_by_role("button", name=text, exact=True)

    def open(self, view: str) -> None:
        self.button(view).click()
        # As a list, since for a moment the old tab and the new are both selected.
        expect(self.lab.locator(".tl-selected")).to_have_text([view])


class Notebook:
    def __init__(self, page: Page, path: Path) -> None:
        self.page = page
        self.path = path

    def add(self, source: str) -> Cell:
        index = self.page.evaluate(
            """source => {
                const cells = jupyterapp.shell.currentWidget.content.model.sharedModel;
                cells.addCell({cell_type: "code", source, metadata: {trusted: true}});
                return cells.cells.length - 1;
            }""",
            source.strip(),
        )
        return Cell(self, index)

    def run(self, source: str, *, fails: bool = False) -> Cell:
        return self.add(source).start().wait(fails=fails)

    def command(self, name: str, **arguments: object) -> None:
        self.page.evaluate(
            "async ([name, args]) => { await jupyterapp.commands.execute(name, args); }",
            [name, arguments],
        )

    def wait_until(self, holds: Callable[[], object]) -> None:
        """For what Playwright cannot wait on, such as a file that the kernel writes."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            assert time.monotonic() < deadline, "The condition never held."
            self.page.wait_for_timeout(100)

    def set_theme(self, *, dark: bool) -> None:
        self.command("apputils:change-theme", theme=f"JupyterLab {'Dark' if dark else 'Light'}")
        light = str(not dark).lower()
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-light", light)
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def reopen_with_no_state(self) -> None:
        """As on the next day: the file is as it was saved, and its kernel's widgets are gone."""
        self.command("docmanager:save")
        self.page.evaluate(
            "() => jupyterapp.shell.currentWidget.sessionContext.session.kernel.restart()"
        )
        self.page.reload()
        _wait_for_kernel(self.page)

    def saved(self) -> dict:
        self.command("docmanager:save")
        return json.loads(self.path.read_text("utf-8"))


class JupyterLab:
    def __init__(self, browser: Browser, url: str, token: str, root: Path) -> None:
        self._browser = browser
        self._url = url
        self._token = token
        self._root = root
        self._numbers = itertools.count()

    @contextlib.contextmanager
    def notebook(self, *, width: int = 1100, scale: float = 1) -> Iterator[Notebook]:
        """An empty notebook with a kernel and a folder of its own."""
        name = f"notebook-{next(self._numbers)}"
        path = self._root / name / "test.ipynb"
        path.parent.mkdir()
        kernel = {"name": "python3", "display_name": "Python 3"}
        empty = {
            "cells": [],
            "metadata": {"kernelspec": kernel},
            "nbformat": 4,
            "nbformat_minor": 5,
        }
        path.write_text(json.dumps(empty))
        page = self._browser.new_page(
            viewport={"width": width, "height": 1400}, device_scale_factor=scale
        )
        page.set_default_timeout(PATIENCE_SECONDS * 1000)
        with contextlib.closing(page):
            page.goto(
                f"{self._url}lab/workspaces/{name}/tree/{name}/test.ipynb?token={self._token}"
            )
            _wait_for_kernel(page)
            try:
                yield Notebook(page, path)
            finally:
                page.evaluate("() => jupyterapp.shell.currentWidget.sessionContext.shutdown()")


@contextlib.contextmanager
def jupyterlab(folder: Path, chromium: str) -> Iterator[JupyterLab]:
    """Serve `folder` on the loopback, with none of the user's own Jupyter settings."""
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    token, root = secrets.token_hex(), folder / "root"
    root.mkdir()
    command = [
        *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
        *("--ip=127.0.0.1", "--port=0", f"--ServerApp.root_dir={root}"),
        "--LabApp.expose_app_in_browser=True",
    ]
    if not version("jupyterlab").startswith(
        "3."
    ):  # the front end of ipywidgets 7 has no such option
        command.append("--LabApp.extension_manager=readonly")
    environment = os.environ | _private_settings(folder) | {"JUPYTER_TOKEN": token}
    with (
        (folder / "server.log").open("w") as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as server,
    ):
        try:
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=chromium, args=_CHROMIUM_FLAGS)
                yield JupyterLab(browser, _address(server, folder), token, root)
        finally:
            server.terminate()


def _wait_for_kernel(page: Page) -> None:
    page.wait_for_function(
        """() => window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel
            ?.connectionStatus == "connected" """
    )
    page.evaluate(
        """async () => {
            await jupyterapp.restored;
            await jupyterapp.shell.currentWidget.sessionContext.ready;
            jupyterapp.shell.collapseLeft();
        }"""
    )


def _private_settings(folder: Path) -> dict[str, str]:
    for plugin, settings in _SETTINGS.items():
        path = folder / "settings" / "@jupyterlab" / f"{plugin}.jupyterlab-settings"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(settings))
    return {
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTERLAB_SETTINGS_DIR": str(folder / "settings"),
        "JUPYTERLAB_WORKSPACES_DIR": str(folder / "workspaces"),
        "PYTHONPATH": os.pathsep.join(filter(None, [_TESTS, os.environ.get("PYTHONPATH")])),
    }


def _address(server: subprocess.Popen, folder: Path) -> str:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        log = (folder / "server.log").read_text()
        if "is running at" in log:
            return json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())["url"]
        time.sleep(0.2)
    raise RuntimeError(f"JupyterLab did not start:\n{(folder / 'server.log').read_text()}")
