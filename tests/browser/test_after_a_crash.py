"""`%load_ext trainlab` in a real notebook."""

import pytest
from playwright.sync_api import expect

pytestmark = pytest.mark.browser

SET_UP = """
%load_ext trainlab
import gc, weakref
from widgets import scenes
trainer = scenes.language_model("run", pad="[FILL]")
"""


def test_a_failed_cell_is_explained_and_repaired(notebook):
    notebook.run(SET_UP)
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


def test_clearing_the_explanation_frees_its_model_and_unloading_ends_them(notebook):
    notebook.run(SET_UP + "model = weakref.ref(trainer.model)")
    cell = notebook.run("trainer.train()", fails=True)
    expect(cell.part("finding")).to_be_visible()
    # Python and IPython hold the last traceback themselves, until another takes its place.
    notebook.run("del trainer; 1 / 0", fails=True)
    notebook.run("gc.collect(); assert model() is not None")

    notebook.command("notebook:clear-all-cell-outputs")
    alive = notebook.add("gc.collect(); print('alive' if model() else 'freed')")
    notebook.wait_until(lambda: "freed" in alive.start().wait().output.inner_text())

    notebook.run("%unload_ext trainlab")
    cell = notebook.run("scenes.language_model('run', pad='[FILL]').train()", fails=True)
    notebook.run("pass")  # whatever the failed cell shows has arrived by now
    expect(cell.output.locator(".trainlab")).to_have_count(0)
