"""Measure the subject, and return facts. No advice, no drawing."""
