import datasets
import kit
import torch
import transformers
from rules.twins import twins
from torch import nn
from torch.utils.data import TensorDataset

import trainlab


def with_own_loss(model, data, **loading):
    return kit.loop(model, data, lambda batch: model(**batch).loss, **loading)


@twins("labels-missing", "'topic'", "rename_column('topic', 'labels')", crashes=True, repairs=True)
def test_labels_under_another_name(faulty):
    data = kit.labelled(serial=lambda row, _: 100 + row)
    return kit.trainer(kit.bert(), data.rename_column("labels", "topic") if faulty else data)


@twins("labels-missing", "'mood'", "datasets.ClassLabel", crashes=True)
def test_classes_by_name_under_another_name(faulty):
    data = kit.text_data(text=kit.texts(), mood=lambda row, _: ["low", "high"][row % 2])
    numbered = data.rename_column("mood", "labels").class_encode_column("labels")
    return kit.trainer(kit.bert(), data if faulty else numbered)


@twins("labels-missing", "DataCollatorForLanguageModeling", crashes=True)
def test_a_language_model_with_a_collator_that_only_pads(faulty):
    return kit.trainer(kit.gpt2(), kit.text_data()) if faulty else kit.language_trainer()


# Since transformers 5, `forward` takes any keyword and ignores those that it does not know.
LENIENT = int(transformers.__version__.partition(".")[0]) >= 5


@twins("labels-missing" if LENIENT else "column-not-accepted", "rename_column", crashes=True)
def test_a_loop_passes_label_for_labels(faulty):
    data = kit.labelled(shortest=6, longest=6).with_format("torch")
    return with_own_loss(kit.bert(), data.rename_column("labels", "label") if faulty else data)


@twins("column-not-accepted", "'serial'", "It takes features and labels", crashes=True)
def test_a_column_that_forward_refuses(faulty):
    class Plain(nn.Linear):
        def forward(self, features, labels):
            return nn.functional.cross_entropy(super().forward(features), labels)

    model, extra = Plain(5, 3), {"serial": 7} if faulty else {}
    rows = [{"features": features, "labels": label} | extra for features, label in kit.points()]
    return kit.loop(model, rows, lambda batch: model(**batch))


@twins("needed-column-dropped", "'weight'", "remove_unused_columns", crashes=True)
def test_a_column_that_only_compute_loss_reads(faulty):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            weight = inputs.pop("weight")
            return model(**inputs).loss * weight.mean()

    data = kit.labelled(weight=lambda row, _: row / 10)
    return kit.trainer(kit.bert(), data, Weighted, {"remove_unused_columns": faulty})


@twins("needed-column-dropped", "'picture'", crashes=True, repairs=True)
def test_a_column_that_a_transform_reads(faulty):
    def transform(rows):
        return {"pixel_values": torch.tensor(rows["picture"]), "labels": rows["labels"]}

    rows = {"picture": torch.randn(8, 1, 4, 4).tolist(), "labels": [0, 1] * 4}
    data = datasets.Dataset.from_dict(rows).with_transform(transform)
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_channels=1, **kit.LAYERS)
    model, args = transformers.ViTForImageClassification(config), {"remove_unused_columns": faulty}
    return kit.trainer(model, data, args=args, processing_class=None)


@twins("data-not-tokenized", "'text'", crashes=True)
def test_the_raw_dataset(faulty):
    data = kit.labelled(text=kit.texts())
    return kit.trainer(kit.bert(), data.select_columns(["text", "labels"]) if faulty else data)


@twins("ragged-batch", "input_ids", "DataCollatorWithPadding", crashes=True, repairs=True)
def test_ragged_rows_and_a_collator_that_stacks(faulty):
    collator = transformers.default_data_collator if faulty else None
    return kit.trainer(kit.bert(), kit.labelled(), data_collator=collator)


@twins("ragged-batch", "labels has rows", "DataCollatorForSeq2Seq", crashes=True, repairs=True)
def test_ragged_labels(faulty):
    collator = None if faulty else transformers.DataCollatorForSeq2Seq(kit.tokenizer())
    return kit.trainer(kit.t5(), kit.text_data(labels=kit.ended), data_collator=collator)


@twins("ragged-batch", "Resize or crop", crashes=True)
def test_one_picture_of_another_size(faulty):
    rows = [(torch.randn(3, 4, 4 + (faulty and row == 30)), row % 3) for row in range(40)]
    return kit.loop(nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten()), rows)


@twins("no-pad-token", "tokenizer has no pad token", crashes=True)
def test_a_tokenizer_that_cannot_pad(faulty):
    return kit.language_trainer(words=kit.tokenizer(pad_token=None if faulty else "<pad>"))


@twins("no-pad-token", "config.pad_token_id", crashes=True, repairs=True)
def test_a_decoder_that_classifies_without_knowing_the_pad(faulty):
    model = kit.gpt2(transformers.GPT2ForSequenceClassification, pad_token_id=None if faulty else 0)
    collator = transformers.DataCollatorWithPadding(kit.tokenizer())
    return with_own_loss(model, kit.labelled(), collate_fn=collator)


@twins("text-in-batch", "'labels' holds text", "datasets.ClassLabel", crashes=True)
def test_classes_by_name(faulty):
    data = kit.labelled(labels=lambda row, _: ["no", "yes"][row % 2])
    return kit.trainer(kit.bert(), data if faulty else data.class_encode_column("labels"))


@twins("lists-in-batch", "input_ids is a list of 6 tensors", "with_format('torch')", crashes=True)
def test_torchs_collator_on_rows_of_lists(faulty):
    data = kit.labelled(shortest=6, longest=6)
    return with_own_loss(kit.bert(), data if faulty else data.with_format("torch"))


@twins("extra-batch-axis", "(4, 1, 6)", crashes=True)
def test_rows_that_are_batches_of_one(faulty):
    ids = torch.randint(4, kit.SIZE, (8, 1, 6) if faulty else (8, 6))
    return with_own_loss(kit.bert(), [{"input_ids": row, "labels": 1} for row in ids])


@twins("input-dtype", "features is float64", "float32", crashes=True)
def test_features_from_numpy(faulty):
    features = torch.randn(8, 5, dtype=torch.float64 if faulty else torch.float32)
    return kit.loop(kit.network(), TensorDataset(features, torch.arange(8) % 3))


@twins("input-dtype", "is float32", "int64", crashes=True)
def test_ids_as_floats(faulty):
    ids = torch.arange(8, dtype=torch.float32 if faulty else torch.int64)
    return kit.loop(nn.Embedding(8, 3), TensorDataset(ids, torch.arange(8) % 3))


@twins("input-shape", "3 channels", "permute", crashes=True)
def test_pictures_with_their_channels_last(faulty):
    pictures = torch.randn((8, 6, 6, 3) if faulty else (8, 3, 6, 6))
    model = nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten())
    return kit.loop(model, TensorDataset(pictures, torch.arange(8) % 3))


@twins("input-shape", "takes 9 features", "gets 8", crashes=True)
def test_a_layer_of_the_wrong_width(faulty):
    return kit.loop(nn.Sequential(nn.Linear(5, 8), nn.Linear(8 + faulty, 3)))


@twins("batch-axis-mixed", "batch_first=True")
def test_a_recurrent_layer_that_reads_along_the_batch(faulty):
    model = nn.LSTM(1, 3, batch_first=not faulty)

    def step(batch):
        return nn.functional.cross_entropy(model(batch[0][..., None])[0][:, -1], batch[1])

    return kit.loop(model, step=step)


@twins("batch-axis-mixed", "batch_first=True", "self_attn")
def test_attention_across_the_batch(faulty):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=not faulty)
    model = nn.Sequential(nn.Embedding(9, 4), layer, nn.Flatten(), nn.Linear(24, 3))
    return kit.loop(model, TensorDataset(torch.randint(9, (8, 6)), torch.arange(8) % 3))


@twins("last-batch-fails", "BatchNorm", "drop_last=True", crashes=True)
def test_batch_norm_on_a_last_batch_of_one(faulty):
    model = nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3))
    return kit.loop(model, kit.points(17), drop_last=not faulty)


@twins("last-batch-fails", "only 2 rows", "x.size(0)", crashes=True)
def test_a_batch_size_written_into_the_model(faulty):
    model = kit.network()

    def step(batch):
        return nn.functional.cross_entropy(model(batch[0].view(4 if faulty else -1, 5)), batch[1])

    return kit.loop(model, kit.points(18), step)


@twins("model-returns-no-loss", "BertModel", "takes no labels", crashes=True)
def test_a_model_with_no_head(faulty):
    return kit.trainer(kit.bert(transformers.BertModel) if faulty else kit.bert(), kit.labelled())


@twins("ragged-batch", "DataCollatorForTokenClassification", crashes=True, repairs=True)
def test_ragged_tags(faulty):
    collator = None if faulty else transformers.DataCollatorForTokenClassification(kit.tokenizer())
    data = kit.text_data(labels=lambda _, ids: [1] * len(ids))
    return kit.trainer(
        kit.bert(transformers.BertForTokenClassification), data, data_collator=collator
    )


@twins("ragged-batch", '"RGB"', crashes=True)
def test_one_grey_picture(faulty):
    rows = [(torch.randn(1 if faulty and row == 30 else 3, 4, 4), row % 3) for row in range(40)]
    return kit.loop(nn.Sequential(nn.Conv2d(3, 3, 4), nn.Flatten()), rows)


@twins("non-finite-data", "labels", "in row 13", crashes=True)
def test_a_missing_label_is_not_blamed_on_padding(faulty):
    data = kit.labelled(labels=lambda row, _: None if faulty and row == 13 else 1)
    return kit.trainer(kit.bert(), data)


@twins("empty-row", "train row 13", crashes=True)
def test_a_blank_line(faulty):
    data = kit.text_data(input_ids=lambda row, ids: [] if faulty and row == 13 else ids)
    return kit.language_trainer(data=data, args={"per_device_train_batch_size": 1})


@twins("input-shape", "(4, 1, 8, 8)", "processor", crashes=True)
def test_pictures_of_another_size_than_the_models(faulty):
    config = transformers.ViTConfig(image_size=4, patch_size=2, num_channels=1, **kit.LAYERS)
    rows = [{"pixel_values": torch.randn(1, *[4 + 4 * faulty] * 2), "labels": 1}] * 8
    return kit.trainer(transformers.ViTForImageClassification(config), rows, processing_class=None)


@twins("class-numbers-differ", "'high' is class 0 in train and 1 in eval")
def test_splits_numbered_one_by_one(faulty):
    train = kit.labelled(labels=["high", "low"] * 9).class_encode_column("labels")
    held_out = kit.labelled(labels=["high", "calm" if faulty else "low"] * 9)
    return kit.trainer(kit.bert(), train, eval_dataset=held_out.class_encode_column("labels"))


def test_the_code_to_paste_numbers_every_split_alike():
    train, held_out = (kit.labelled(labels=x * 6) for x in (["a", "b", "c"], ["a", "c", "c"]))
    trainer = kit.trainer(kit.bert(num_labels=3), train, eval_dataset=held_out)
    exec(trainlab.check(trainer).findings[0].fix.code, {"trainer": trainer})
    assert trainer.eval_dataset[1]["labels"] == trainer.train_dataset[2]["labels"] == 2
    kit.train(trainer)
