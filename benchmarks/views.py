"""Redrawing a view, and opening one on very large inputs."""

import io
import itertools
import json
from pathlib import Path

import ipywidgets
import numpy as np
import torch
import transformers
from matplotlib.figure import Figure

import trainlab
from benchmarks import setups
from benchmarks.measure import Row, medians


def widgets_of(widget):
    yield widget
    for child in getattr(widget, "children", ()):
        yield from widgets_of(child)


def opened(view, **objects):
    return list(widgets_of(trainlab.lab(**objects, view=view)._screen.widget))


def bare_chart():
    figure = Figure()
    figure.add_subplot().plot(np.arange(100))
    figure.savefig(io.StringIO(), format="svg")


def redraws():
    evaluating = {"eval_strategy": "steps", "eval_steps": 20, "logging_steps": 1}
    trainer = setups.trainer(setups.tiny(), length=16, max_steps=100, **evaluating)
    trainer.train()
    moves = [
        ("Checkpoints", ipywidgets.Dropdown, None),
        ("Embeddings", ipywidgets.Dropdown, None),
        ("Eval batches", ipywidgets.IntSlider, (3, 5)),
        ("Devices", ipywidgets.Text, ("wte", "")),
    ]
    for view, kind, values in moves:
        control = next(x for x in opened(view, trainer=trainer) if isinstance(x, kind))
        turns = itertools.cycle(values or reversed(control.options[:2]))

        def move(control=control, turns=turns):
            control.value = next(turns)

        move(), move()  # so that the probes are cached
        redraw, chart = medians(move, bare_chart, rounds=15)
        against = f"one bare matplotlib chart ({chart * 1000:.0f} ms)"
        yield Row(f"{view}: a redraw after a control moves", against, redraw / chart, 2)


def seventy_billion(share):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = transformers.LlamaConfig(**sizes, **heads, num_hidden_layers=round(80 * share))
    with torch.device("meta"):
        return {"model": transformers.LlamaForCausalLM(config)}


def vocabulary(share):
    rows = round(250_000 * share)
    data = setups.random_rows(round(20_000 * share), 64, rows + rows // 100)
    return {"model": setups.tiny(rows), "data": data.remove_columns("labels")}


def history(share):
    steps = round(1_000_000 * share)
    log = [{"step": x, "loss": 1 / x, "learning_rate": 1e-5} for x in range(1, steps + 1)]
    log += [{"step": x, "eval_loss": 2 / x} for x in range(1000, steps + 1, 1000)]
    log.sort(key=lambda record: record["step"])
    path = Path(setups.FOLDER, str(steps), "trainer_state.json")
    path.parent.mkdir()
    path.write_text(json.dumps({"global_step": steps, "log_history": log}, indent=2))
    return {"run_dir": path}


def sizes():
    inputs = [
        ("Devices", "70 billion parameters on `meta`", seventy_billion),
        ("Embeddings", "a vocabulary of 250,000", vocabulary),
        ("Checkpoints", "a million log records", history),
    ]
    for view, name, build in inputs:
        small, large = build(0.1), build(1)
        tenth, whole = medians(
            *(lambda view=view, x=x: opened(view, **x) for x in (small, large)), rounds=5
        )
        # Ten times the input, with a fifth more for noise.
        yield Row(f"{view}: {name} ({whole:.2f} s)", "a tenth of the input", whole / tenth, 12)
        pages = (x.value for x in opened(view, **large) if isinstance(x, ipywidgets.HTML))
        yield Row("what that view sends", "", len("".join(pages).encode()) / 1000, 1000, "kB")


def rows():
    yield from redraws()
    yield from sizes()
