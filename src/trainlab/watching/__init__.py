"""Watch a run while it trains: its curves, its findings, and a guard on its indices.

`loop` and `trainer` connect a hand-written loop or a Trainer to a `monitor`, which keeps the
history and shows it, and to a `guard`. Nothing here may change what the run computes.
"""

from trainlab.watching.public import WatchCallback, watch

__all__ = ["WatchCallback", "watch"]
