"""Errors on this backend, against the float64 loops that the tests use."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.scans import cases, oracle
from benchmarks.scans.problems import Shape
from benchmarks.table import header, row
from ssm_hybrid import scan


def accuracy(shapes: Sequence[Shape], rounds: int) -> None:
    """The largest relative error of outputs, state or any gradient; each round is a new seed."""
    header("function", "input", "B, T, H, D", *cases.METHODS)
    for shape in shapes:
        for seeds in zip(*(_inputs(shape, seed) for seed in range(rounds)), strict=True):
            errors = (
                max(scan_error(name, x, method) for name, _, x in seeds) for method in cases.METHODS
            )
            row(*seeds[0][:2], shape, *(f"{error:.0e}" for error in errors))


def _inputs(shape: Shape, seed: int) -> Iterator[tuple[str, str, dict[str, Any]]]:
    def make(name: str, decay: str | None = "scalar") -> dict[str, Any]:
        B, T, H, D = shape
        return cases.make(name, B=B, T=T, H=H, K=D, V=D, decay=decay, extras="state", seed=seed)

    for name in cases.AFFINE:
        yield name, "complex", make(name, "complex")
    for name in cases.CHUNKED:
        yield name, "per-channel gates", make(name, "channel")
    yield "delta_rule", "random", make("delta_rule")
    for gate in (-1e4, -1e9, -np.inf):
        x = make("delta_rule")
        x["log_decay"][:, shape[1] // 3] = gate
        yield "delta_rule", f"one gate of {gate:.0e}", x
    x = make("delta_rule")
    x["k"][:], x["beta"][:], x["log_decay"][:] = x["k"][:, :1], 2, 0
    yield "delta_rule", "identical keys, β = 2", x
    x = make("delta_rule")
    yield "delta_rule", "bfloat16", x | {name: x[name].astype(jnp.bfloat16) for name in "qkv"}


def scan_error(name: str, inputs: dict[str, Any], method: str | None) -> float:
    """The largest error of one scan's outputs, state and gradients."""
    cotangents = cases.cotangents_for(name, inputs)
    actual = cases.compiled(getattr(scan, name), jit=jax.jit, method=method)(inputs, cotangents)
    return largest_error(actual, oracle.solve(name, inputs, *cotangents))


def largest_error(actual: Any, expected: Any) -> float:
    """Over two trees of arrays, each relative to the expected array's norm."""
    errors = jax.tree.map(
        lambda x, y: np.linalg.norm(oracle.widen(x) - y) / np.linalg.norm(y), actual, expected
    )
    # A NaN must win the comparison, not slip through it.
    return float(np.nan_to_num(jax.tree.leaves(errors), nan=np.inf, posinf=np.inf).max())
