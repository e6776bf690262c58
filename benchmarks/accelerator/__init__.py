"""Checks and times the project on one machine: `python -m benchmarks.accelerator --help`."""
