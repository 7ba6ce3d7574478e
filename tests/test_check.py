"""What `check` takes, what it refuses, and what it returns."""

import itertools
import json
import subprocess
import sys

import datasets
import kit
import pytest
import torch
import transformers
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

import trainlab


def rows(bad):
    ids = torch.randint(4, kit.SIZE, (30, 6))
    ids[21, 2] = kit.SIZE if bad else 4
    return ids


class Indexed(torch.utils.data.Dataset):
    def __init__(self, ids):
        self.ids = ids

    def __len__(self):
        return len(self.ids)

    def __getitem__(self, row):
        return {"input_ids": self.ids[row]}


def arrow(ids):
    return datasets.Dataset.from_dict({"input_ids": ids.tolist()})


CONTAINERS = {
    "Dataset": arrow,
    "Dataset of tensors": lambda ids: arrow(ids).with_format("torch"),
    "Dataset with a transform": lambda ids: arrow(ids).with_transform(lambda rows: rows),
    "DatasetDict": lambda ids: datasets.DatasetDict(train=arrow(ids)),
    "IterableDataset": lambda ids: arrow(ids).to_iterable_dataset(),
    "torch Dataset": Indexed,
    "TensorDataset": torch.utils.data.TensorDataset,
    "DataLoader": lambda ids: DataLoader(Indexed(ids), 4, shuffle=True),
    "DataLoader with a sampler": lambda ids: DataLoader(
        Indexed(ids), batch_sampler=[range(at, 30, 5) for at in range(5)]
    ),
    "list of dicts": lambda ids: [{"input_ids": row.tolist()} for row in ids],
    "list of tuples": lambda ids: [(row, 0) for row in ids],
    "list of tensors": list,
    "list of batches of one": lambda ids: list(ids[:, None]),
    "tensor": lambda ids: ids,
}


@pytest.mark.parametrize("container", CONTAINERS.values(), ids=CONTAINERS)
def test_every_kind_of_data(container):
    assert kit.codes(trainlab.check(kit.gpt2(), container(rows(bad=False)))) == []
    (finding,) = kit.alarms(trainlab.check(kit.gpt2(), container(rows(bad=True))))
    assert finding.code == "token-id-out-of-range"
    assert "1 of 30 train rows, in row 21" in finding.evidence


def test_positional_objects_in_any_order_and_the_users_names():
    net, words, corpus = kit.gpt2(), kit.tokenizer(), arrow(rows(bad=True))
    words.add_tokens(["<new>"])
    for objects in itertools.permutations([net, words, corpus]):
        fix = trainlab.check(*objects).findings[0].fix
        assert fix.code == "net.resize_token_embeddings(len(words))"


def test_a_tokenizer_that_only_the_collator_holds():
    words = kit.tokenizer()
    words.add_special_tokens({"pad_token": "[FILL]"})
    trainer = kit.language_trainer(words=words, processing_class=None)
    assert "'[FILL]'" in trainlab.check(trainer).findings[0].message


def test_a_collate_fn_without_a_loader():
    collate = transformers.default_data_collator
    report = trainlab.check(kit.bert(), kit.labelled(), collate_fn=collate)
    assert kit.codes(report) == ["ragged-batch"]


@pytest.mark.parametrize(
    "alone", [kit.gpt2, kit.tokenizer, kit.text_data, lambda: kit.loop(kit.network())["optimizer"]]
)
def test_any_one_object_is_enough(alone):
    report = trainlab.check(alone())
    assert kit.codes(report) == []
    assert "dry run" in str(report) or "no data" in str(report)


def test_what_unknown_batching_leaves_out_is_said():
    skipped = dict(each[:2] for each in trainlab.check(kit.gpt2(), kit.text_data()).skipped)
    assert "batching is unknown" in skipped["collation"]
    assert "no loss" in skipped["loss and gradients"]


@pytest.mark.parametrize(
    ("objects", "keywords", "error", "phrase"),
    [
        ((), {}, TypeError, "nothing to check"),
        ((3,), {}, TypeError, "cannot tell what this int is for"),
        ((), {"model": "gpt2"}, TypeError, "model must be a torch.nn.Module, not str"),
        ((), {"model": nn.Linear}, TypeError, "not the class Linear"),
        ((), {"trainer": nn.ReLU()}, TypeError, "trainer must be a transformers.Trainer"),
        ((), {"data": {"input_ids": [[1]]}}, TypeError, "Dataset.from_dict"),
        ((), {"step": 1}, TypeError, "step must be a function"),
        ((nn.ReLU(), nn.ReLU()), {}, TypeError, "more than one model"),
        ((), {"modle": None}, TypeError, "no keyword 'modle'"),
        ((nn.ReLU(), []), {}, ValueError, "data is empty"),
        ((nn.ReLU(),), {"ignore": "gpu-idel"}, ValueError, "Did you mean 'gpu-idle'"),
        ((nn.ReLU(),), {"scan_seconds": -1}, ValueError, "zero or more"),
        ((), {"run_dir": "no/such/folder"}, FileNotFoundError, "no/such/folder"),
    ],
)
@pytest.mark.parametrize("function", ["check", "lab"])
def test_bad_input_is_named(function, objects, keywords, error, phrase):
    if function == "lab" and not (objects or keywords):
        return  # it offers the notebook's variables
    with pytest.raises(error, match=phrase):
        getattr(trainlab, function)(*objects, **keywords)


def test_an_empty_dataset_in_a_trainer():
    with pytest.raises(ValueError, match=r"trainer\.train_dataset is empty"):
        trainlab.check(kit.language_trainer(data=kit.text_data().filter(lambda row: False)))


def test_a_cut_off_trainer_state(tmp_path):
    (tmp_path / "trainer_state.json").write_text('{"global_step": 4, "log_history": [{"lo')
    with pytest.raises(ValueError, match=r"trainer_state\.json"):
        trainlab.check(tmp_path)


def test_an_endless_stream_is_read_as_far_as_the_budget_allows():
    class Endless(IterableDataset):
        def __iter__(self):
            return ({"input_ids": [4, 5, kit.SIZE * (row == 9999)]} for row in itertools.count())

    report = trainlab.check(kit.gpt2(), Endless(), scan_seconds=0)
    assert "1 of the first 10,000 train rows, in row 9,999" in report.findings[0].evidence
    assert "10,000 rows of a stream were read; raise scan_seconds" in str(report)


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: map(dict, rows)])
def test_a_one_shot_generator_is_not_consumed(wrap):
    generator = ({"input_ids": [4, 5, 6]} for _ in range(5))
    assert "one-shot" in str(trainlab.check(kit.gpt2(), wrap(generator)))
    assert len(list(generator)) == 5


def test_a_row_that_cannot_be_read():
    class Holed(Indexed):
        def __getitem__(self, row):
            return super().__getitem__(row) if row != 17 else {}["picture"]

    (finding,) = kit.alarms(trainlab.check(kit.gpt2(), DataLoader(Holed(rows(False)), 4)))
    assert finding.message == "reading rows raises KeyError: 'picture'"
    assert '{}["picture"]' in finding.location


def test_a_probe_that_runs_out_of_memory_is_skipped_and_not_blamed():
    report = trainlab.check(**kit.loop(kit.network(), step=lambda batch: torch.empty(2**50)))
    assert report.ok
    assert "ran out of memory" in str(report)


def test_a_fault_in_one_check_spares_the_others():
    model = kit.bert()
    model.peft_config = {"broken": None}
    report = trainlab.check(model, kit.labelled(labels=lambda row, _: 5))
    (fault,) = (skipped for skipped in report.skipped if skipped.traceback)
    assert "a fault in trainlab: AttributeError" in fault.reason
    assert [finding.code for finding in report.findings] == ["label-out-of-range"]


@pytest.fixture
def faulty():
    return kit.trainer(kit.bert(), kit.labelled(labels=lambda row, _: row % 3))


def test_the_report(faulty):
    faulty.args.learning_rate = 0
    report = trainlab.check(faulty)
    error, warning = report.findings
    assert (error.severity, warning.severity, report.ok) == ("error", "warning", False)
    assert str(error) in str(report)
    assert error.fix.code.removeprefix("# ") in str(error)
    plain = json.loads(json.dumps(report.to_dict()))
    assert (plain["format_version"], plain["ok"]) == (1, False)
    assert plain["findings"][0]["message"] == error.message
    with pytest.raises(RuntimeError, match="label-out-of-range"):
        report.raise_for_errors()


def test_ignore(faulty):
    report = trainlab.check(faulty, ignore=["label-out-of-range"])
    assert report.findings == []
    report.raise_for_errors()


def test_a_fix_that_is_only_code_says_so(faulty):
    fix = trainlab.check(faulty).findings[0].fix
    with pytest.raises(RuntimeError, match="your own code"):
        fix.apply()
    with pytest.raises(RuntimeError, match="nothing to undo"):
        fix.undo()


def test_importing_trainlab_does_not_import_torch():
    program = "import sys, trainlab; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)
