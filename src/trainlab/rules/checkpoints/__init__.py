"""A run chooses, saves, loads and resumes the right checkpoint."""

AFTER = ("saving",)
