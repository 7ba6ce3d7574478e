"""Controls and state, from the core widgets that ipywidgets 7.7 and 8 have in common."""
