import pytest
from playwright.sync_api import expect

from browser import example

pytestmark = [pytest.mark.browser, pytest.mark.pretrained]


def test_the_readme_example_is_repaired_and_trains(notebook):
    notebook.run(example.SET_UP)
    cell = notebook.run("trainlab.lab(trainer)")
    expect(cell.part("finding").first).to_contain_text("50257 '[PAD]'")
    cell.button("Apply fix").click()
    expect(cell.part("outcome")).to_contain_text("no error or warning remains")

    notebook.run("trainer.train()")
    cell.open("Checkpoints")
    expect(cell.part("run")).to_contain_text("step 6 of 6")
    expect(cell.lab.locator("svg")).to_contain_text("best, and the weights in memory")
