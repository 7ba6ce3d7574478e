"""What each notebook has to do, by the ids of its cells. `reader.py` explains the other steps."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Expected:
    errors: dict[str, str] = field(default_factory=dict)  # every step that raises, as a pattern
    findings: dict[str, list[str]] = field(default_factory=dict)  # every error and warning shown
    prints: dict[str, str] = field(default_factory=dict)  # what the prose relies on, as a pattern
    applied: dict[str, int] = field(default_factory=dict)  # presses of Apply fix under a cell
    run_once: tuple[str, ...] = ()  # slow cells that build anew all that they change
    revisited: tuple[str, ...] = ()  # cells that still do all this at the end of the lesson
    verdicts: dict[str, str] = field(default_factory=dict)  # of further calls of a checker


OUT_OF_RANGE = "IndexError: index out of range in self"
TWO_DEVICES = "RuntimeError: Expected all tensors to be on the same device"
CANNOT_JOIN = "IndexError: tuple index out of range"
NOT_THE_BEST = "AssertionError: the best loss was"
THREE_NOTES = r"(found a [\w ,]+\. <end>\n){3}"
LEARNED = r"loss 0\.0\d+\n$"
FLAT = r"epoch 1: (loss \S+\n)(epoch \d: \1){4}"
WORSE_THAN_GUESSING = r"epoch 6: loss (1\.[4-9]|[2-9]\.|\d\d)\S+, exam [2-7]\d%"
STANDS_STILL = r"epoch 6: loss 1\.[34]\d+, exam [1-4]\d%"
PASSES_EXAM = r"epoch 6: loss 0\.[01]\d+, exam (9\d|100)%"
ANSWERS_AND_STOPS = r"it goes on the music shelf\. <done>\n$"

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
        applied={"lab": 1, "second-crash": 1},
        revisited=("fix", "second-crash"),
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
        applied={"lab": 1, "second-lab": 1},
        revisited=("second-crash", "second-fix"),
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
            "stowaways hint": r"\+ .*32, device=ids\.device\)",
        },
        applied={"lab": 2, "second-lab": 1},
        revisited=("second-crash", "fix"),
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
        applied={"lab": 1},
        revisited=("count", "fix"),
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
        applied={"lab": 1, "second-lab": 1, "best-of-the-worst hint": 1},
        run_once=("trainer", "fix", "second-crash"),
        revisited=("crash", "second-fix"),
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
        run_once=("silent",),
        revisited=("crash", "lab"),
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
        applied={"second-lab": 1},
        revisited=("second-silent", "second-fix"),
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
        applied={"amnesia hint": 1, "examiner hint": 1},
        # A reader's older copy of the notebook gives every mystery's objects the same names.
        verdicts={
            f"workshop.answers.{call}": "another mystery"
            for call in (
                "telegram(exam_trainer)",
                "examiner(telegram_trainer)",
                "ghost_train(sorter, note_loader, note_step)",
                "ghost_train(scales, parcel_loader, parcel_step)",
                "amnesia(timetable, ghost_loader, ghost_step)",
                "scales(timetable, ghost_loader, ghost_step)",
            )
        },
    ),
    "08-your-own-model": Expected(prints={"lab": "No findings"}),
    "09-loop-order": Expected(
        findings={
            "watch": ["gradients-never-cleared"],
            "second-watch": ["schedule-too-fast"],
            "runaway hint": ["clip-out-of-order", "evaluated-in-train-mode"],
        },
        prints={
            "silent": WORSE_THAN_GUESSING,
            "watch": WORSE_THAN_GUESSING,
            "fix": PASSES_EXAM,
            "second-silent": STANDS_STILL,
            "second-watch": STANDS_STILL,
            "second-fix": PASSES_EXAM,
            "runaway": r"epoch 10: loss \S+e\+\d+, exam [1-4]\d%",
            "runaway solved": r"epoch 10: loss 0\.0\d+, exam (9\d|100)%",
        },
        revisited=("watch", "fix"),
    ),
    "10-flat-loss": Expected(
        findings={"trial": ["rate-above-working-range"]},
        prints={
            "silent": r"(epoch \d: loss 1\.[34]\d+\n){4}$",
            "trial": r"(?s)One step moves .*? times its size.*one batch\?\s+Yes",
            "fix": LEARNED,
            "second-silent": r"epoch 5: loss 1\.[23]",
            "second-trial": r"(?s)one batch\?\s+Yes.*work\?\s+Yes.*ones\?\s+Not clearly",
            "lab": "Rows 311 and 312 have identical",
            "second-fix": LEARNED,
            "economy": r"(epoch \d: loss 1\.39\d\n){5}",
            "economy solved": LEARNED,
        },
        run_once=("trial", "second-trial"),
        revisited=("silent", "fix"),
    ),
    "11-never-stops": Expected(
        findings={
            "lab": ["answer-never-ends"],
            "second-lab": ["end-not-a-stop-token"],
            "night-desk hint": ["answers-truncated", "chat-format-differs"],
        },
        prints={
            "silent": r"it goes on the music shelf\.(?!.*<done>)( ?\S+){6}",
            "fix": ANSWERS_AND_STOPS,
            "second-silent": r"it goes on the music shelf\. <done>( ?\S+){6}",
            "second-fix": ANSWERS_AND_STOPS,
            "night-desk solved": ANSWERS_AND_STOPS,
        },
        applied={"second-lab": 1},
        run_once=("silent", "fix", "second-silent"),
    ),
}
