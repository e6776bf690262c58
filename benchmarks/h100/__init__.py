"""What XLA's H100 compiler makes of a program, on a machine with no GPU."""
