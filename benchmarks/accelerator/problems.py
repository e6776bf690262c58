"""Each primitive's shapes in the papers, and seeded inputs for them."""

from typing import Any

import numpy as np

from benchmarks.scans import cases
from benchmarks.scans.problems import LARGE, Shape, diagonal_problem

S5 = (256, 40, 2, 32)
# B, T, H, D; but B, T, D for `linear_scan`, and B, queries, d for `power_read`.
SHAPES: dict[str, list[Shape]] = {
    "linear_scan": [(256, 40, 256)],
    "matrix_scan": [(256, 40, 1, 16)],  # in no paper: S5's batch, with NCR's operators
    "linear_attention": [S5],
    "delta_rule": [S5, (256, 512, 2, 32), (64, 512, 1, 8), (32, 224, 1, 64)],
    "delta_product": [S5],
    "power_read": [(256, 8, 16)],
}
GATED = "gated delta_rule"
TIMED = SHAPES | {GATED: LARGE}
FACTORS, DEPTH = 4, 1021


def inputs(name: str, shape: Shape) -> dict[str, Any]:
    """In float32. The papers' models have no gates."""
    if name == "linear_scan":
        return diagonal_problem(shape)[0]
    if name == "power_read":
        rng, (batch, _, d) = np.random.default_rng(0), shape
        # Rotations keep every direction alive, and this gain overflows a plain float32 power.
        Z = 1.25 * np.linalg.qr(rng.standard_normal((batch, d, d), np.float32)).Q
        return {"Z": Z, "q": rng.standard_normal(shape, np.float32)}
    B, T, H, D = shape
    decay = "scalar" if name == GATED else None
    return cases.make(name.split()[-1], B=B, T=T, H=H, K=D, V=D, n=FACTORS, decay=decay)
