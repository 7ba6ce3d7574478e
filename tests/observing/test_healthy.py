"""What looks like a fault and is none: the run ends on the very weights of an unwatched one."""

import accelerate
import peft
import pytest
import torch
import transformers
from observing import runs
from observing.runs import POSITIONS, WORDS
from torch import nn

import trainlab


def assert_undisturbed(set_up):
    """`set_up` returns what to watch, the model, and the function that trains it."""
    transformers.set_seed(0)
    _, plain, train = set_up()
    train()
    plain_draw = torch.rand(1)
    transformers.set_seed(0)
    subject, model, train = set_up()
    with trainlab.watch(subject) as watch:
        train()
    assert runs.is_quiet(watch), watch.report
    assert runs.same_weights(plain, model)
    assert torch.rand(1) == plain_draw


def by_trainer(folder, make_model, data, **changes):
    def set_up():
        held_out = [row | {"input_ids": row["input_ids"][::-1]} for row in data[:8]]
        trainer = runs.trainer(folder, make_model(), data, held_out, **changes)
        return trainer, trainer.model, trainer.train

    return set_up


def by_hand(make_model, data, device):
    def set_up():
        model = make_model().to(device)
        return model, model, lambda: runs.train(model, runs.loader(data, shuffle=True), device)

    return set_up


@pytest.mark.parametrize("family", ["gpt2", "gptj", "opt", "bart", "bert", "roberta"])
def test_the_longest_sequence_and_the_last_id(tmp_path, device, family):
    data = runs.rows(16, classes=3 if family == "bert" else None)
    runs.lengthen(data[13], POSITIONS)
    data[9]["input_ids"][0] = WORDS - 1
    assert_undisturbed(by_trainer(tmp_path, lambda: runs.model(family), data))


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"gradient_accumulation_steps": 2, "gradient_checkpointing": True},
        {"neftune_noise_alpha": 5, "eval_strategy": "steps", "eval_steps": 2},
        {"bf16": True, "use_cpu": True},
    ],
)
def test_llama_past_its_positions_is_rehearsed_without_a_trace(tmp_path, changes):
    data = runs.rows(24)
    runs.lengthen(data[13], 3 * POSITIONS)
    try:
        assert_undisturbed(
            by_trainer(
                tmp_path, lambda: runs.model("llama", attention_dropout=0.1), data, **changes
            )
        )
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_rehearsal_under_autocast_leaves_the_gradients(device):
    data = runs.rows(16)
    runs.lengthen(data[13], 3 * POSITIONS)

    def set_up():
        model = runs.model("llama").to(device)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)

        def train():
            for batch in runs.loader(data):
                ids = batch["input_ids"].to(device)
                with torch.autocast(device, torch.bfloat16):
                    loss = model(ids, labels=ids).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()

        return model, model, train

    assert_undisturbed(set_up)


def test_regression_targets(tmp_path, device):
    data = [row | {"labels": -7.5 * number} for number, row in enumerate(runs.rows(16))]
    assert_undisturbed(by_trainer(tmp_path, lambda: runs.model("bert", num_labels=1), data))


def test_a_loss_of_the_users_own_that_skips_another_label(tmp_path, device):
    class Skipping(runs.InOrder):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            labels = inputs.pop("labels")
            return nn.functional.cross_entropy(model(**inputs).logits, labels, ignore_index=255)

    data = runs.rows(16, classes=3)
    data[13]["labels"] = 255
    assert_undisturbed(by_trainer(tmp_path, lambda: runs.model("bert"), data, cls=Skipping))


def test_a_loop_that_mends_its_batches(device):
    data = runs.rows(24)
    runs.lengthen(data[13], 2 * POSITIONS)
    data[21]["input_ids"][0] = WORDS

    def set_up():
        model = runs.model().to(device)
        mended = (
            {name: part[:, :POSITIONS].clamp(max=WORDS - 1) for name, part in batch.items()}
            for batch in runs.loader(data)
        )
        return model, model, lambda: runs.train(model, mended, device)

    assert_undisturbed(set_up)


def test_a_placeholder_id_past_the_table(device):
    small = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    small |= {"intermediate_size": 8}
    text = {"vocab_size": WORDS, "num_key_value_heads": 1, "head_dim": 4, **small}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config={"image_size": 4, "patch_size": 2, **small},
        mm_tokens_per_image=1,
        image_token_index=WORDS,
    )
    ids = torch.tensor([5, WORDS, 6, 7])
    row = {"input_ids": ids, "token_type_ids": (ids == WORDS).long()}
    row |= {"labels": ids.masked_fill(ids == WORDS, -100), "pixel_values": torch.ones(3, 4, 4)}

    def set_up():
        model = transformers.Gemma3ForConditionalGeneration(config).to(device)
        loader = torch.utils.data.DataLoader([row] * 6, batch_size=2)
        return model, model, lambda: runs.train(model, loader, device)

    assert_undisturbed(set_up)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "embed_tokens"]),
        peft.LoraConfig(task_type="CAUSAL_LM", trainable_token_indices=[WORDS]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
    ],
    ids=["lora", "trainable tokens", "prompt tuning"],
)
def test_an_adapter_on_a_resized_table(device, config):
    def make_model():
        model = runs.model("llama")
        model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
        return peft.get_peft_model(model, config)

    data = runs.rows(16)
    data[13]["input_ids"][2] = data[13]["labels"][2] = WORDS
    assert_undisturbed(by_hand(make_model, data, device))


def test_a_table_that_grows_inside_the_block(device):
    data, model = runs.rows(16), runs.model().to(device)
    data[13]["input_ids"][2] = WORDS
    with trainlab.watch(model) as watch:
        model.resize_token_embeddings(WORDS + 1, mean_resizing=False)
        runs.train(model, runs.loader(data), device)
    assert runs.is_quiet(watch)


def test_tables_of_different_sizes_and_a_custom_ignore_index(device):
    data = runs.ratings()
    data.tensors[2][21] = -1

    def set_up():
        model = runs.Recommender().to(device)
        return model, model, lambda: runs.train_ratings(model, data, device, ignore_index=-1)

    assert_undisturbed(set_up)


def test_soft_labels_and_bags(device):
    bags = nn.EmbeddingBag(10, 3).to(device)
    with trainlab.watch(bags) as watch:
        scores = bags(torch.arange(10).repeat(3).to(device), torch.tensor([0, 20]).to(device))
        nn.functional.cross_entropy(scores, scores.detach().softmax(1)).backward()
    assert runs.is_quiet(watch)


def test_generating_past_the_positions_inside_the_block():
    model, prompt = runs.model("llama"), torch.full((1, POSITIONS + 2), 5)
    expected = model.generate(prompt, max_new_tokens=3)
    with trainlab.watch(model) as watch:
        for ids in torch.utils.data.DataLoader(prompt):
            assert torch.equal(model.generate(ids, max_new_tokens=3), expected)
    assert runs.is_quiet(watch)
