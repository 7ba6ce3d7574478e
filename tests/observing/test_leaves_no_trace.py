"""A watch is invisible to `torch.compile`, to copies and to the GPU, and then it is gone."""

import copy
import io
import sys
import threading

import pytest
import torch
import transformers
from observing import runs
from observing.runs import POSITIONS, WORDS
from torch._dynamo.eval_frame import OptimizedModule
from torch.optim import optimizer as optimizers
from torch.utils.data.dataloader import _BaseDataLoaderIter

import trainlab
from trainlab.skipping import CannotCheck
from trainlab.source import outward
from trainlab.widgets.threads import require_idle

pytestmark = pytest.mark.slow


def state_of(model, trainer=None):
    """Everything that a watch attaches itself to."""
    owners = (torch._C._nn, torch.Tensor, torch.amp.GradScaler, _BaseDataLoaderIter)
    return (
        [dict(vars(owner)) for owner in (*owners, OptimizedModule, type(model))],
        (torch.embedding, torch.embedding_bag, dict(optimizers._global_optimizer_post_hooks)),
        [(len(x._forward_pre_hooks), len(x._forward_hooks)) for x in model.modules()],
        trainer and [name for name in vars(trainer) if callable(getattr(type(trainer), name, 0))],
        trainer and list(trainer.callback_handler.callbacks),
    )


@pytest.fixture(params=[None, ValueError, KeyboardInterrupt])
def ending(request):
    return request.param


def llama_that_ends_in(ending):
    model, calls = runs.model("llama"), iter(range(2))

    def fail(*_):
        if ending and torch.is_grad_enabled() and next(calls, None) is None:
            raise ending

    model.lm_head.register_forward_hook(fail)
    data = runs.rows(16)
    runs.lengthen(data[9], 2 * POSITIONS)  # so that the guard is rehearsing when it ends
    return model, data


def run_to(ending, work):
    if ending is None:
        work()
    else:
        with pytest.raises(ending):
            work()


def test_a_loop_is_left_as_it_was(ending):
    model, data = llama_that_ends_in(ending)
    before = state_of(model)

    def work():
        with trainlab.watch(model):
            runs.train(model, runs.loader(data))

    run_to(ending, work)
    assert state_of(model) == before


def test_a_trainer_is_left_as_it_was(tmp_path, ending):
    trainer = runs.trainer(tmp_path, *llama_that_ends_in(ending))
    before = state_of(trainer.model, trainer)

    def work():
        with trainlab.watch(trainer):
            trainer.train()

    run_to(ending, work)
    assert state_of(trainer.model, trainer) == before


def test_the_callback_cleans_up_too(tmp_path, ending):
    trainer = runs.trainer(
        tmp_path, *llama_that_ends_in(ending), callbacks=[trainlab.WatchCallback()]
    )
    before = state_of(trainer.model, trainer)
    run_to(ending, trainer.train)
    assert state_of(trainer.model, trainer) == before


def test_a_healthy_run_makes_no_forward_pass_of_the_watchs_own(tmp_path):
    trainer, calls = runs.trainer(tmp_path, runs.model(), runs.rows()), io.StringIO()
    trainer.model.register_forward_hook(lambda *_: print(file=calls))
    with trainlab.watch(trainer):
        assert calls.tell() == 0
        trainer.train()
    assert calls.tell() == 8


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*")
def test_the_model_can_be_copied_saved_and_scripted_meanwhile():
    model, ids = runs.Recommender().eval(), torch.tensor([1, 2])
    with trainlab.watch(model):
        runs.train_ratings(model, runs.ratings())
        torch.save(model, saved := io.BytesIO())
        twins = [copy.deepcopy(model), torch.jit.script(model)]
    assert b"trainlab" not in saved.getvalue()
    assert all(torch.equal(twin(ids, ids), model(ids, ids)) for twin in twins)


class Counting:
    def __init__(self):
        torch.compiler.reset()
        self.graphs = 0

    def __call__(self, graph, _):
        self.graphs += 1
        return graph.forward


def compiled_loop(how, backend, data):
    model = runs.Recommender()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    forward = model
    if how == "module":
        forward = torch.compile(model, backend=backend, fullgraph=True)
    elif how == "in place":
        model.compile(backend=backend, fullgraph=True)

    def loss_of(users, films, stars):
        return torch.nn.functional.cross_entropy(forward(users, films), stars)

    if how == "loss":
        loss_of = torch.compile(loss_of, backend=backend, fullgraph=True)

    def step(*batch):
        loss_of(*batch).backward()
        optimizer.step()
        optimizer.zero_grad()

    if how == "step":
        step = torch.compile(step, backend=backend)

    def train():
        for batch in torch.utils.data.DataLoader(data, batch_size=4):
            step(*batch)

    return model, train


@pytest.mark.parametrize("how", ["module", "in place", "loss", "step"])
def test_compiling_makes_no_more_graphs_before_during_or_after(how):
    plain, train = compiled_loop(how, unwatched := Counting(), runs.ratings())
    for _ in range(3):
        train()
    model, train = compiled_loop(how, watched := Counting(), runs.ratings())
    with trainlab.watch(model) as first:
        train()
    train()
    with trainlab.watch(model) as second:
        train()
    assert watched.graphs == unwatched.graphs > 0
    assert runs.same_weights(model, plain)
    assert runs.is_quiet(first, compiled=True)
    assert first.report._facts.run.step == second.report._facts.run.step == 8


@pytest.mark.parametrize("how", ["module", "in place"])
def test_a_bad_id_never_enters_a_compiled_graph(how):
    data = runs.ratings()
    data.tensors[1][27] = 10
    model, train = compiled_loop(how, Counting(), data)
    stop = pytest.raises(RuntimeError, match=r"(?s)step 7.*train row 27")
    with stop as raised, trainlab.watch(model):
        train()
    assert raised.value.__context__ is None


def test_a_trainers_compiled_model_is_guarded_with_no_more_graphs(tmp_path):
    def compiled(backend, data):
        model = runs.model()
        model.compile(backend=backend)
        return runs.trainer(tmp_path, model, data)

    data = runs.rows()
    plain = compiled(unwatched := Counting(), data)
    plain.train()
    trainer = compiled(watched := Counting(), data)
    with trainlab.watch(trainer) as watch:
        trainer.train()
    assert runs.is_quiet(watch, compiled=True)
    assert runs.same_weights(trainer.model, plain.model)

    data[25]["input_ids"][3] = WORDS
    trainer.train_dataset = data
    with pytest.raises(RuntimeError, match=r"(?s)step 7.*train row 25"), trainlab.watch(trainer):
        trainer.train()
    assert watched.graphs == unwatched.graphs


def test_steps_on_a_gpu_do_not_wait_for_it():
    reads = []

    def note_read(frame, event, called):
        reading = event == "c_call" and called.__name__ in ("item", "tolist", "numpy", "cpu")
        # Each batch is read where the loader gives it, which is on the host.
        by_watch = reading and frame.f_globals["__name__"].startswith("trainlab.observing")
        if by_watch and all(x.f_code.co_name != "_on_batch" for x in outward(frame)):
            reads.append(called)

    def count_reads(steps):
        model = torch.nn.Sequential(torch.nn.Embedding(100, 4), torch.nn.Linear(4, 5)).cuda()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        reads.clear()
        with trainlab.watch(model, optimizer) as watch:
            sys.setprofile(note_read)
            try:
                for users, _, stars in torch.utils.data.DataLoader(runs.ratings(4 * steps), 4):
                    loss = torch.nn.functional.cross_entropy(model(users.cuda()), stars.cuda())
                    loss.backward()
                    optimizer.step()
                    watch.log(again=loss)
            finally:
                sys.setprofile(None)
        assert len(watch.report._facts.run.train_loss.values) == steps
        return len(reads)

    with trainlab.simulate_gpu():
        assert 0 < count_reads(130) - count_reads(30) <= 100 / 14


def test_the_lab_refuses_to_probe_during_training(tmp_path):
    refusals = []

    def click():
        with pytest.raises(CannotCheck) as refusal:
            require_idle(trainer, trainer.model)
        refusals.append(refusal)

    class Clicking(transformers.TrainerCallback):
        def on_step_end(self, *_, **__):
            thread = threading.Thread(target=click)
            thread.start()
            thread.join()

    trainer = runs.trainer(tmp_path, runs.model(), runs.rows(8), callbacks=[Clicking()])
    with trainlab.watch(trainer):
        trainer.train()
    assert len(refusals) == 2
