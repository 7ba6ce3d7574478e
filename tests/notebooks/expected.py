"""What each notebook has to do, by the ids of its cells. `reader.py` explains the other steps."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Expected:
    errors: dict[str, str] = field(default_factory=dict)  # every step that raises, as a pattern
    findings: dict[str, list[str]] = field(default_factory=dict)  # every error and warning shown
    prints: dict[str, str] = field(default_factory=dict)  # what the prose relies on, as a pattern
    shortcuts: dict[str, list[str]] = field(default_factory=dict)  # diffs that only hide a fault


OUT_OF_RANGE = "IndexError: index out of range in self"
TWO_DEVICES = "RuntimeError: Expected all tensors to be on the same device"
CANNOT_JOIN = "IndexError: tuple index out of range"
NOT_THE_BEST = "AssertionError: the best loss was"
THREE_NOTES = r"(found a [\w ,]+\. <end>\n){3}"
LEARNED = r"loss 0\.0\d+\n$"
FLAT = r"epoch 1: (loss \S+\n)(epoch \d: \1){4}"

EXPECTED = {
    "00-tour": Expected(
        errors={
            "crash": "IndexError: Target -1 is out of bounds",
            "second-crash": "ValueError: expected sequence of length",
            "talkative": r"RuntimeError: .*\(57\).*\(32\)",
        },
        findings={
            "lab": ["label-out-of-range"],
            "second-crash": ["ragged-batch"],
            "talkative": ["sequence-too-long"],
            "talkative hint": ["sequence-too-long"],
        },
        prints={"fix": "No findings", "train": r"accuracy: (9\d|100)%"},
        shortcuts={"talkative": ["-diary.map\n+diary.select(range(400)).map"]},
    ),
    "01-token-ids": Expected(
        errors={"crash": OUT_OF_RANGE, "second-crash": OUT_OF_RANGE, "night-shift": OUT_OF_RANGE},
        findings={
            "lab": ["token-id-out-of-range"],
            "second-lab": ["token-id-out-of-range"],
            "night-shift hint": ["tokenizer-mismatch"],
        },
        prints={
            "search": r"table: 128\n.*data: 127",
            "lab": "'<pad>'",
            "fix": THREE_NOTES,
            "second-lab": r"(?s)'<bites>'.*1 row short.* 1 of 400",
        },
        shortcuts={
            "night-shift": [
                " workshop.bert_tokenizer()\n"
                "+night_model.resize_token_embeddings(len(night_tokenizer), mean_resizing=False)"
            ]
        },
    ),
    "02-devices": Expected(
        errors={
            "crash": TWO_DEVICES,
            "second-crash": TWO_DEVICES,
            "stowaways": "RuntimeError: Input and hidden tensors are not at the same device",
        },
        findings={
            "lab": ["batch-on-wrong-device"],
            "second-lab": ["unregistered-tensor"],
            "stowaways hint": ["tensor-made-on-cpu"],
        },
        prints={
            "usual-test": r"^\{device\(type='cuda', index=0\)\}$",
            "fix": r"0\.\d+ on cuda:0\n$",
        },
        shortcuts={
            "stowaways": ["-len(ids), 32)\n+len(ids), 32).cuda()", "-1.0]))\n+1.0])).cuda()"]
        },
    ),
    "03-eval-batches": Expected(
        errors={"crash": CANNOT_JOIN, "last-in-queue": CANNOT_JOIN},
        findings={
            "lab": ["compute-loss-outputs-cut"],
            "last-in-queue hint": ["eval-batch-axis-lost"],
        },
        prints={
            "other-size": r"accuracy: [1-4]\d%",
            "count": r"(.*: (5\d|6[0-5]) predictions for 66 notes, accuracy [1-4]\d%\n){4}",
            "fix": r"(batch size \d+: 66 predictions for 66 notes, accuracy (9\d|100)%\n){5}",
        },
        shortcuts={"last-in-queue": ["-batch_size=8\n+batch_size=5"]},
    ),
    "04-checkpoints": Expected(
        errors={"crash": NOT_THE_BEST, "second-crash": NOT_THE_BEST},
        findings={
            "lab": ["random-eval-collator"],
            "second-lab": ["best-not-loaded"],
            "best-of-the-worst hint": ["best-metric-wrong-direction"],
        },
        prints={
            "lab": "the weights in memory equal checkpoint-",
            "fix": "confirmed",
            "second-fix": "confirmed",
            "best-of-the-worst": r"gets [4-8]\d% of the notes wrong",
        },
    ),
    "05-batches-and-labels": Expected(
        errors={"crash": "ValueError: Unable to create tensor"},
        findings={
            "first-report": ["ragged-batch"],
            "lab": ["eos-never-a-target"],
            "highlighter hint": ["labels-not-aligned"],
        },
        prints={
            "silent": r"(found a [^<\n]+\n){3}",
            "proof": THREE_NOTES,
            "highlighter": ">>muddy<< trom ",
            "highlighter solved": " muddy >>trom<< >>##bone<< in",
        },
        shortcuts={
            "highlighter": ['-"labels": tags\n+"labels": (tags + [0] * 9)[: len(encoded[0])]']
        },
    ),
    "06-not-learning": Expected(
        errors={"crash": "RuntimeError: element 0 of tensors does not require grad"},
        findings={
            "lab": ["graph-cut"],
            "second-lab": ["optimizer-misses-parameters"],
            "glass-floor hint": ["loss-input-mismatch"],
        },
        prints={
            "silent": FLAT,
            "fix": LEARNED,
            "second-silent": FLAT,
            "second-fix": LEARNED,
            "glass-floor": r"loss 0\.74\d\n$",
        },
    ),
    "07-mysteries": Expected(
        errors={"ghost-train": OUT_OF_RANGE},
        findings={
            "telegram hint": ["labels-shifted-twice"],
            "ghost-train hint": ["index-out-of-range"],
            "amnesia hint": ["unregistered-layers"],
            "scales hint": ["loss-broadcasts"],
            "examiner hint": ["dropout-in-evaluation", "eval-rows-dropped"],
        },
        prints={
            "telegram solved": THREE_NOTES,
            "amnesia": r"last loss: 0\..*\nnext morning: [1-9]",
            "scales solved": "0.4 m: 4.0 kg\n2.0 m: 20.0 kg",
            "examiner": "on 48 notes",
            "examiner solved": r"(loss \S+ on 60 notes\n)\1\1",
        },
        shortcuts={"ghost-train": ["-, 5: 3, 13: 2}\n+}", "-{1: 0\n+{0: 0, 1: 0"]},
    ),
    "08-your-own-model": Expected(prints={"lab": "No findings"}),
}
