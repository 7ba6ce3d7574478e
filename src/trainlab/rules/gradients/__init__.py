"""A finite gradient reaches every weight that is meant to learn."""

AFTER = ("objectives",)
