"""The Data view's figures, its slider and its rows."""

import chat_kit
import kit
import torch
from torch.utils.data import DataLoader, Subset
from widgets.driver import Driver

import trainlab


def opened(*objects, **keywords):
    return Driver.of(trainlab.lab(*objects, view="Data", **keywords))


def test_text_in_both_splits():
    whole = kit.labelled(60)
    train, held = whole.select(range(40)), whole.select(range(30, 60))
    user = opened(kit.trainer(kit.bert(), train, eval_dataset=held))
    assert "also trained on ▲ 10 rows, 33%" in user.text
    assert "class 1 20 · 50% 15 · 50%" in user.text
    assert user.text.count(kit.texts(60)[30]) == 2
    user.press("Next")
    assert user.text.count(kit.texts(60)[39]) == 2

    user.set("length limit", 6)
    lengths = [len(ids) for ids in train["input_ids"]]
    lost = sum(max(0, length - 6) for length in lengths) / sum(lengths)
    cut = sum(length > 6 for length in lengths)
    assert f"would cut {cut} of 40 train rows ({lost:.0%} of the tokens)" in user.text

    user.set("rows", "train: the longest first")
    assert kit.texts(60)[lengths.index(max(lengths))] in user.text


def test_a_table_shows_its_values():
    data = kit.points(40)
    user = opened(**kit.loop(kit.network(), data), eval_data=DataLoader(Subset(data, [1, 2]), 2))
    user.set("rows", "train: class 2")
    assert f"{float(data[5][0][0]):.4g}, " in user.text
    assert f"{float(torch.min(data.tensors[0])):.4g} to" in user.text


def test_it_says_what_to_pass():
    assert "Pass trainer=" in opened(kit.network()).text


def test_a_conversation_as_trained_and_as_served():
    words = chat_kit.tokenizer()
    rows = [dict(words.apply_chat_template(x, return_dict=True)) for x in chat_kit.conversations()]
    user = opened(kit.language_trainer(chat_kit.llama(words), rows, words))
    assert "Row 0 of train, as trained and as served ✔ the same tokens" in user.text
    user.set("example", 2)
    assert "Row 1 of train, as trained" in user.text
