"""A part that is meant to be pretrained, and is random."""

import tempfile

import kit
import torch
import transformers
from rules.twins import twins
from torch import nn

import trainlab

# Before version 5, a model keeps no sign of what from_pretrained gave it.
TELLS_HOW = int(transformers.__version__.partition(".")[0]) >= 5


def checkpoint():
    folder = tempfile.mkdtemp(prefix="encoder-")
    kit.bert(transformers.BertModel).save_pretrained(folder)
    return folder


@twins("pretrained-part-random", "Rename self.body to self.bert" if TELLS_HOW else "body has")
def test_a_backbone_under_another_attribute(faulty):
    attribute = "body" if faulty else "bert"

    class Classifier(transformers.BertPreTrainedModel):
        def __init__(self, config):
            super().__init__(config)
            self.add_module(attribute, transformers.BertModel(config))
            self.head = nn.Linear(config.hidden_size, 2)
            self.post_init()

        def forward(self, input_ids, attention_mask, labels):
            logits = self.head(getattr(self, attribute)(input_ids, attention_mask).pooler_output)
            return {"loss": nn.functional.cross_entropy(logits, labels), "logits": logits}

    return kit.trainer(Classifier.from_pretrained(checkpoint()), kit.labelled())


@twins("pretrained-part-random", "from_config", "from_pretrained(")
def test_a_classifier_built_from_a_config(faulty):
    folder, kind = checkpoint(), transformers.AutoModelForSequenceClassification
    config = transformers.AutoConfig.from_pretrained(folder)
    model = kind.from_config(config) if faulty else kind.from_pretrained(folder)
    return kit.trainer(model, kit.labelled())


@twins("pretrained-part-random", "initialised again" if TELLS_HOW else "bert has")
def test_an_initialiser_applied_to_the_whole_model(faulty):
    def initialise(layer):
        if isinstance(layer, nn.Linear):
            nn.init.xavier_uniform_(layer.weight)

    model = transformers.BertForSequenceClassification.from_pretrained(checkpoint())
    (model if faulty else model.classifier).apply(initialise)
    return kit.trainer(model, kit.labelled())


@twins("pretrained-part-random", "5 frozen layers", "strict=True")
def test_a_frozen_backbone_whose_keys_did_not_match(faulty):
    backbone = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), *(nn.Linear(32, 32) for _ in range(4)))
    prefix = "module." if faulty else ""
    trained = {prefix + key: torch.randn_like(x) / 4 for key, x in backbone.state_dict().items()}
    backbone.load_state_dict(trained, strict=False)
    return kit.loop(nn.Sequential(backbone.requires_grad_(False), nn.Linear(32, 3)))


def test_a_few_frozen_random_layers_are_a_suspicion():
    features = nn.Sequential(nn.Linear(5, 32), nn.ReLU(), nn.Linear(32, 32)).requires_grad_(False)
    (found,) = trainlab.check(**kit.loop(nn.Sequential(features, nn.Linear(32, 3)))).findings
    assert (found.code, found.severity) == ("pretrained-part-random", "note")
    assert "suspicion" in found.evidence


def test_pretraining_from_a_config_is_a_note():
    config = transformers.AutoConfig.from_pretrained(checkpoint())
    model = transformers.AutoModelForMaskedLM.from_config(config)
    report = trainlab.check(kit.language_trainer(model, mlm=True))
    assert kit.codes(report) == []
    assert "pretrained-part-random" in [finding.code for finding in report.findings]
