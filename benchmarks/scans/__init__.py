"""Times `ssm_hybrid.scan` beside its peers: `python -m benchmarks.scans --help`."""
