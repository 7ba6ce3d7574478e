"""Every kind of diff applies to the user's file, and leaves a set-up that is quiet and trains."""

import kit
import numpy as np
import torch
import transformers
from fixes.programs import patched
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset


@patched("batch-on-wrong-device", "features, classes = features.to('cuda:0'), classes.to", gpus=1)
def test_moving_a_batch_of_two_parts():
    model = kit.network().cuda()

    def step(batch):
        features, classes = batch
        return functional.cross_entropy(model(features), classes)

    return kit.loop(model, step=step)


@patched("batch-on-wrong-device", "batch.update(", gpus=1)
def test_moving_a_batch_with_names():
    model = kit.network().cuda()

    def step(batch):
        return functional.cross_entropy(model(batch["x"]), batch["y"])

    return kit.loop(model, [{"x": x, "y": y} for x, y in kit.points()], step)


@patched("batch-on-wrong-device", "classes.to('cuda:1')", gpus=2)
def test_handing_labels_to_the_second_gpu():
    model = kit.network().cuda()
    model[2].to("cuda:1")

    def step(batch):
        features, classes = batch[0].cuda(), batch[1].cuda()
        logits = model[2](model[:2](features).to("cuda:1"))
        return functional.cross_entropy(logits, classes)

    return kit.loop(model, step=step)


@patched("tensor-made-on-cpu", "device=features.device", gpus=1)
def test_making_a_tensor_on_the_device():
    model = kit.network().cuda()

    def step(batch):
        features = batch[0].cuda()
        noise = torch.randn(features.shape)
        return functional.cross_entropy(model(features + noise), batch[1].cuda())

    return kit.loop(model, step=step)


@patched("tensor-made-on-cpu", "device=rows.device", gpus=1)
def test_a_forward_takes_the_device_from_its_input():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.memory = nn.Linear(5, 5), nn.GRUCell(5, 3)

        def forward(self, rows):
            blank = torch.zeros(len(rows), 3)
            return self.memory(self.first(rows), blank)

    model = Reader().cuda()

    def step(batch):
        return functional.cross_entropy(model(batch[0].cuda()), batch[1].cuda())

    return kit.loop(model, step=step)


@patched("tensor-made-on-cpu", "noise.to(hidden.device)", gpus=1)
def test_an_inner_forward_moves_an_array_to_its_input():
    class Noisy(nn.Linear):
        def forward(self, hidden):
            noise = torch.from_numpy(torch.ones(hidden.size(0), 3).numpy())
            return super().forward(hidden) + noise

    model = nn.Sequential(nn.Linear(5, 5), Noisy(5, 3)).cuda()

    def step(batch):
        return functional.cross_entropy(model(batch[0].cuda()), batch[1].cuda())

    return kit.loop(model, step=step)


@patched("tensor-made-on-cpu", "device=rows.device", gpus=1)
def test_an_input_that_stays_on_the_cpu_does_not_give_the_device():
    class Counted(nn.Linear):
        def forward(self, lengths, rows):
            offsets = torch.zeros(lengths.size(0), 3)
            return super().forward(rows) + offsets

    model = Counted(5, 3).cuda()

    def step(batch):
        return functional.cross_entropy(model(batch[1], batch[0].cuda()), batch[1].cuda())

    return kit.loop(model, step=step)


@patched("unregistered-tensor", 'self.register_buffer("spread", torch.ones(5)', gpus=1)
def test_registering_a_buffer():
    class Scaled(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.spread = torch.ones(5)

        def forward(self, features):
            return super().forward(features / self.spread)

    model = Scaled().cuda()
    return kit.loop(model, step=lambda x: functional.cross_entropy(model(x[0].cuda()), x[1].cuda()))


@patched("tensor-on-wrong-device", "classes.long()", gpus=1)
def test_casting_without_leaving_the_gpu():
    model = kit.network().cuda()

    def step(batch):
        classes = batch[1].cuda()
        return functional.cross_entropy(model(batch[0].cuda()), classes.type(torch.LongTensor))

    return kit.loop(model, step=step)


@patched("tensor-needed-on-cpu", "logits.detach().cpu().numpy()", gpus=1)
def test_bringing_a_tensor_to_numpy():
    model = kit.network().cuda()

    def step(batch):
        logits = model(batch[0].cuda())
        print(logits.numpy())
        return functional.cross_entropy(logits, batch[1].cuda())

    return kit.loop(model, step=step)


@patched("tensor-needed-on-cpu", "lengths.cpu()", gpus=1)
def test_packing_with_lengths_on_the_cpu():
    model = nn.GRU(1, 3, batch_first=True).cuda()

    def step(batch):
        features, lengths = batch[0][..., None].cuda(), batch[1].cuda() + 2
        packed = nn.utils.rnn.pack_padded_sequence(features, lengths, True, False)
        return functional.cross_entropy(model(packed)[1][0], batch[1].cuda())

    return kit.loop(model, step=step)


@patched("unregistered-layers", "nn.ModuleList([nn.Linear(5, 5) for")
def test_wrapping_a_list_of_layers():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = [nn.Linear(5, 5) for _ in range(2)]
            self.head = nn.Linear(5, 3)

        def forward(self, features):
            return self.head(self.blocks[1](self.blocks[0](features)))

    return kit.loop(Stack())


@patched("unregistered-layers", "nn.Parameter(torch.ones(3).cuda())", gpus=1)
def test_moving_a_tensor_before_it_becomes_a_parameter():
    class Gained(nn.Linear):
        def __init__(self):
            super().__init__(5, 3)
            self.gain = nn.Parameter(torch.ones(3)).cuda()

        def forward(self, features):
            return super().forward(features.cuda()) * self.gain

    model = Gained().cuda()
    return kit.loop(model, step=lambda x: functional.cross_entropy(model(x[0]), x[1].cuda()))


@patched("input-shape", "nn.Linear(8, 3)")
def test_the_width_of_a_layer():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.body = nn.Linear(5, 8)
            self.head = nn.Linear(9, 3)

        def forward(self, features):
            return self.head(self.body(features))

    return kit.loop(Network())


@patched("label-out-of-range", "nn.Linear(5, 6)")
def test_the_classes_of_a_head_come_from_every_split():
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(5, 3)

        def forward(self, features):
            return self.head(features)

    held_out = torch.utils.data.DataLoader(kit.points(classes=6), batch_size=4)
    return kit.loop(Network(), kit.points(classes=4)) | {"eval_data": held_out}


@patched("index-out-of-range", "nn.Embedding(91, 3)")
def test_the_rows_of_a_table_come_from_all_the_data():
    class Users(nn.Module):
        def __init__(self):
            super().__init__()
            self.users = nn.Embedding(10, 3)

        def forward(self, ids):
            return self.users(ids)

    return kit.loop(Users(), TensorDataset(torch.arange(31) * 3, torch.arange(31) % 3))


@patched("index-out-of-range", "torch.randint(0, steps, (64,))")
def test_drawing_a_diffusion_timestep():
    model, steps = kit.network(), 4
    betas = torch.linspace(0.1, 0.2, steps)

    def step(batch):
        time = torch.randint(1, steps + 1, (64,))
        return functional.cross_entropy(model(batch[0] * betas[time].mean()), batch[1])

    return kit.loop(model, step=step)


@patched("input-shape", "pictures.permute(0, 3, 1, 2)")
def test_moving_the_channels():
    model = nn.Sequential(nn.Conv2d(3, 3, 6), nn.Flatten())

    def step(batch):
        pictures, classes = batch
        return functional.cross_entropy(model(pictures), classes)

    return kit.loop(model, TensorDataset(torch.randn(8, 6, 6, 3), torch.arange(8) % 3), step)


@patched("input-dtype", "features.to(torch.float32)")
def test_casting_an_input():
    model = kit.network()

    def step(batch):
        features, classes = batch
        return functional.cross_entropy(model(features), classes)

    return kit.loop(model, TensorDataset(torch.randn(8, 5).double(), torch.arange(8) % 3), step)


@patched("batch-axis-mixed", "nn.LSTM(1, 3, batch_first=True)")
def test_the_batch_comes_first():
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(1, 3)

        def forward(self, features):
            return self.lstm(features[..., None])[0][:, -1]

    return kit.loop(Reader())


@patched("last-batch-fails", "features.view(features.size(0), -1)")
def test_taking_the_batch_size_from_the_tensor():
    model = kit.network()

    def step(batch):
        features, classes = batch
        return functional.cross_entropy(model(features.view(4, -1)), classes)

    data = TensorDataset(torch.randn(18, 5, 1), torch.arange(18) % 3)
    return kit.loop(model, data, step)


@patched("last-batch-fails", "squeeze(dim=1)")
def test_naming_the_axis_to_squeeze():
    model = kit.network(1)

    def step(batch):
        logits = model(batch[0]).squeeze()
        return functional.binary_cross_entropy_with_logits(logits, (batch[1] > 0).float())

    return kit.loop(model, kit.points(17), step)


@patched("label-dtype", "batch[1].to(torch.int64)")
def test_casting_the_labels():
    model, criterion = kit.network(), nn.CrossEntropyLoss()
    data = TensorDataset(torch.randn(8, 5), (torch.arange(8) % 3).int())
    return kit.loop(model, data, lambda batch: criterion(model(batch[0]), batch[1]))


@patched("loss-shape-mismatch", "logits.movedim(-1, 1)")
def test_moving_the_classes_to_the_second_axis():
    model = nn.Embedding(9, 9)

    def step(batch):
        logits = model(batch[0])
        return functional.cross_entropy(logits, batch[1])

    return kit.loop(model, TensorDataset(*torch.randint(9, (2, 8, 6))), step)


@patched("loss-shape-mismatch", "scores.transpose(0, 1)")
def test_ctc_gets_its_frames_first():
    model = nn.Linear(5, 4)

    def step(batch):
        scores = model(batch[0]).log_softmax(-1)
        return functional.ctc_loss(scores, batch[1], [9] * 4, [2] * 4)

    return kit.loop(model, TensorDataset(torch.randn(8, 9, 5), torch.randint(1, 4, (8, 2))), step)


@patched("loss-broadcasts", "model(batch[0]).squeeze(-1)")
def test_squeezing_a_column_of_predictions():
    model = kit.network(1)
    return kit.loop(model, step=lambda batch: nn.MSELoss()(model(batch[0]), batch[1].float()))


@patched("loss-input-mismatch", "cross_entropy(logits, batch[1])")
def test_swapping_the_arguments():
    model = kit.network()

    def step(batch):
        logits = model(batch[0])
        return functional.cross_entropy(batch[1], logits)

    return kit.loop(model, step=step)


@patched("loss-input-mismatch", "return super().forward(features)")
def test_removing_a_softmax():
    class Squashed(nn.Linear):
        def forward(self, features):
            return functional.softmax(super().forward(features), dim=1)

    return kit.loop(Squashed(5, 3))


@patched("loss-input-mismatch", "log_softmax(logits, dim=-1)")
def test_the_axis_of_a_softmax():
    model = kit.network()

    def step(batch):
        logits = model(batch[0])
        return functional.nll_loss(functional.log_softmax(logits, dim=0), batch[1])

    return kit.loop(model, step=step)


@patched("loss-input-mismatch", "model(batch[0]).log_softmax(-1)")
def test_adding_a_log_softmax():
    model = kit.network()
    return kit.loop(model, step=lambda batch: functional.nll_loss(model(batch[0]), batch[1]))


@patched("loss-input-mismatch", "model(batch[0]).log_softmax(1)")
def test_a_softmax_becomes_a_log_softmax():
    model = kit.network()
    return kit.loop(model, step=lambda batch: nn.NLLLoss()(model(batch[0]).softmax(1), batch[1]))


@patched("loss-input-mismatch", "binary_cross_entropy_with_logits(")
def test_a_binary_loss_on_logits():
    model = kit.network(1)

    def step(batch):
        return functional.binary_cross_entropy(model(batch[0])[:, 0] * 99, (batch[1] > 0).float())

    return kit.loop(model, step=step)


@patched("loss-input-mismatch", "teacher(batch[0]).softmax(-1)")
def test_a_teachers_probabilities():
    model, teacher = kit.network(), kit.network().requires_grad_(False)

    def step(batch):
        student = model(batch[0]).log_softmax(-1)
        return functional.kl_div(student, teacher(batch[0]), reduction="batchmean")

    return kit.loop(model, step=step)


@patched("graph-cut", "features = model[:2](batch[0])\n")
def test_removing_a_detach():
    model = kit.network()

    def step(batch):
        features = model[:2](batch[0]).detach()
        return functional.cross_entropy(model[2](features), batch[1])

    return kit.loop(model, step=step)


@patched("graph-cut", "+        features = model[:2](batch[0])")
def test_removing_no_grad():
    model = kit.network()

    def step(batch):
        with torch.no_grad():
            features = model[:2](batch[0])
        return functional.cross_entropy(model[2](features), batch[1])

    return kit.loop(model, step=step)


@patched("changed-in-place", "hidden = hidden + 1")
def test_making_a_new_tensor():
    model = kit.network()

    def step(batch):
        hidden = model(batch[0]).sigmoid()
        hidden += 1
        return functional.cross_entropy(hidden, batch[1])

    return kit.loop(model, step=step)


@patched("graph-reused", "hidden = type(hidden)(part.detach() for part in hidden)")
def test_detaching_the_two_states_of_an_lstm():
    model, hidden = nn.LSTMCell(5, 3), (torch.zeros(4, 3), torch.zeros(4, 3))

    def step(batch):
        nonlocal hidden
        hidden = model(batch[0], hidden)
        loss = functional.cross_entropy(hidden[0], batch[1])
        loss.backward()
        return loss

    return kit.loop(model, step=step)


@patched("loss-not-scalar", "losses.mean().backward()")
def test_averaging_before_backward():
    model = kit.network()

    def step(batch):
        losses = functional.cross_entropy(model(batch[0]), batch[1], reduction="none")
        losses.backward()

    return kit.loop(model, step=step)


@patched("gradients-never-cleared", "optimizer.zero_grad()")
def test_clearing_the_gradients():
    model = kit.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        loss = functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.step()

    return kit.loop(model, step=step) | {"optimizer": optimizer}


@patched("step-without-gradients")
def test_the_order_of_a_step():
    model = kit.network()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def step(batch):
        loss = functional.cross_entropy(model(batch[0]), batch[1])
        loss.backward()
        optimizer.zero_grad()
        optimizer.step()

    return kit.loop(model, step=step) | {"optimizer": optimizer}


@patched("dropout-in-evaluation", "training=self.training")
def test_dropping_only_in_training():
    class Dropping(nn.Linear):
        def forward(self, features):
            return super().forward(functional.dropout(features, 0.5))

    objects = kit.loop(Dropping(5, 3))
    return objects | {"eval_data": objects["data"]}


@patched("compute-loss-signature", "num_items_in_batch=None")
def test_taking_the_item_count():
    class Older(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False):
            return super().compute_loss(model, inputs, return_outputs)

    return kit.trainer(kit.bert(), kit.labelled(), Older)


@patched("compute-loss-ignores-return-outputs", "(loss, outputs) if return_outputs else loss")
def test_returning_the_outputs():
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            outputs = model(**inputs)
            return outputs.loss * 2

    return kit.trainer(kit.bert(), kit.labelled(), Custom, eval_dataset=kit.labelled())


@patched("compute-loss-outputs-cut", '{"logits": logits}')
def test_naming_the_outputs():
    class Custom(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, **_):
            logits = model(**inputs).logits
            loss = functional.cross_entropy(logits, inputs["labels"])
            return (loss, logits) if return_outputs else loss

    parts = {"eval_dataset": kit.labelled(), "compute_metrics": kit.accuracy}
    return kit.trainer(kit.bert(), kit.labelled(), Custom, **parts)


@patched("metrics-input-mismatch", "logits = logits[0]")
def test_scoring_the_first_output():
    def metrics(result):
        logits, labels = result
        return {"accuracy": float((logits.argmax(-1) == labels).mean())}

    model, data = kit.bert(output_hidden_states=True), kit.labelled()
    return kit.trainer(model, data, eval_dataset=data, compute_metrics=metrics)


@patched("metrics-input-mismatch", "logits = logits[0]")
def test_reducing_the_first_output():
    def reduce(logits, labels):
        return logits.float()

    parts = {"compute_metrics": kit.accuracy, "preprocess_logits_for_metrics": reduce}
    model, data = kit.bert(output_hidden_states=True), kit.labelled()
    return kit.trainer(model, data, eval_dataset=data, **parts)


@patched("metrics-broadcast", "result.predictions.squeeze(-1)")
def test_squeezing_the_predictions_of_a_metric():
    def metrics(result):
        return {"mse": float(np.mean((result.predictions - result.label_ids) ** 2))}

    data = kit.labelled(labels=lambda row, _: row / 10)
    model = kit.bert(num_labels=1, initializer_range=0.5)
    return kit.trainer(model, data, eval_dataset=data, compute_metrics=metrics)


@patched("padding-reaches-metrics", "row[row != -100] for row in result.label_ids")
def test_decoding_without_padding():
    tokenizer, model = kit.tokenizer(), kit.t5()

    def metrics(result):
        return {"texts": len(tokenizer.batch_decode(result.label_ids))}

    data = kit.text_data(10, labels=lambda row, ids: [*ids[: 1 + row // 4], kit.EOS])
    collator = transformers.DataCollatorForSeq2Seq(tokenizer, model)
    parts = {"data_collator": collator, "eval_dataset": data, "compute_metrics": metrics}
    return kit.trainer(model, data, **parts)


@patched("last-batch-fails", "last.size(1)")
def test_taking_the_batch_size_from_the_second_axis():
    model = nn.GRU(1, 3, batch_first=True)

    def step(batch):
        last = model(batch[0][..., None])[1]
        return functional.cross_entropy(last.view(4, 3), batch[1])

    return kit.loop(model, kit.points(14), step)


@patched("graph-cut", "guess = model(batch[0])")
def test_the_detach_of_a_target_stays():
    model = kit.network()

    def step(batch):
        target = model(batch[0] + 1).detach()
        guess = model(batch[0]).detach()
        return functional.mse_loss(guess, target)

    return kit.loop(model, step=step)


@patched("index-out-of-range", "low=0, high=steps,")
def test_drawing_below_a_bound_given_by_keyword():
    model, steps, betas = kit.network(), 2, torch.tensor([0.1, 0.2])

    def step(batch):
        times = torch.randint(low=1, high=steps + 1, size=(len(batch[0]),))
        return model(batch[0] * betas[times][:, None]).square().mean()

    return kit.loop(model, step=step)
