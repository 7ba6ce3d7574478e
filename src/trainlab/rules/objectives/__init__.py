"""An objective that compares answers has a signal."""

AFTER = ("batching",)
