"""Healthy ways to train that a careless sandbox would itself break, and then blame."""

import copy
import functools
import itertools
import subprocess
import sys

import kit
import pytest
import torch
import transformers
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import Dataset, IterableDataset, get_worker_info

import trainlab

SET_UPS = []


def healthy(build):
    SET_UPS.append(build)
    return build


def whole_step(update):
    """`update(model, optimizer, loss_of)` is a step that makes its own update."""

    def build():
        objects = kit.loop(kit.network())
        model, optimizer = objects["model"], objects["optimizer"]

        def step(batch):
            return update(
                model, optimizer, lambda net=model: cross_entropy(net(batch[0]), batch[1])
            )

        return objects | {"step": step}

    build.__name__ = update.__name__
    return healthy(build)


@whole_step
def a_weight_used_after_backward(model, optimizer, loss_of):
    optimizer.zero_grad()
    (loss := loss_of()).backward()
    optimizer.step()
    loss_of().item()
    return loss * 2


def step_with_closure(optimizer, loss_of):
    def closure():
        optimizer.zero_grad()
        (loss := loss_of()).backward()
        return loss

    return optimizer.step(closure)


@whole_step
def a_closure(_, optimizer, loss_of):
    return step_with_closure(optimizer, loss_of)


@whole_step
def lbfgs(model, _, loss_of):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3, line_search_fn="strong_wolfe")
    return step_with_closure(optimizer, loss_of)


@whole_step
def autograd_grad(model, optimizer, loss_of):
    weights, loss = list(model.parameters()), loss_of()
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.grad = gradient
    optimizer.step()
    return loss


@whole_step
def autograd_grad_on_a_retained_graph(model, optimizer, loss_of):
    weights, loss = list(model.parameters()), loss_of()
    gradients = torch.autograd.grad(loss, weights, retain_graph=True)
    with torch.no_grad():
        for weight, gradient in zip(weights, gradients, strict=True):
            weight -= 0.1 * gradient
    optimizer.zero_grad()
    loss_of().backward()
    return loss


@whole_step
def a_gradient_penalty(model, _, loss_of):
    loss = loss_of()
    gradients = torch.autograd.grad(loss, list(model.parameters()), create_graph=True)
    return loss + sum(gradient.square().sum() for gradient in gradients)


@whole_step
def functional_gradients(model, optimizer, loss_of):
    def loss_at(weights):
        return loss_of(lambda x: torch.func.functional_call(model, weights, x))

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    gradients, loss = torch.func.grad_and_value(loss_at)(weights)
    for name, weight in model.named_parameters():
        weight.grad = gradients[name]
    optimizer.step()
    return loss


@whole_step
def sharpness_aware_steps(model, optimizer, loss_of):
    loss_of().backward()
    with torch.no_grad():
        moves = [weight.add_(0.01 * weight.grad).grad.clone() for weight in model.parameters()]
    optimizer.zero_grad()
    (loss := loss_of()).backward()
    with torch.no_grad():
        for weight, move in zip(model.parameters(), moves, strict=True):
            weight.sub_(0.01 * move)
    optimizer.step()
    assert all(optimizer.state[weight]["exp_avg"].any() for weight in model.parameters())
    optimizer.zero_grad()
    return loss


@whole_step
def reptile(model, _, loss_of):
    fast = kit.network()
    fast.load_state_dict(model.state_dict())
    (loss := loss_of(fast)).backward()
    torch.optim.SGD(fast.parameters(), 0.1).step()
    for slow, learnt in zip(model.parameters(), fast.parameters(), strict=True):
        slow.data.lerp_(learnt.data, 0.5)
    return loss.detach()


@whole_step
def reptile_through_the_optimizer(model, optimizer, loss_of):
    fast = copy.deepcopy(model)
    (loss := loss_of(fast)).backward()
    torch.optim.SGD(fast.parameters(), 0.1).step()
    for slow, learnt in zip(model.parameters(), fast.parameters(), strict=True):
        slow.grad = slow.data - learnt.data
    optimizer.step()
    optimizer.zero_grad()
    return loss


@healthy
def an_optimizer_that_steps_inside_backward():
    objects = kit.loop(kit.network())
    for weight in objects["model"].parameters():
        adam = torch.optim.Adam([weight])
        weight.register_post_accumulate_grad_hook(lambda _, x=adam: x.step() or x.zero_grad())
    return objects | {"optimizer": None}


@healthy
def act_norm():
    class ActNorm(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale, self.ready = nn.Parameter(torch.zeros(5)), False

        def forward(self, features):
            if not self.ready:
                self.scale.data.copy_(features.std(0))
                self.ready = True
            return features / self.scale

    return kit.loop(nn.Sequential(ActNorm(), kit.network()))


@healthy
def a_head_outside_a_model_that_runs_without_gradients():
    model, head = kit.network(), nn.Linear(3, 3)

    def step(batch):
        with torch.no_grad():
            features = model(batch[0])
        return cross_entropy(head(features), batch[1])

    return kit.loop(model, step=step) | {"optimizer": torch.optim.Adam(head.parameters())}


@healthy
def a_lazy_model():
    return kit.loop(nn.Sequential(nn.LazyLinear(8), nn.LazyBatchNorm1d(), nn.LazyLinear(3)))


@healthy
def a_scripted_model():
    return kit.loop(torch.jit.script(nn.Sequential(nn.BatchNorm1d(5), kit.network())))


@healthy
def a_traced_model_with_no_step():
    return kit.loop(torch.jit.trace(kit.network(), torch.ones(1, 5))) | {"step": None}


@healthy
def sparse_gradients():
    model = nn.Embedding(16, 3, sparse=True)
    objects = kit.loop(model, [(row, row % 3) for row in range(16)])
    optimizer = torch.optim.SparseAdam(model.parameters())

    def step(batch):
        optimizer.zero_grad()
        (loss := objects["step"](batch)).backward()
        optimizer.step()
        return loss

    return objects | {"optimizer": optimizer, "step": step}


@healthy
def a_stream_that_is_split_among_workers():
    class Sharded(IterableDataset):
        def __iter__(self):
            worker = get_worker_info()
            return ((torch.ones(5), row % 3) for row in range(worker.id, 16, worker.num_workers))

    return kit.loop(kit.network(), Sharded(), num_workers=2)


@healthy
def a_dataset_that_each_worker_opens():
    class Unopened(Dataset):
        def __len__(self):
            return 16

        def __getitem__(self, row):
            return self.rows[row]

    def open_it(_):
        get_worker_info().dataset.rows = kit.points()

    return kit.loop(kit.network(), Unopened(), num_workers=2, worker_init_fn=open_it)


@healthy
def a_callback_that_unfreezes():
    class Thaw(transformers.TrainerCallback):
        def on_train_begin(self, args, state, control, model, train_dataloader, **_):
            model.requires_grad_(len(train_dataloader) == state.max_steps)

    model = kit.bert().requires_grad_(False)
    return {"trainer": kit.trainer(model, kit.labelled(), callbacks=[Thaw()])}


@healthy
def a_trainer_that_reads_its_state_and_optimizer():
    class Annealing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            share = (1 + self.state.global_step + self.state.epoch) / self.state.max_steps
            rates = self.optimizer.param_groups[0]["lr"] + self.lr_scheduler.get_last_lr()[0]
            outputs = model(**inputs)
            loss = outputs.loss * (share + rates)
            return (loss, outputs) if return_outputs else loss

    data = kit.labelled()
    return {"trainer": kit.trainer(kit.bert(), data, Annealing, eval_dataset=data)}


@healthy
def a_trainer_that_uses_its_accelerator_and_looks_up_a_callback():
    class Twice(transformers.Trainer):
        def training_step(self, model, inputs, *_):
            assert self.accelerator.gradient_state.sync_gradients
            assert self.callback_handler.callbacks
            loss = self.compute_loss(model, self._prepare_inputs(inputs))
            self.accelerator.backward(loss, retain_graph=True)
            self.accelerator.backward(loss)
            return loss.detach()

    return {"trainer": kit.trainer(kit.bert(), kit.labelled(), Twice)}


@healthy
def a_callback_that_runs_a_program():
    class Commit(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            subprocess.run([sys.executable, "--version"], check=True)

    return {"trainer": kit.trainer(kit.bert(), kit.labelled(), callbacks=[Commit()])}


@healthy
def a_model_from_a_cached_function():
    get_model = functools.cache(kit.network)
    return kit.loop(get_model(), step=lambda batch: cross_entropy(get_model()(batch[0]), batch[1]))


@whole_step
def a_teacher_that_is_built_in_the_step(_, __, loss_of):
    with torch.no_grad():
        teacher = nn.Embedding(3, 3, padding_idx=0)(torch.tensor(1))
    nn.Embedding(3, 3, padding_idx=0)
    return loss_of() * teacher.abs().mean()


@healthy
def the_state_of_a_large_optimizer():
    objects = kit.loop(
        nn.Sequential(nn.Linear(5, 1_700_000), nn.AdaptiveAvgPool1d(3)), kit.points(4)
    )
    weight = objects["model"][0].weight
    optimizer = torch.optim.Adam([weight])

    def step(batch):
        objects["step"](batch).backward()
        optimizer.step()
        return optimizer.state[weight]["exp_avg"].norm()

    return objects | {"step": step, "optimizer": None}


@healthy
def a_generator_that_is_updated_every_fifth_call():
    generator, critic, calls = nn.Linear(5, 5), kit.network(1), itertools.count(1)
    objects = kit.loop(generator)

    def step(batch):
        (loss := critic(generator(batch[0]).detach()).mean()).backward()
        if next(calls) % 5 == 0:
            objects["optimizer"].zero_grad()
            critic(generator(batch[0])).mean().backward()
            objects["optimizer"].step()
        return loss

    return objects | {"step": step}


@healthy
def a_buffer_that_fills_before_the_first_update():
    objects, buffer = kit.loop(kit.network()), []
    classify = objects["step"]

    def step(batch):
        buffer.append(batch)
        if len(buffer) < 50:
            return torch.tensor(0.0)
        (loss := classify(buffer[0])).backward()
        return loss

    return objects | {"step": step}


@healthy
def master_weights_in_full_precision():
    objects = kit.loop(kit.network())
    weights = list(objects["model"].parameters())
    masters = [weight.detach().clone().requires_grad_() for weight in weights]
    optimizer, classify = torch.optim.Adam(masters), objects["step"]

    def step(batch):
        (loss := classify(batch)).backward()
        for master, weight in zip(masters, weights, strict=True):
            master.grad, weight.grad = weight.grad, None
        optimizer.step()
        for master, weight in zip(masters, weights, strict=True):
            weight.data.copy_(master)
        return loss

    return objects | {"step": step, "optimizer": optimizer}


@pytest.mark.parametrize("build", SET_UPS)
def test_it_is_checked_and_not_accused(build):
    report = trainlab.check(**build())
    assert report.findings == [], report
    assert "a dry run reaches its end" in report.to_dict()["passed"], report


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_a_check_that_is_called_with_gradients_off(mode):
    objects = kit.loop(nn.Sequential(nn.BatchNorm1d(5), kit.network()))
    with mode():
        report = trainlab.check(**objects)
        assert not torch.is_grad_enabled()
    assert "some gradient is not zero" in report.to_dict()["passed"]
    kit.train(**objects)


def own_train():
    class Weighted(transformers.Trainer):
        def train(self):
            self.weight = 2
            return super().train()

        def compute_loss(self, model, inputs, **_):
            return self.weight * model(**inputs).loss

    return {"trainer": kit.trainer(kit.bert(), kit.labelled(), Weighted)}


def a_metric_that_reads_the_log():
    def compute_metrics(_):
        return {"train_loss": trainer.state.log_history[-1]["loss"]}

    data = kit.labelled()
    trainer = kit.trainer(kit.bert(), data, eval_dataset=data, compute_metrics=compute_metrics)
    return {"trainer": trainer}


@pytest.mark.parametrize("build", [own_train, a_metric_that_reads_the_log])
def test_an_error_that_may_be_the_sandboxs_own_is_told_and_not_blamed(build):
    report = trainlab.check(**build())
    assert report.findings == []
    assert any("may need" in skipped.reason for skipped in report.skipped)


def test_a_real_error_after_a_large_optimizers_step_is_still_reported():
    objects = the_state_of_a_large_optimizer()
    report = trainlab.check(**objects | {"step": lambda batch: {}[objects["step"](batch).ndim]})
    assert kit.codes(report) == ["step-failed"]


def test_a_logging_integration_is_never_set_up():
    class Board(transformers.integrations.TensorBoardCallback):
        def __init__(self):
            pass

        def on_train_begin(self, *_, **__):
            raise AssertionError

    assert trainlab.check(kit.trainer(kit.bert(), kit.labelled(), callbacks=[Board()])).ok
