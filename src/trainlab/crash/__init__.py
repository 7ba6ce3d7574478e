"""Read a traceback: what raised, the objects in its frames, and the calls that led to it.

No statement or function of the user's runs here. `allowed` lists what may be called.
"""
