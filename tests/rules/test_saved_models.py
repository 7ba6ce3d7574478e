"""What the files of a saved model show, with no live object."""

import json

import chat_kit
import kit
import pytest
import safetensors.torch
from rules.test_round_trip import deep_head, llama, resize_head

import trainlab


def alarm(folder, code=None):
    """The text of the only alarm, which has this code. Empty if there is none."""
    alarms = kit.alarms(trainlab.check(run_dir=folder))
    assert [finding.code for finding in alarms] in ([], [code]), alarms
    return str(alarms[0]) if alarms else ""


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(("rows", "fires"), [(30524, True), (30522, False), (30528, False)])
def test_a_grown_table_with_no_tokenizer(tmp_path, rows, fires):
    kit.bert(vocab_size=rows).save_pretrained(tmp_path)
    assert bool(alarm(tmp_path, "tokenizer-not-saved")) == fires
    kit.tokenizer().save_pretrained(tmp_path)
    assert not alarm(tmp_path)


def test_a_model_of_sound_is_saved_with_no_tokenizer(tmp_path):
    kit.bert(vocab_size=30523).save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text("{}")
    assert not alarm(tmp_path)


def test_a_placeholder_for_pictures_needs_no_row(tmp_path):
    chat_kit.tokenizer(extra_special_tokens={"image_token": "<image>"}).save_pretrained(tmp_path)
    chat_kit.llama(chat_kit.tokenizer()).save_pretrained(tmp_path)
    assert not alarm(tmp_path)


def test_a_tokenizer_that_is_larger_than_the_table(tmp_path):
    words = kit.tokenizer()
    words.add_tokens(["zolpratin"])
    words.save_pretrained(tmp_path)
    kit.bert().save_pretrained(tmp_path)
    assert "These have no row: 'zolpratin'" in alarm(tmp_path, "saved-tokenizer-too-large")


CHANGES = {
    "no place for classifier.0.bias": lambda model: setattr(model, "classifier", deep_head()),
    "classifier.weight is (5, 16)": resize_head,
    "lacks 2 weights": lambda model: setattr(model.bert, "pooler", None),
}


@pytest.mark.parametrize("phrase", CHANGES)
def test_weights_that_do_not_fit_the_class(tmp_path, phrase):
    model = kit.bert()
    CHANGES[phrase](model)
    model.save_pretrained(tmp_path)
    assert phrase in alarm(tmp_path, "saved-weights-do-not-fit")


@pytest.mark.parametrize(
    "changes",
    [
        {"auto_map": {"AutoModel": "own.Model"}},
        {"architectures": ["pipeline"]},
        {"hidden_size": "wide"},
        {"num_hidden_layers": 10**9},
    ],
)
def test_only_a_plain_class_of_transformers_is_built(tmp_path, changes):
    kit.bert().save_pretrained(tmp_path)
    (tmp_path / "own.py").write_text("raise SystemExit")
    edit(tmp_path / "config.json", **changes)
    report = trainlab.check(run_dir=tmp_path)
    assert kit.codes(report) == []
    assert "the saved keys against the config's class" in str(report.skipped)
    assert not any(skipped.traceback for skipped in report.skipped)


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("stop", [2, 4])
def test_stop_tokens_against_the_template(tmp_path, stop, adapted):
    words = chat_kit.tokenizer()
    model = chat_kit.llama(words, eos_token_id=stop)
    if adapted:
        peft = pytest.importorskip("peft")
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, init_lora_weights=False))
    words.save_pretrained(tmp_path)
    model.save_pretrained(tmp_path)
    text = alarm(tmp_path, "saved-stop-tokens-miss-turn-end")
    assert ("ends a turn with '<|im_end|>' (id 4)" in text) == (stop == 2)
    assert ("its base's" in text) == (stop == 2 and adapted)


def test_a_base_model_that_came_with_a_template_gets_a_note(tmp_path):
    words = chat_kit.tokenizer(eos_token=chat_kit.TEXT_END)
    words.save_pretrained(tmp_path)
    chat_kit.llama(words).save_pretrained(tmp_path)
    (note,) = trainlab.check(run_dir=tmp_path).findings
    assert (note.code, note.severity) == ("saved-stop-tokens-miss-turn-end", "note")


@pytest.fixture
def adapter(tmp_path):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], init_lora_weights=False)
    peft.get_peft_model(llama(), config).save_pretrained(tmp_path)
    return tmp_path


DAMAGE = {
    "is empty": lambda state: {},
    "no values for model.layers.0.self_attn.q_proj.lora_B": (
        lambda state: {key: x for key, x in state.items() if "lora_A" in key}
    ),
    "no values for model.layers.0.self_attn.q_proj.lora_A": (
        lambda state: {key: x[:0] for key, x in state.items()}
    ),
    "is zero": lambda state: {key: 0 * x for key, x in state.items()},
    "twice": lambda state: {f"base_model.model.{key}": x for key, x in state.items()},
}


@pytest.mark.parametrize("phrase", DAMAGE)
def test_an_adapter_file_that_is_not_whole(adapter, phrase):
    assert not alarm(adapter)
    file = adapter / "adapter_model.safetensors"
    state = {key: x.clone() for key, x in safetensors.torch.load_file(file).items()}
    safetensors.torch.save_file(DAMAGE[phrase](state), file)
    assert phrase in alarm(adapter, "adapter-file-incomplete")


def test_a_model_saved_into_an_adapters_folder(adapter):
    llama().save_pretrained(adapter)
    assert "both a whole model and an adapter" in alarm(adapter, "folder-holds-two-saves")


def test_shards_saved_over_a_single_file(tmp_path):
    kit.bert().save_pretrained(tmp_path, max_shard_size="5kB")
    assert not alarm(tmp_path)
    kit.bert().save_pretrained(tmp_path)  # which deletes the shards, and leaves their index
    assert not alarm(tmp_path)
    kit.bert().save_pretrained(tmp_path, max_shard_size="5kB")
    assert "shards of another save" in alarm(tmp_path, "folder-holds-two-saves")


def test_an_adapters_base(adapter):
    file = adapter / "adapter_config.json"
    edit(file, base_model_name_or_path=str(adapter / "gone"))
    assert "does not exist" in alarm(adapter, "adapter-base-unusable")
    edit(file, base_model_name_or_path=str(adapter))
    assert "is itself an adapter" in alarm(adapter, "adapter-base-unusable")
    edit(file, base_model_name_or_path="somebody/on-the-hub")
    assert not alarm(adapter)
