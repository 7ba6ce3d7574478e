"""Choosing, saving, deleting, loading and resuming; and randomness in evaluation."""

from trainlab.rules import (
    checkpoints_after,
    checkpoints_before,
    checkpoints_files,
    checkpoints_noise,
    checkpoints_resuming,
)
from trainlab.rules.rule import Rule

RULES: tuple[Rule, ...] = (
    *checkpoints_files.RULES,
    *checkpoints_before.RULES,
    *checkpoints_resuming.RULES,
    *checkpoints_after.RULES,
    *checkpoints_noise.RULES,
)
