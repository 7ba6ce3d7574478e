"""The lab as a user meets it."""

import json

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SET_UP = """
import trainlab
from widgets import scenes
trainer = scenes.language_model("run", pad={pad!r})
"""


def test_every_view_opens_and_a_fix_lets_training_finish(notebook):
    notebook.run(SET_UP.format(pad="[FILL]"))
    cell = notebook.run("trainlab.lab(trainer)")
    expect(cell.part("finding").first).to_contain_text("[FILL]")
    expect(cell.output.locator(".tl-frame:visible")).to_have_count(1)

    cell.button("Show in Embeddings").click()
    expect(cell.lab.locator("svg")).to_contain_text("table ends: 18 rows")
    cell.lab.get_by_label("try a text").fill("river [FILL]")
    expect(cell.part("tokens").last).to_have_text("river5[FILL]18")
    cell.open("Devices")
    cell.lab.get_by_label("name contains").fill("wpe")
    expect(cell.part("device-tree")).not_to_contain_text("wte")
    cell.open("Batch")
    cell.button("Next").click()
    expect(cell.part("fields")).to_contain_text("rows 4, 5, 6 and 7")

    cell.open("Findings")
    cell.button("Apply fix").press("Enter")
    expect(cell.part("outcome")).to_contain_text("token-id-out-of-range is gone")
    cell.open("Gradients")
    expect(cell.part("gradient-tree")).to_contain_text("transformer")
    cell.open("Eval batches")
    expect(cell.part("eval-batches")).to_contain_text("2 (last)")
    cell.lab.locator(".noUi-handle, .ui-slider-handle").press("ArrowRight")
    expect(cell.part("eval-batches")).to_contain_text("1 (last)")

    notebook.run("trainer.train()")
    cell.open("Checkpoints")
    expect(cell.part("run")).to_contain_text("step 6 of 6")
    expect(cell.lab.locator("svg")).to_contain_text("best, and the weights in memory")
    assert cell.lab.evaluate("lab => lab.scrollWidth <= lab.clientWidth")


def test_a_token_stays_text_in_the_lab_and_in_the_saved_notebook(notebook):
    for pad in ("<img src=x onerror=window.ran=1>", "$a_b_c$"):
        notebook.run(SET_UP.format(pad=pad))
        cell = notebook.run("trainlab.lab(trainer)")
        for view, part in (
            ("Findings", "finding"),
            ("Embeddings", "bad-ids"),
            ("Batch", "sequences"),
        ):
            cell.open(view)
            expect(cell.part(part).first).to_contain_text(pad)
        static = notebook.run("trainlab.check(trainer)")
        expect(static.output.locator('[data-test="bad-ids"]')).to_contain_text(pad)

    # Once this has been typeset, MathJax has had its chance at everything above.
    notebook.run("from IPython.display import HTML\nHTML('$x_1$')")
    expect(notebook.page.locator(".jp-OutputArea mjx-container").first).to_be_attached()
    expect(notebook.page.locator(".trainlab mjx-container, .trainlab img")).to_have_count(0)
    assert notebook.page.evaluate("window.ran") is None

    outputs = notebook.saved()["cells"][cell.index]["outputs"]
    for form in ("text/html", "text/plain"):
        assert "$a_b_c$" in json.dumps([each.get("data", {}).get(form) for each in outputs])


def test_a_failed_cell_is_explained_and_repaired(notebook):
    notebook.run("%load_ext trainlab" + SET_UP.format(pad="[FILL]"))
    unrelated = notebook.run("1 / 0", fails=True)
    cell = notebook.run("trainer.train()", fails=True)
    expect(cell.output).to_contain_text("IndexError")
    expect(cell.part("bad-ids")).to_contain_text("[FILL]")
    expect(unrelated.output.locator(".jp-OutputArea-child")).to_have_count(1)

    cell.button("Apply fix").click()
    expect(cell.part("outcome")).to_contain_text("is gone")
    cell.start().wait()
    expect(cell.output).to_contain_text("global_step=6")
    expect(cell.output.locator(".trainlab")).to_have_count(0)


def test_an_interrupt_stops_a_click_and_leaves_the_lab_usable(notebook):
    cell = notebook.run("""
import pathlib, time, torch, trainlab

model = torch.nn.Linear(2, 1)
def step(batch):
    while pathlib.Path("stall").exists():
        pathlib.Path("stalled").touch()
        time.sleep(0.05)
    return model(batch).sum()

trainlab.lab(model, data=[torch.ones(1, 2)], step=step)
""")
    stall = notebook.path.with_name("stall")
    stall.touch()
    cell.button("Check again").click()
    expect(cell.part("progress")).to_be_visible()
    while not stall.with_name("stalled").exists():
        expect(cell.part("progress")).to_be_visible()
    notebook.command("notebook:interrupt-kernel")
    expect(cell.part("notice")).to_contain_text("Interrupted")

    stall.unlink()
    cell.open("Gradients")
    expect(cell.part("gradient-tree")).to_contain_text("weight")
