"""A language model is trained on what it will be served."""

AFTER = ("losses",)
