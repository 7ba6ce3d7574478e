"""Save the model, load it as its config says, and find what was lost on the way.

`folder` reads a model that is saved already. The other modules make the trip before the run.
"""
