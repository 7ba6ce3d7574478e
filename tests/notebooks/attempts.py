"""Answers that readers give to each exercise, besides its solution, and what its check must say.

The first is the cell as it stands. One with no diffs is judged after Apply fix was pressed.
"""

from collections.abc import Sequence
from typing import NamedTuple

SOLVED = "^✓ Solved"


class Attempt(NamedTuple):
    title: str
    verdict: str  # a pattern
    diffs: Sequence[str] = ()


def refused(title: str, hint: str, *diffs: str) -> Attempt:
    return Attempt(title, f"^✗ Not yet.*{hint}", diffs)


def accepted(title: str, *diffs: str) -> Attempt:
    return Attempt(title, SOLVED, diffs)


STATE_FOLLOWS = "-len(ids), 32)\n+len(ids), 32, device=ids.device)"
WEIGHTS_MOVED = "-1.0]))\n+1.0])).cuda()"
LAYERS_REGISTERED = " range(2)]\n+        self.layers = nn.ModuleList(self.layers)"
DROPOUT_FOLLOWS = "-0.5)\n+0.5, self.training)"
KEEP_EVERY_ROW = "-, dataloader_drop_last=True"
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 1.0)"
NO_EARLY_CLIP = f"-            {CLIP}\n             loss.backward()"
CLIP_MOVED = f"{NO_EARLY_CLIP}\n+            {CLIP}"
EXAM_MODE = " total += loss.item()\n+        model.eval()"
BOTH_MODES = (EXAM_MODE, " total = 0\n+        model.train()")
UNCUT = "-, truncation=True, max_length=5"
RATE_RAISED = "-rate=1e-7\n+rate=0.01"
LONG_ENOUGH = '-ids[:20], "labels": labels[:20]\n+ids[:64], "labels": labels[:64]'

ATTEMPTS = {
    "talkative": [
        refused("as it is", "57 is longer than the 32 positions.*Embeddings view"),
        refused("note dropped", "Keep all 401", "-diary.map\n+diary.select(range(400)).map"),
        refused(
            "all cut", "cuts 400 notes", '-"text"]))\n+"text"], truncation=True, max_length=3))'
        ),
        refused("note replaced", "no longer begins", '-rambling,\n+"found a goose under a seat.",'),
        refused("relabelled", "animals' shelf", "-* 6\n+* 1", '-"label": 2\n+"label": 0'),
        accepted(
            "no special tokens",
            '-"text"]))\n+"text"], truncation=True, max_length=32, add_special_tokens=False))',
        ),
        accepted(
            "more positions, no text column",
            '-"text"]))\n+"text"]), remove_columns="text")',
            "-new_model()\n+BertForSequenceClassification(workshop.bert_config("
            "tokenizer, num_labels=4, max_position_embeddings=64))",
        ),
    ],
    "night-shift": [
        refused("as it is", "reads a note as"),
        refused(
            "table grown",
            "reads a note as",
            " workshop.bert_tokenizer()\n"
            "+night_model.resize_token_embeddings(len(night_tokenizer), mean_resizing=False)",
        ),
        refused(
            "new model",
            "not the day shift's model",
            "-workshop.bert_tokenizer()\n+tag_tokenizer",
            "-.from_pretrained(folder)\n+(workshop.gpt_config(tag_tokenizer))",
        ),
        accepted("tokenizer without the tags", "-workshop.bert_tokenizer()\n+tokenizer"),
    ],
    "stowaways": [
        refused("as it is", "blank is on cpu.*Devices view"),
        refused("nailed", "no longer on the CPU", "-s), 32)\n+s), 32).cuda()", WEIGHTS_MOVED),
        refused(
            "weights deleted",
            "Keep the class weights",
            STATE_FOLLOWS,
            "-weight=torch.tensor([1.0, 1.0, 3.0, 1.0])",
        ),
        refused(
            "all on the CPU",
            "not on the GPU",
            '-Reader().to("cuda")\n+Reader()',
            '-batch.to("cuda")\n+batch.to("cpu")',
        ),
        refused(
            "GRU left out",
            "Keep its GRU",
            "-hidden, _ = self.memory(self.words(ids), blank)\n+hidden = self.words(ids)",
            WEIGHTS_MOVED,
        ),
        accepted(
            "forward called by name, with two outputs",
            STATE_FOLLOWS,
            WEIGHTS_MOVED,
            "-hidden.mean(1))\n+hidden.mean(1)), hidden",
            '-reader(batch["input_ids"])\n+reader.forward(batch["input_ids"])[0]',
        ),
        accepted("the GRU's own state", "-(ids), blank)\n+(ids))", WEIGHTS_MOVED),
    ],
    "last-in-queue": [
        refused("as it is", r"squeeze\(\) removes the batch axis"),
        refused("other size", "In batches of 1|squeeze", "-batch_size=8\n+batch_size=5"),
        refused(
            "notes mixed", "mixes the examples", "-.squeeze()\n+.transpose(0, 1).reshape(-1, 32)"
        ),
        accepted(
            "a tuple of outputs",
            "-.squeeze()\n+.flatten(1)",
            '-{"loss": nn\n+(nn',
            '-"logits": logits}\n+logits)',
        ),
    ],
    "best-of-the-worst": [
        refused("as it is", r"gets \d+% wrong"),
        accepted("applied"),
        accepted(
            "by accuracy, from shelves in place of scores",
            '-metric_for_best_model="error_rate"\n+metric_for_best_model="accuracy"',
            "-compute_metrics=mistakes\n"
            '+compute_metrics=lambda x: {"accuracy": (x[0] == x[1]).mean()},\n'
            "+preprocess_logits_for_metrics=lambda logits, _: logits.argmax(-1)",
            "-scores = mistakes(shelf_trainer.predict(shelf_trainer.eval_dataset))\n"
            '+scores = {"error_rate": 0}',
        ),
        refused(
            "last model",
            "the last model",
            '-keep_the_best(metric_for_best_model="error_rate")\n+workshop.arguments(max_steps=60)',
        ),
    ],
    "highlighter": [
        refused("as it is", "do not line up.*Batch view"),
        refused("padded", "the tag is on", "-: tags}\n+: (tags + [0] * 9)[: len(encoded[0])]}"),
        refused(
            "moved along for [CLS] only",
            "is part of the thing, and is tagged 0",
            "-: tags}\n+: ([-100] + tags + [0] * 9)[: len(encoded[0])]}",
        ),
        accepted(
            "first tokens only, no text column",
            '-    return {**encoded, "labels": tags}\n'
            "+    ids = encoded.word_ids()\n"
            "+    pairs = zip(ids, [None, *ids])\n"
            "+    labels = [-100 if word in (None, last) else tags[word] for word, last in pairs]\n"
            '+    return {**encoded, "labels": labels}',
            '-remove_columns="label"\n+remove_columns=["text", "label"]',
        ),
    ],
    "glass-floor": [
        refused("as it is", "gets probabilities"),
        refused("loss shrunk", "gets probabilities", '-["labels"])\n+["labels"]) / 10'),
        refused(
            "probabilities stretched",
            "gets probabilities|not the cross-entropy",
            '-["input_ids"]),\n+["input_ids"]) * 20,',
        ),
        accepted("softmax skipped", "-floor_model(batch\n+floor_model[:-1](batch"),
        accepted("log-softmax", "-nn.Softmax\n+nn.LogSoftmax", "-cross_entropy\n+nll_loss"),
        accepted(
            "logarithm", '-["input_ids"]),\n+["input_ids"]).log(),', "-cross_entropy\n+nll_loss"
        ),
    ],
    "telegram": [
        refused("as it is", "shifted twice"),
        accepted(
            "labels left to the collator",
            '-, "labels": [*ids[1:], -100]',
            "-writer = w\n+import transformers\n+writer = w",
            "-DataCollatorForSeq2Seq(writer)\n"
            "+transformers.DataCollatorForLanguageModeling(writer, mlm=False)",
        ),
    ],
    "ghost-train": [
        refused("as it is", "13.*Embeddings view"),
        refused("train dropped", "Keep all 240", "-, 5: 3, 13: 2}\n+}", "-{1: 0\n+{0: 0, 1: 0"),
        refused(
            "numbered by batch",
            "must not depend on its batch",
            "-trains(numbers)\n+trains(numbers.unique(return_inverse=True)[1])",
        ),
        refused("clamped", "share a row", "-trains(numbers)\n+trains(numbers.clamp(max=5))"),
        refused(
            "clamped and relabelled",
            "Keep the timetable",
            "-trains(numbers)\n+trains(numbers.clamp(max=5))",
            "-13: 2\n+13: 3",
        ),
        accepted(
            "more journeys, whole batches, batch norm",
            "-len(shelf_of_train), 8\n+14, 8",
            "-* 40, batch_size=16\n+* 50, batch_size=16, drop_last=True",
            "-nn.Linear(8, 4)\n+nn.Sequential(nn.BatchNorm1d(8), nn.Linear(8, 4))",
        ),
        accepted(
            "renumbered, under other keys",
            '-"number": number, "shelf"\n+"row": list(shelf_of_train).index(number), "to"',
            '-["number"]), batch["shelf"]\n+["row"]), batch["to"]',
        ),
    ],
    "amnesia": [
        refused("as it is", "plain list"),
        refused("applied in the morning", "on the wrong shelf. Mend the cell, and run it"),
        refused("layers deleted", "Keep them both", "-range(2)\n+range(0)"),
        refused("layers skipped", "Keep them both", LAYERS_REGISTERED, "-in self.layers\n+in []"),
        refused("never loaded", "plain list", "-sorter = DeepSorter()\n sorter.load"),
        accepted(
            "in sequence",
            "-[nn.Linear(32, 32) for _ in range(2)]\n"
            "+nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32))",
        ),
    ],
    "scales": [
        refused("as it is", "broadcasts"),
        refused("one at a time", "in batches of 16|broadcasts", "-batch_size=16\n+batch_size=1"),
        accepted(
            "targets in a column, in float64",
            "-lengths[:, 0]\n+lengths",
            "-(400, 1)\n+(400, 1).double()",
            "-Linear(1, 1)\n+Linear(1, 1).double()",
            "-([metres])\n+([metres]).double()",
        ),
    ],
    "examiner": [
        refused("as it is", "drop_last leaves 12"),
        refused("applied", "stays active in eval mode"),
        refused("no dropout", "gone from training", "-pooled, 0.5\n+pooled, 0.0", KEEP_EVERY_ROW),
        refused(
            "dropout seeded",
            "change with the batch size",
            "-pooled = \n+self.training or torch.manual_seed(0)\n+        pooled = ",
            KEEP_EVERY_ROW,
        ),
        refused("notes added", "64 notes get 63", DROPOUT_FOLLOWS, "-notes(60\n+notes(64"),
        refused(
            "a size that divides",
            "60 notes get 48 predictions",
            DROPOUT_FOLLOWS,
            "-batch_size=16\n+batch_size=20",
        ),
    ],
    "runaway": [
        refused("as it is", "the limit is 1"),
        refused("slowed down", "the limit is 1", "-lr=10\n+lr=0.5", *BOTH_MODES),
        refused(
            "Adam and no brake",
            "the limit is 1",
            "-SGD(model.parameters(), lr=10\n+Adam(model.parameters(), lr=0.05",
            NO_EARLY_CLIP,
            *BOTH_MODES,
        ),
        refused("only the brake", "exam with its dropout on", CLIP_MOVED),
        refused("left in eval mode", "trains with its dropout off", CLIP_MOVED, EXAM_MODE),
        refused("no dropout", "gone from training", CLIP_MOVED, " lr=10)\n+    model.eval()"),
        refused("no exam", "Keep the exams", CLIP_MOVED, "-, exam {exam(model):.0%}"),
        refused("never cleared", "old one", CLIP_MOVED, "-optimizer.zero_grad()", *BOTH_MODES),
        refused(
            "cleared too late",
            "finds no gradient",
            CLIP_MOVED,
            "-optimizer.step()\n+optimizer.zero_grad()\n+            optimizer.step()",
        ),
        refused("standing still", "wrong shelf", CLIP_MOVED, "-lr=10\n+lr=0", *BOTH_MODES),
        accepted(
            "modes set by the exam, as the finding's diff has it",
            CLIP_MOVED,
            "+def fair_exam(model):\n"
            "+    model.eval()\n"
            "+    mark = exam(model)\n"
            "+    model.train()\n"
            "+    return mark\n"
            " def night_train",
            "-{exam(\n+{fair_exam(",
        ),
        accepted(
            "cleared after the step, with a tighter brake",
            CLIP_MOVED,
            "-1.0)\n+0.5)",
            "-            optimizer.zero_grad()",
            " optimizer.step()\n+            model.zero_grad(set_to_none=False)",
            *BOTH_MODES,
        ),
        accepted(
            "Adam, accumulating, back to training after the exam",
            NO_EARLY_CLIP,
            "-SGD(model.parameters(), lr=10\n+Adam(model.parameters(), lr=0.05",
            "-batch in loader\n+number, batch in enumerate(loader, 1)",
            "-            optimizer.zero_grad()",
            "-optimizer.step()\n+if number % 5 == 0:\n"
            f"+                {CLIP}\n"
            "+                optimizer.step()\n"
            "+                optimizer.zero_grad()",
            EXAM_MODE,
            ' .0%}")\n+        model.train()',
        ),
    ],
    "economy": [
        refused("as it is", "reads a note as 'found a rather'"),
        refused("only the rate", "reads a note as", RATE_RAISED),
        refused("only the length", "The loss is 1.*a trial", UNCUT),
        refused("too eager", "The loss is 1", UNCUT, "-rate=1e-7\n+rate=0.5"),
        refused(
            "few notes",
            "Keep all 400",
            UNCUT,
            RATE_RAISED,
            "-texts, shelves\n+texts[:9], shelves[:9]",
        ),
        refused("one shelf", "Keep each note's shelf", UNCUT, RATE_RAISED, "-shelves\n+[0] * 400"),
        accepted("a smaller saving", "-max_length=5\n+max_length=8", RATE_RAISED),
    ],
    "night-desk": [
        refused("as it is", "The lab says"),
        refused("only the length", "The lab says", LONG_ENOUGH),
        accepted("by hand, and right", "-{question} <\n+{question} <done> <", LONG_ENOUGH),
    ],
}
