"""A pod, rehearsed on one machine: several processes, an accelerator's rounding, a slow bucket."""
