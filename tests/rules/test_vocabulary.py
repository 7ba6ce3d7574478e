import kit
import peft
import pytest
import torch
import transformers
from rules.twins import twins
from torch import nn

import trainlab


def with_added_pad(model, resize):
    words = kit.tokenizer()
    words.add_special_tokens({"pad_token": "[FILL]"})
    if resize:
        model.resize_token_embeddings(len(words))
    return kit.language_trainer(model, words=words)


@twins(
    "token-id-out-of-range",
    "token id 49 '[FILL]' has no row in transformer.wte (49 rows)",
    "resize_token_embeddings(len(",
    crashes=True,
    repairs=True,
)
def test_a_pad_token_that_only_the_collator_adds(faulty):
    return with_added_pad(kit.gpt2(), resize=not faulty)


@twins("token-id-out-of-range", "'<new>'", "1 of 300 eval rows, in row 217", repairs=True)
def test_a_token_in_one_eval_row(faulty):
    words, model = kit.tokenizer(), kit.bert()
    words.add_tokens(["<new>"])
    if not faulty:
        model.resize_token_embeddings(len(words))
    held_out = kit.labelled(300, input_ids=lambda row, ids: ids + [kit.SIZE] * (row == 217))
    return kit.trainer(model, kit.labelled(), eval_dataset=held_out, processing_class=words)


@twins("token-id-out-of-range", "'<new>'", "in row 11", crashes=True, repairs=True)
def test_a_token_that_only_the_targets_hold(faulty):
    words, model = kit.tokenizer(), kit.t5()
    words.add_tokens(["<new>"])
    if not faulty:
        model.resize_token_embeddings(len(words))
    data = kit.text_data(labels=lambda row, ids: [*ids[:3], kit.SIZE if row == 11 else 9, kit.EOS])
    collator = transformers.DataCollatorForSeq2Seq(words, model)
    return kit.trainer(model, data, data_collator=collator, processing_class=words)


@twins("token-id-out-of-range", "'[FILL]'", crashes=True, repairs=True)
def test_a_table_under_an_adapter(faulty):
    trainer = with_added_pad(kit.gpt2(), resize=not faulty)
    config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True)
    return kit.language_trainer(
        peft.get_peft_model(trainer.model, config), words=trainer.processing_class
    )


@twins("token-id-out-of-range", "in words (45 rows)", "nn.Embedding(", crashes=True)
def test_a_table_in_the_users_own_model(faulty):
    model = nn.ModuleDict({"words": nn.Embedding(45 if faulty else kit.SIZE, 2)})

    def step(batch):
        return nn.functional.cross_entropy(model.words(batch["input_ids"]).mean(1), batch["labels"])

    collator = transformers.DataCollatorWithPadding(kit.tokenizer())
    return kit.loop(model, kit.labelled(), step, collate_fn=collator)


@twins("tokenizer-mismatch", "does not match the model", "'their/model'", crashes=True)
def test_another_models_tokenizer(faulty):
    model = kit.bert(vocab_size=30 if faulty else kit.SIZE, name_or_path="their/model")
    return kit.trainer(model, kit.labelled())


@twins("tokenizer-mismatch", "seems to belong to another model")
def test_another_models_tokenizer_whose_ids_all_fit(faulty):
    model = kit.bert(vocab_size=1000 if faulty else 64, name_or_path="their/model")
    words = kit.tokenizer(name_or_path="my/tokenizer")
    return kit.trainer(model, kit.labelled(), processing_class=words)


@twins("tokens-without-rows", "'<new>'", "at random", repairs=True)
def test_a_masking_collator_draws_from_the_whole_tokenizer(faulty):
    words = kit.tokenizer(kit.VOCABULARY + [f"rare{i}" for i in range(2000)])
    model = kit.bert(transformers.BertForMaskedLM, vocab_size=len(words))
    words.add_tokens(["<new>"])
    if not faulty:
        model.resize_token_embeddings(len(words))
    return kit.language_trainer(model, kit.text_data(shortest=20, longest=30), words, mlm=True)


def test_a_token_that_no_row_uses_is_only_noted():
    words = kit.tokenizer()
    words.add_tokens(["<new>"])
    report = trainlab.check(kit.language_trainer(words=words))
    assert [(x.code, x.severity) for x in report.findings] == [("tokens-without-rows", "note")]


@twins("output-size-mismatch", "has 52 rows", crashes=True, repairs=True)
def test_resizing_the_backbone_alone(faulty):
    model = kit.bert(transformers.BertForMaskedLM)
    (model.bert if faulty else model).resize_token_embeddings(kit.SIZE + 3)
    return kit.language_trainer(model, kit.text_data(shortest=20, longest=30), mlm=True)


@twins("new-token-rows-frozen", "'<turn>'", "trainable_token_indices=[49]")
def test_an_adapter_leaves_new_rows_frozen(faulty):
    words, model = kit.tokenizer(), kit.gpt2()
    words.add_tokens(["<turn>"])
    model.resize_token_embeddings(len(words))
    rows = None if faulty else [kit.SIZE]
    config = peft.LoraConfig(fan_in_fan_out=True, trainable_token_indices=rows)
    data = kit.text_data(input_ids=lambda _, ids: [kit.SIZE, *ids])
    return kit.language_trainer(peft.get_peft_model(model, config), data, words)


@pytest.mark.parametrize("tied", [True, False])
def test_growing_keeps_ties_config_and_optimizer_in_step(tied):
    trainer = kit.language_trainer(kit.gpt2(tie_word_embeddings=tied))
    trainer.train()
    model, old_rows = trainer.model, trainer.model.transformer.wte.weight.detach().clone()
    trainer.processing_class.add_special_tokens({"pad_token": "[FILL]"})

    trainlab.check(trainer).findings[0].fix.apply()

    table, head = model.transformer.wte.weight, model.lm_head.weight
    held = {id(x) for group in trainer.optimizer.param_groups for x in group["params"]}
    assert (head is table) == tied
    assert len(table) == len(head) == model.config.vocab_size == kit.SIZE + 1
    assert torch.equal(table[: kit.SIZE], old_rows)
    assert held == set(map(id, model.parameters()))
    trainer.train()


@twins("token-id-out-of-range", "token id 99", "decoder_start_token_id", crashes=True)
def test_a_start_token_from_another_vocabulary(faulty):
    model, collator = kit.t5(), transformers.DataCollatorForSeq2Seq(kit.tokenizer())
    model.config.decoder_start_token_id = 99 if faulty else kit.PAD
    return kit.trainer(model, kit.text_data(labels=kit.ended), data_collator=collator)


def test_a_table_grown_after_training_began():
    trainer = kit.language_trainer()
    trainer.train()
    assert kit.codes(trainlab.check(trainer)) == []
    trainer.model.resize_token_embeddings(kit.SIZE + 1)
    (finding,) = kit.alarms(trainlab.check(trainer))
    assert finding.code == "optimizer-state-outgrown"
    finding.fix.apply()
    assert kit.codes(trainlab.check(trainer)) == []
    trainer.train()


def test_the_code_to_paste_also_serves_a_trainer_that_has_trained():
    trainer = kit.language_trainer()
    trainer.train()
    trainer.processing_class.add_special_tokens({"pad_token": "[FILL]"})
    exec(trainlab.check(trainer).findings[0].fix.code)
    assert kit.codes(trainlab.check(trainer)) == []
    trainer.train()


def test_an_id_that_only_the_collator_adds_is_in_the_histogram():
    diagnosis = trainlab.lab(with_added_pad(kit.gpt2(), resize=False))._screen.session.diagnosis
    use = next(use for use in diagnosis.facts.tables if use.bad)
    assert use.offenders is None
    assert diagnosis.histogram(use).near_edge[kit.SIZE] > 0
