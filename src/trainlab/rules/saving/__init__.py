"""What is loaded after the run is what was trained."""

AFTER = ("learning",)
