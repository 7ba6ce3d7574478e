"""Run by torchrun on two processes. Each writes what it saw to `rank-N.json` in a folder."""

import datetime
import json
import logging
import math
import os
import sys
from pathlib import Path

import accelerate
import torch
import transformers
from observing import runs
from torch import distributed
from torch.distributed.fsdp import fully_shard

import trainlab

FOLDER, RANK = Path(sys.argv[1]), int(os.environ["RANK"])
ON_GLOO = {"use_cpu": True, "ddp_backend": "gloo"}
logged = []


def collectives():
    return distributed.group.WORLD._get_sequence_number_for_group()


def outcome(report):
    told, logged[:] = list(logged), []
    findings, skipped = list(map(str, report.findings)), list(map(str, report.skipped))
    return {"findings": findings, "skipped": skipped, "logged": told}


def new_trainer(data, model=None, **changes):
    transformers.set_seed(0)
    model = runs.model() if model is None else model
    return runs.trainer(FOLDER / "run", model, data, runs.rows(8, seed=1), **ON_GLOO | changes)


def healthy_trainer():
    options = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
    data = runs.rows()
    runs.lengthen(data[21], 3 * runs.POSITIONS)  # so rank 1, and only rank 1, rehearses
    plain, start = new_trainer(data, runs.model("llama"), **options), collectives()
    plain.train()
    unwatched = collectives() - start
    assert unwatched > 0
    trainer, start = new_trainer(data, runs.model("llama"), **options), collectives()
    before = trainlab.check(trainer) if RANK == 1 else None
    with trainlab.watch(trainer) as watch:
        trainer.train()
    after = trainlab.check(trainer) if RANK == 0 else None
    return outcome(watch.report) | {
        "checked": outcome(before or after),
        "same": runs.same_weights(plain.model, trainer.model),
        "added": collectives() - start - unwatched,
    }


def accelerated_loop():
    def train(watched):
        transformers.set_seed(0)
        accelerator, start = accelerate.Accelerator(cpu=True), collectives()
        model = runs.model()
        model, optimizer, loader = accelerator.prepare(
            model, torch.optim.AdamW(model.parameters()), runs.loader(runs.rows(), shuffle=True)
        )

        def step(batch):
            accelerator.backward(loss := model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
            return loss

        if not watched:
            list(map(step, loader))
            return model, collectives() - start
        report = trainlab.check(model, loader, step=step) if RANK == 1 else trainlab.Report([])
        with trainlab.watch(model, loader, optimizer=optimizer) as watch:
            list(map(step, loader))
        return model, collectives() - start, report, watch.report

    plain, unwatched = train(watched=False)
    model, count, checked, report = train(watched=True)
    same = runs.same_weights(plain, model)
    return outcome(report) | {"checked": outcome(checked), "same": same, "added": count - unwatched}


def step_with_a_collective():
    model, start = runs.model(), collectives()

    def step(batch):
        loss = model(**batch).loss
        distributed.all_reduce(loss.detach())
        return loss

    report = trainlab.check(model, runs.loader(runs.rows()), step=step) if RANK else None
    return report and outcome(report) | {"added": collectives() - start}


def nan_on_every_rank():
    data = [row | {"labels": math.nan} for row in runs.rows(16)]
    callback = trainlab.WatchCallback()
    new_trainer(data, runs.model("bert", num_labels=1), callbacks=[callback]).train()
    return outcome(callback.report)


def sharded():
    if not hasattr(torch.cpu.Stream, "record_event"):
        return None
    mesh = distributed.device_mesh.init_device_mesh("cpu", (2,))
    model, loader = fully_shard(runs.model(), mesh=mesh), runs.loader(runs.rows(8))
    checked = trainlab.check(model, loader) if RANK else trainlab.Report([])
    with trainlab.watch(model) as watch:
        runs.train(model, loader)
    return outcome(watch.report) | {"checked": outcome(checked)}


def bad_row_on_one_rank():
    data = runs.rows()
    data[21]["input_ids"][3] = runs.WORDS
    trainer = new_trainer(data)
    checked = outcome(trainlab.check(trainer))
    try:
        with trainlab.watch(trainer) as watch:
            trainer.train()
    except RuntimeError as error:  # the other rank's comes from gloo, when this one has gone
        return outcome(watch.report) | {"checked": checked, "error": str(error)}


def main():
    handler = logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    logging.getLogger("trainlab").addHandler(handler)
    distributed.init_process_group("gloo", timeout=datetime.timedelta(minutes=3))
    scenes = (
        healthy_trainer,
        accelerated_loop,
        step_with_a_collective,
        nan_on_every_rank,
        sharded,
        bad_row_on_one_rank,
    )
    seen = {scene.__name__: scene() for scene in scenes}
    (FOLDER / f"rank-{RANK}.json").write_text(json.dumps(seen))
    os._exit(0)  # as after a crash, the group cannot be shut down in good order


if __name__ == "__main__":
    main()
