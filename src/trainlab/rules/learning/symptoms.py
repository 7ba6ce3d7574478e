"""The findings that name no measured cause, and what to try for each."""

from trainlab.edits.edit import Edit
from trainlab.finding import Severity
from trainlab.rules.rule import Code

LOSS_AT_CHANCE = Code("loss-at-chance", view="Learning")
LOSS_DIVERGES = Code("loss-diverges", view="Learning")
ONE_CLASS_PREDICTED = Code("one-class-predicted", view="Learning")
LABELS_UNRELATED = Code("labels-unrelated", view="Learning")
OVERFITTING = Code("overfitting", view="Learning")
SCORE_TOO_GOOD = Code("score-too-good", view="Learning")

EXPLOSION = 100.0  # times the first loss

WHEN_STUCK = Edit(
    "Try a learning rate ten times lower, and one ten times higher, and look at a few rows beside "
    "their labels. trainlab.trial finds the range of rates, and tests the labels."
)
WHEN_DIVERGING = Edit(
    "Lower the learning rate, add a warm-up, or clip the gradients. Look at the sign of the loss, "
    "and of any update that is written by hand."
)
WHEN_ONE_CLASS = Edit(
    "Weight the classes in the loss, sample them evenly, or move the threshold. Judge the model "
    "by F1 or by AUC."
)


def severity_of_climb(start: float, end: float) -> Severity:
    """Whatever the cause, a run does not come back from a hundred times its first loss."""
    return "warning" if end > EXPLOSION * start else "note"
