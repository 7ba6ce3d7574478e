import shutil

import pytest
from playwright.sync_api import expect

from browser import example

pytestmark = [pytest.mark.browser, pytest.mark.pretrained]


def test_the_readme_example_is_repaired_and_trains(notebook):
    cell = notebook.run(example.CELL)
    expect(cell.part("finding").first).to_contain_text("50257 '[PAD]'")
    cell.button("Apply fix").click()
    expect(cell.part("outcome")).to_contain_text("no error or warning remains")

    notebook.run("trainer.train()")
    cell.open("Checkpoints")
    expect(cell.part("run")).to_contain_text("step 5 of 5")
    expect(cell.part("run")).to_contain_text("equal checkpoint-5")
    expect(cell.lab.locator("svg")).to_contain_text("train loss")
    shutil.rmtree(notebook.path.with_name("run"))  # a gigabyte, which pytest would keep
