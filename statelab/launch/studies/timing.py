"""Times a compiled call, for the studies that report speed."""

import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def seconds(call: Callable[[], Any], budget: float) -> float:
    """The median time of one call, waiting for each result."""
    times: list[float] = []
    began = time.perf_counter()
    while not times or time.perf_counter() - began < budget:
        start = time.perf_counter()
        jax.block_until_ready(call())
        times.append(time.perf_counter() - start)
    return float(np.median(times))
