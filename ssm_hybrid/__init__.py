"""Sequence memory: recurrences with a state of constant size."""
