import kit
import peft
import pytest
import torch
import transformers
from rules.twins import twins
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import trainlab


class Stack(nn.Module):
    def __init__(self, container):
        super().__init__()
        self.blocks = container([nn.Linear(5, 5), nn.Linear(5, 5)])
        self.head = nn.Linear(5, 3)

    def forward(self, features):
        for block in self.blocks:
            features = block(features)
        return self.head(features)


def between_layers(change, model=None):
    model = model or kit.network()

    def step(batch):
        return functional.cross_entropy(model[2](change(model[:2](batch[0]))), batch[1])

    return kit.loop(model, step=step)


@twins("unregistered-layers", "blocks is a plain list", "nn.ModuleList", repairs=True)
def test_layers_in_a_list(faulty):
    return kit.loop(Stack(list if faulty else nn.ModuleList))


@twins("unregistered-layers", "gain", "nn.Parameter(tensor.to(", gpus=1)
def test_a_parameter_that_is_moved_as_it_is_made(faulty):
    model = kit.network().cuda()
    ones = torch.ones(3)
    model.gain = nn.Parameter(ones).cuda() if faulty else nn.Parameter(ones.cuda())

    def step(batch):
        return functional.cross_entropy(model(batch[0].cuda()) * model.gain, batch[1].cuda())

    return kit.loop(model, step=step)


@twins("layer-made-in-forward", "Linear", "__init__")
def test_a_layer_made_in_every_call(faulty):
    class Forgetful(nn.Linear):
        def forward(self, features):
            head = nn.Linear(8, 3) if faulty else self.head
            return head(super().forward(features))

    model = Forgetful(5, 8)
    model.head = None if faulty else nn.Linear(8, 3)
    return kit.loop(model)


@twins("nothing-trainable", "all 75 parameters are frozen", crashes=True)
def test_everything_is_frozen(faulty):
    model = kit.network().requires_grad_(False)
    model[2].requires_grad_(not faulty)
    return kit.loop(model)


@twins("nothing-trainable", "is_trainable=True", crashes=True, repairs=True)
def test_an_adapter_loaded_for_inference(faulty):
    config = peft.LoraConfig(fan_in_fan_out=True, inference_mode=faulty, task_type="CAUSAL_LM")
    return kit.language_trainer(peft.get_peft_model(kit.gpt2(), config))


@twins("graph-cut", "argmax", crashes=True)
def test_a_loss_on_the_predicted_class(faulty):
    model = kit.network()

    def step(batch):
        logits = model(batch[0])
        guess = logits.argmax(-1).float() if faulty else logits[:, 0]
        return functional.mse_loss(guess, batch[1].float())

    return kit.loop(model, step=step)


@twins("graph-cut", "no gradient reaches layer 0", ".numpy()")
def test_a_trip_through_numpy(faulty):
    return between_layers(lambda x: torch.from_numpy(x.detach().numpy()) if faulty else x)


@twins("graph-cut", "no gradient reaches layer 0", ".detach()")
def test_a_detached_encoder_that_is_meant_to_train(faulty):
    model = kit.network()
    model[0].requires_grad_(faulty)
    return between_layers(lambda x: x.detach(), model)


@twins("graph-cut", "no gradient reaches layer 0", "under no_grad")
def test_an_encoder_left_under_no_grad(faulty):
    model = kit.network()
    model[0].requires_grad_(faulty)

    def step(batch):
        with torch.no_grad():
            features = model[:2](batch[0])
        return functional.cross_entropy(model[2](features), batch[1])

    return kit.loop(model, step=step)


def test_a_teacher_within_the_model_only_makes_targets():
    model = nn.ModuleDict({"teacher": kit.network(), "student": kit.network()})

    def step(batch):
        with torch.no_grad():
            taught = model.teacher(batch[0])
        return functional.mse_loss(model.student(batch[0]), taught)

    assert kit.codes(trainlab.check(**kit.loop(model, step=step))) == []


def test_detaching_a_copy_cuts_nothing():
    report = trainlab.check(**between_layers(lambda x: x - x.detach().mean()))
    assert kit.codes(report) == []


@twins("zero-gradient", "exactly zero")
def test_a_last_relu_that_is_dead(faulty):
    model = nn.Sequential(nn.Linear(5, 3), nn.ReLU())
    nn.init.constant_(model[0].bias, -50 if faulty else 1)
    return kit.loop(model)


@twins("graph-reused", "state", ".detach()", crashes=True)
def test_a_recurrent_state_carried_between_steps(faulty):
    class Remembering(nn.RNNCell):
        state = None

        def forward(self, features):
            state = super().forward(features, self.state)
            self.state = state if faulty else state.detach()
            return state

    return kit.loop(Remembering(5, 3))


@twins("loss-not-scalar", "(4,)", crashes=True)
def test_a_loss_that_is_not_reduced(faulty):
    model, loss = kit.network(), nn.CrossEntropyLoss(reduction="none" if faulty else "sum")
    return kit.loop(model, step=lambda batch: loss(model(batch[0]), batch[1]))


@twins("optimizer-misses-parameters", "does not hold layer 2", "no longer has", repairs=True)
def test_a_head_replaced_after_the_optimizer_was_made(faulty):
    objects = kit.loop(model := kit.network())
    model[2] = nn.Linear(8, 3)
    return objects if faulty else kit.loop(model)


@twins("optimizer-misses-parameters", "another model", repairs=True)
def test_the_optimizer_of_the_model_before(faulty):
    objects = kit.loop(kit.network())
    return objects | {"optimizer": kit.loop(kit.network())["optimizer"]} if faulty else objects


@twins("optimizer-misses-parameters", "bert", "freeze them")
def test_a_trainer_whose_optimizer_has_the_head_alone(faulty):
    model = kit.bert()
    model.bert.requires_grad_(faulty)
    optimizer = torch.optim.AdamW(model.classifier.parameters())
    return kit.trainer(model, kit.labelled(), optimizers=(optimizer, None))


@twins("non-finite-data", "in row 333")
def test_one_missing_value(faulty):
    features = torch.randn(400, 5)
    features[333, 2] = torch.nan if faulty else 0
    return kit.loop(kit.network(), TensorDataset(features, torch.arange(400) % 3))


@twins("non-finite-loss", "It begins at log")
def test_the_logarithm_of_a_negative_number(faulty):
    return between_layers(lambda x: (x - 0.1 if faulty else x + 0.1).log())


@twins("non-finite-gradient", "slope is infinite")
def test_the_root_of_zero(faulty):
    return between_layers(lambda x: ((x - x.detach()) ** 2 + (0 if faulty else 1)).sqrt())


@twins("half-precision-weights", "float16", "Adam", repairs=True)
def test_adam_on_float16_weights(faulty):
    model = kit.gpt2().to(torch.float16 if faulty else torch.bfloat16)
    return kit.language_trainer(model)


@twins("learning-rate", "200000", "minus sign")
def test_an_exponent_without_its_sign(faulty):
    return kit.language_trainer(args={"learning_rate": 2e5 if faulty else 2e-5})


@twins("warmup-outlasts-run", "500 steps", "5 steps")
def test_a_warmup_copied_from_a_longer_run(faulty):
    return kit.language_trainer(args={"warmup_steps": 500 if faulty else 2})


@twins("step-failed", "ZeroDivisionError", "1 / len", crashes=True)
def test_a_failure_that_no_rule_knows(faulty):
    class Odd(transformers.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss * 1 / len("" if faulty else "x") ** -1

    return kit.trainer(kit.bert(), kit.labelled(), Odd)


@twins("changed-in-place", "result of sigmoid", "hidden += 1", crashes=True)
def test_adding_in_place_to_what_the_gradient_needs(faulty):
    def change(features):
        hidden = features.sigmoid() if faulty else features.sigmoid().clone()
        hidden += 1
        return hidden

    return between_layers(change)


@twins("graph-cut", "gradient checkpointing", "enable_input_require_grads")
def test_checkpointed_blocks_above_a_frozen_table(faulty):
    model = kit.bert()
    model.bert.embeddings.requires_grad_(False)
    model.gradient_checkpointing_enable({"use_reentrant": faulty})
    if hasattr(model, "_require_grads_hook"):  # which newer versions of transformers add
        model.disable_input_require_grads()
    return kit.trainer(model, kit.labelled())


@twins("head-frozen", "classifier", "modules_to_save")
def test_an_adapter_with_no_task(faulty):
    config = peft.LoraConfig(task_type=None if faulty else "SEQ_CLS")
    model = peft.get_peft_model(kit.bert(), config)
    collator = transformers.DataCollatorWithPadding(kit.tokenizer())
    return kit.loop(model, kit.labelled(), lambda batch: model(**batch).loss, collate_fn=collator)


@pytest.mark.parametrize(
    ("order", "found"),
    [
        ("zero_grad backward step", []),
        ("backward step zero_grad", []),
        ("backward zero_grad step", ["step-without-gradients"]),
        ("zero_grad step backward", ["step-without-gradients"]),
        ("backward step", ["gradients-never-cleared"]),
    ],
)
def test_the_order_of_a_whole_step(order, found):
    objects = kit.loop(kit.network())
    loss_of, optimizer = objects["step"], objects["optimizer"]

    def step(batch):
        loss = loss_of(batch)
        for call in order.split():
            getattr(loss if call == "backward" else optimizer, call)()
        return loss

    assert kit.codes(trainlab.check(**objects | {"step": step})) == found
