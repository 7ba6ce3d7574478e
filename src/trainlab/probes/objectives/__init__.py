"""Measure whether an objective that compares answers has a signal."""
