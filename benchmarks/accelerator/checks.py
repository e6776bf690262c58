"""Every primitive's outputs and gradients on this backend, against float64 loops on the host."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from benchmarks.accelerator import problems
from benchmarks.accelerator.worker import Row, Trial
from benchmarks.scans import cases, oracle
from benchmarks.scans.accuracy import largest_error, scan_error
from ncr.power import power_read

COLUMNS = ("function", "case", "error", "limit", "passed")
LIMIT = 1e-4  # float32 rounding stays below this, and TF32 or bfloat16 products do not
DEEP_LIMIT = 1e-3  # a power's error grows with its depth


def trials() -> Iterator[Trial]:
    """The defaults on inputs that are timed, then each method with every option at once."""
    wanted = [(name, None) for name in problems.SHAPES]
    wanted += [(name, method) for name in cases.AFFINE + cases.CHUNKED for method in cases.METHODS]
    for name, method in wanted:
        labels = {"function": name, "case": f"{method}, every option" if method else "defaults"}
        yield Trial(labels, functools.partial(check, name, method))


def check(name: str, method: str | None) -> Row:
    if method:
        inputs = cases.full(name, T=150, K=16, V=16)  # several chunks, the last one partial
    else:
        inputs = problems.inputs(name, (2, *problems.SHAPES[name][0][1:]))
    if name == "power_read":
        error, limit = _power_error(inputs), DEEP_LIMIT
    else:
        error, limit = scan_error(name, inputs, method), LIMIT
    shown = error if math.isfinite(error) else "not finite"  # JSON has no infinity
    return {"error": shown, "limit": limit, "passed": error <= limit}


def _power_error(inputs: dict[str, Any]) -> float:
    rng, shape = np.random.default_rng(1), inputs["q"].shape
    cotangents = [rng.standard_normal(size, np.float32) for size in (shape, shape[:-1])]
    read = functools.partial(power_read, h=problems.DEPTH)
    expected = _power_loop(*map(oracle.widen, (inputs["Z"], inputs["q"], *cotangents)))
    # A read that is not differentiated takes a path of its own.
    actual = read(**inputs), cases.compiled(read, jit=jax.jit)(inputs, cotangents)
    return largest_error(actual, (expected[:2], expected))


def _power_loop(
    Z: np.ndarray, q: np.ndarray, d_direction: np.ndarray, d_log_gain: np.ndarray
) -> tuple[np.ndarray, np.ndarray, dict[str, np.ndarray]]:
    """(direction, log-gain, gradients), one product at a time."""
    path = [q]
    for _ in range(problems.DEPTH):
        path.append(path[-1] @ Z.mT)
    norm = np.linalg.norm(path[-1], axis=-1, keepdims=True)
    direction = path.pop() / norm
    along = d_log_gain[..., None] - np.sum(d_direction * direction, axis=-1, keepdims=True)
    dx, dZ = (d_direction + along * direction) / norm, np.zeros_like(Z)
    for x in reversed(path):
        dx, dZ = dx @ Z, dZ + dx.mT @ x
    return direction, np.log(norm[..., 0]), {"Z": dZ, "q": dx}
