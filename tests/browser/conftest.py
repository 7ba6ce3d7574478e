import os

import pytest

from browser.jupyterlab import find_chromium, jupyterlab


@pytest.fixture(scope="package")
def server(tmp_path_factory):
    chromium = find_chromium()
    if chromium is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on PATH.")
    with jupyterlab(tmp_path_factory.mktemp("jupyterlab"), chromium) as running:
        yield running


@pytest.fixture
def notebook(server):
    with server.notebook() as opened:
        yield opened
