"""A row teaches the same whether it is packed, padded or accumulated."""

AFTER = ("chat",)
