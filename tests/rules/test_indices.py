import datasets
import kit
import peft
import torch
import transformers
from rules.twins import twins
from sweep import zoo
from torch import nn
from torch.utils.data import TensorDataset


def with_one_row_of(length):
    return lambda row, ids: [9] * length if row == 13 else ids


@twins("sequence-too-long", "of 33 is longer than the 32 positions", "row 13", crashes=True)
def test_one_row_past_a_position_table(faulty):
    return kit.language_trainer(data=kit.text_data(input_ids=with_one_row_of(32 + faulty)))


@twins("sequence-too-long", "position_embeddings", "max_length=32", crashes=True)
def test_bert_fails_on_a_shape_and_not_an_index(faulty):
    return kit.trainer(kit.bert(), kit.labelled(input_ids=with_one_row_of(32 + faulty)))


@twins("sequence-too-long", "numbers positions from 1", "max_length=31", crashes=True)
def test_roberta_keeps_rows_for_padding(faulty):
    model = kit.bert(transformers.RobertaForSequenceClassification)
    return kit.trainer(model, kit.labelled(input_ids=with_one_row_of(31 + faulty)))


@twins("sequence-too-long", "decoder.embed_positions", "max_length=32", crashes=True)
def test_targets_past_the_decoders_positions(faulty):
    targets = with_one_row_of(32 + faulty)
    model, data = kit.bart(), kit.text_data(labels=lambda *row: kit.ended(0, targets(*row)))
    collator = transformers.DataCollatorForSeq2Seq(kit.tokenizer(), model)
    return kit.trainer(model, data, data_collator=collator)


@twins("sequence-too-long", "numbers positions from 8", "max_length=24", crashes=True)
def test_virtual_tokens_take_up_positions(faulty):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=8)
    data = kit.text_data(input_ids=with_one_row_of(24 + faulty))
    return kit.language_trainer(peft.get_peft_model(kit.gpt2(), config), data)


@twins("sequence-too-long", "waves", "of 13", crashes=True)
def test_a_sliced_table_of_sinusoids(faulty):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.words = nn.Embedding(kit.SIZE, 2)
            self.register_buffer("waves", torch.randn(1, 12, 2))

        def forward(self, ids):
            return (self.words(ids) + self.waves[:, : ids.size(1)]).mean(1)

    def collate(rows):
        ids = nn.utils.rnn.pad_sequence([torch.tensor(row["input_ids"]) for row in rows], True)
        return ids, torch.tensor([row["labels"] for row in rows])

    data = kit.labelled(input_ids=with_one_row_of(12 + faulty))
    return kit.loop(Reader(), data, collate_fn=collate)


@twins("negative-index", "input_ids holds -100", "share their tensor", crashes=True)
def test_masking_labels_that_are_the_inputs_themselves(faulty):
    def collate(rows):
        batch = kit.tokenizer().pad(rows, return_tensors="pt")
        batch["labels"] = batch["input_ids"] if faulty else batch["input_ids"].clone()
        batch["labels"][batch["attention_mask"] == 0] = -100
        return batch

    return kit.language_trainer(data_collator=collate)


@twins("index-out-of-range", "token_type_ids goes up to 1", "segments", crashes=True)
def test_two_segments_for_a_model_of_one(faulty):
    data = kit.labelled(token_type_ids=lambda row, ids: [0] * (len(ids) - 1) + [int(row == 9)])
    return kit.trainer(kit.bert(type_vocab_size=1 if faulty else 2), data)


@twins("index-out-of-range", "count from 1", crashes=True)
def test_ids_that_count_from_one(faulty):
    data = TensorDataset(torch.arange(40) + faulty, torch.arange(40) % 3)
    return kit.loop(nn.Embedding(40, 3), data)


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.town, self.weekday = nn.Embedding(500, 3), nn.Embedding(7, 3)

    def forward(self, table):
        return self.town(table[:, 0].long()) + self.weekday(table[:, 1].long())


def table_with_one_bad_weekday(faulty, dtype):
    table = torch.stack([torch.arange(400), torch.arange(400) % 7], dim=1).to(dtype)
    table[250, 1] = 6 + faulty
    return kit.loop(Tabular(), TensorDataset(table, torch.arange(400) % 3))


@twins("index-out-of-range", "[:, 1] goes up to 7, and weekday", "in row 250", crashes=True)
def test_one_column_of_a_table_of_categories(faulty):
    return table_with_one_bad_weekday(faulty, torch.int64)


@twins("index-out-of-range", "goes up to 7, and weekday", "in row 250", crashes=True)
def test_categories_stored_as_floats(faulty):
    return table_with_one_bad_weekday(faulty, torch.float32)


@twins("index-out-of-range", "goes up to 30", crashes=True)
def test_a_bag_of_embeddings_with_offsets(faulty):
    model = nn.EmbeddingBag(30, 2)
    rows = [
        (torch.tensor([3, 29 + faulty * (row == 77), 5][: 2 + row % 2]), 1) for row in range(99)
    ]

    def collate(rows):
        lengths = torch.tensor([0, *(len(ids) for ids, _ in rows[:-1])])
        return (
            torch.cat([x for x, _ in rows]),
            lengths.cumsum(0),
            torch.tensor([y for _, y in rows]),
        )

    def step(batch):
        return nn.functional.cross_entropy(model(*batch[:2]), batch[2])

    return kit.loop(model, rows, step, collate_fn=collate)


@twins("label-out-of-range", "label 2 is outside the 2 classes", "num_labels=3", crashes=True)
def test_more_classes_than_outputs(faulty):
    data = kit.labelled(60, labels=lambda row, _: 2 if row == 50 else row % 2)
    return kit.trainer(kit.bert(num_labels=3 - faulty), data)


@twins("label-out-of-range", "{'labels': label - 1}", crashes=True, repairs=True)
def test_stars_from_one_to_five(faulty):
    return kit.trainer(kit.bert(num_labels=5), kit.labelled(labels=lambda row, _: row % 5 + faulty))


@twins("label-out-of-range", "classes count from 0", "classes = classes - 1", crashes=True)
def test_labels_that_count_from_one(faulty):
    return kit.loop(kit.network(), TensorDataset(torch.randn(9, 5), torch.arange(9) % 3 + faulty))


@twins("label-out-of-range", "label -1", "in row 41", crashes=True, repairs=True)
def test_a_row_with_no_label(faulty):
    data = kit.labelled(60, labels=lambda row, _: -faulty if row == 41 else row % 2)
    return kit.trainer(kit.bert(), data)


@twins("label-out-of-range", "label 255", "ignore_index=255", crashes=True)
def test_a_segmentation_mask_with_a_void_class(faulty):
    model, masks = nn.Conv2d(1, 3, 1), torch.randint(3, (20, 4, 4))
    masks[17, 0, 0] = 255
    criterion = nn.CrossEntropyLoss(ignore_index=-100 if faulty else 255)
    data = TensorDataset(torch.randn(20, 1, 4, 4), masks)
    return kit.loop(model, data, lambda batch: criterion(model(batch[0]), batch[1]))


@twins("label-out-of-range", "lm_head", "label 14", crashes=True)
def test_letters_past_a_speech_models_alphabet(faulty):
    convolution = {"conv_dim": (8,), "conv_kernel": (4,), "conv_stride": (4,), "mask_time_prob": 0}
    config = transformers.Wav2Vec2Config(
        **kit.LAYERS | convolution, vocab_size=12 if faulty else 15, num_conv_pos_embeddings=2
    )
    rows = {"input_values": torch.randn(12, 80).tolist(), "labels": [[3, 4]] * 11 + [[3, 14]]}
    data = datasets.Dataset.from_dict(rows)
    return kit.trainer(transformers.Wav2Vec2ForCTC(config), data, processing_class=None)


@twins("sequence-too-long", "of 12 is longer than the 8", "labels", "in row 7", crashes=True)
def test_a_model_that_checks_the_length_itself(faulty):
    sizes = {"max_source_positions": 16, "num_mel_bins": 8, "max_target_positions": 8}
    lengths = [12 if faulty and row == 7 else 5 for row in range(9)]
    rows = [{"input_features": torch.randn(8, 32), "labels": torch.full([x], 9)} for x in lengths]
    model, args = zoo.model("SpeechSeq2Seq", "whisper", **sizes), {"per_device_train_batch_size": 1}
    return kit.trainer(model, rows, args=args, processing_class=None)
