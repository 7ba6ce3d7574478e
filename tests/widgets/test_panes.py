"""Each view's controls, on live objects."""

import json
import time

import pytest
import torch
from widgets import scenes
from widgets.driver import Driver

import trainlab


def opened(view, *objects, **keywords):
    return Driver.of(trainlab.lab(*objects, view=view, **keywords))


def write_run(folder, losses):
    history = [{"step": 10 * n, "eval_loss": loss} for n, loss in enumerate(losses, start=1)]
    state = {"global_step": history[-1]["step"], "log_history": history}
    folder.mkdir(exist_ok=True)
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def test_embeddings_page_through_bad_rows_and_try_a_text(tmp_path):
    trainer = scenes.language_model(tmp_path, pad="[FILL]")
    bad = [row for row, ids in enumerate(trainer.train_dataset["input_ids"]) if 18 in ids]
    user = opened("Embeddings", trainer)
    user.press("Next")
    assert f"row {bad[1]} {trainer.train_dataset[bad[1]]['text']} [FILL]" in user.text
    user.set("try a text", "river [FILL]")
    assert "river 5 [FILL] 18" in user.text
    user.set("split", "eval")
    assert "eval rows" in user.text


def test_devices_filter_to_the_strays():
    with trainlab.simulate_gpu():
        user = opened("Devices", **scenes.hand_written("cuda"))
        assert "simulated" in user.text
        assert "model( prompt_ids )" in user.text
        assert "pooler" in user.text
        user.set("only strays", True)
    assert "pooler" not in user.text
    assert "stray" in user.text


def test_eval_batches_follow_the_slider_and_probe_each_size_once(tmp_path):
    trainer = scenes.bare_logits(tmp_path)
    user = opened("Eval batches", trainer)
    assert "crash" in user.text
    user.set("eval batch size", 6)
    assert "18 examples in, 15 predictions out" in user.text
    calls = []
    with trainer.model.register_forward_pre_hook(lambda *_: calls.append(1)):
        user.set("eval batch size", 8)
        user.set("eval batch size", 6)
    assert not calls
    assert trainer.args.per_device_eval_batch_size == 8


def test_batch_pages_to_the_last_and_lists_what_was_dropped(tmp_path):
    user = opened("Batch", scenes.language_model(tmp_path))
    assert "dropped on the way text str" in user.text
    user.set("split", "eval")
    user.set("batch", 99)
    assert "eval rows 16 and 17" in user.text


def test_gradients_filter_to_what_cannot_learn():
    user = opened("Gradients", **scenes.hand_written(forget_head=True))
    user.set("only those that cannot learn", True)
    assert "not held" in user.text
    assert "encoder" not in user.text


def test_checkpoints_show_a_run_that_came_after_the_lab(tmp_path):
    trainer = scenes.masked_model(tmp_path)
    user = Driver.of(trainlab.lab(trainer))
    trainer.train()
    user.press("Checkpoints")
    assert "step 6 of 6" in user.text
    user.press("Evaluate 5 more times")
    assert "evaluation is random" in user.text
    assert "noise of one evaluation" in user.text


def test_a_checkpoint_is_loaded_and_taken_back(tmp_path):
    trainer = scenes.language_model(tmp_path)
    trainer.train()
    trained = {name: weight.clone() for name, weight in trainer.model.state_dict().items()}
    user = opened("Checkpoints", trainer)
    user.set("checkpoint", "checkpoint-2")
    user.press("Load into the model")
    assert "weights in memory equal checkpoint-2" in user.text
    user.press("Undo")
    torch.testing.assert_close(trainer.model.state_dict(), trained, rtol=0, atol=0)


def test_another_run_is_overlaid_until_it_is_removed(tmp_path):
    user = opened("Checkpoints", run_dir=write_run(tmp_path / "first", [3, 2]))
    user.set("another run", str(write_run(tmp_path / "second", [4, 1])))
    user.press("Overlay")
    user.press("Check again")
    assert "second" in user.text
    user.press("Remove overlays")
    assert "second" not in user.text


@pytest.mark.parametrize(("typed", "said"), [("", "Type the folder"), ("no/such/run", "no/such")])
def test_a_folder_that_is_no_run_is_explained(tmp_path, typed, said):
    user = opened("Checkpoints", run_dir=write_run(tmp_path, [3, 2]))
    user.set("another run", typed)
    user.press("Overlay")
    assert said in user.text


def test_a_run_is_followed_as_it_is_written(tmp_path):
    user = opened("Checkpoints", run_dir=write_run(tmp_path, [3, 2]))
    user.set("follow live", True)
    write_run(tmp_path, [3, 2, 1])
    deadline = time.monotonic() + 120
    while "reached step 30" not in user.text and time.monotonic() < deadline:
        time.sleep(0.1)
    user.set("follow live", False)
    assert "reached step 30" in user.text


def test_batch_pages_through_what_the_users_own_sampler_gives():
    loop = scenes.hand_written()
    loader = torch.utils.data.DataLoader(loop["data"].dataset, batch_sampler=[[0, 1], [7, 8, 9]])
    user = opened("Batch", **loop | {"data": loader})
    user.set("batch", 99)
    assert "rows 7, 8 and 9" in user.text


def test_batch_opens_on_the_rows_that_cannot_be_collated():
    rows = [torch.ones(3)] * 21 + [torch.ones(5)] + [torch.ones(3)] * 2
    loader = torch.utils.data.DataLoader(rows, batch_size=4)
    user = opened("Batch", torch.nn.Linear(3, 1), data=loader)
    assert "20, 22 and 1 more float32 (3,) 21 float32 (5,)" in user.text
    assert user.control("batch").value == 5


def test_eval_batches_show_what_predict_keeps_when_there_is_no_metric(tmp_path):
    user = opened("Eval batches", scenes.language_model(tmp_path))
    assert "18 examples in, 18 predictions out predict() returns" in user.text


def test_devices_list_a_stray_that_no_model_owns():
    with trainlab.simulate_gpu():
        model, scale = torch.nn.Linear(2, 2).cuda(), torch.ones(2)

        def step(batch):
            return (model(batch.cuda()) * scale).sum()

        user = opened("Devices", model, data=[torch.ones(1, 2)], step=step)
        user.set("only strays", True)
    assert "scale (2,) float32" in user.text


def test_checkpoints_measure_the_noise_of_a_hand_written_loop():
    loop = scenes.hand_written()
    user = opened("Checkpoints", **loop, eval_data=loop["data"])
    user.press("Evaluate 5 more times")
    assert "5 evaluations of all 32 rows" in user.text


def test_a_sound_run_folder_opens_on_its_curves(tmp_path):
    user = Driver.of(trainlab.lab(run_dir=write_run(tmp_path, [3, 2])))
    assert "reached step 20" in user.text
