"""Run one row in different company, and see whether it still teaches the same.

`packing` and `padding` compare a model's hidden states, and `accumulation` compares gradients.
"""
