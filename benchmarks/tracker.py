"""The subspace tracker beside a full SVD: time against size, and error as the gap closes.

python -m benchmarks.tracker
"""

import functools

import click
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from benchmarks.timing import median_ms
from ssm_hybrid.memory import Tracker, grassmann_distance, spectral_gap, top_subspace
from statelab.launch.terminal import print_table


def walk(d: int, rank: int, gap: float, steps: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A matrix whose top singular values run from 10 to 6, and unit keys and values to add."""
    rng = np.random.default_rng(0)
    u, v = np.linalg.qr(rng.standard_normal((2, d, d))).Q
    spectrum = np.r_[np.linspace(10, 6, rank), np.linspace(6 - gap, 0.05, d - rank)]
    writes = rng.standard_normal((2, steps, d))
    keys, values = writes / np.linalg.norm(writes, axis=-1, keepdims=True)
    return (u * spectrum @ v.T).astype("f"), keys.astype("f"), values.astype("f")


def milliseconds(d: int, rank: int) -> dict[str, float]:
    matrix, (key,), (value,) = walk(d, rank, gap=5, steps=1)
    tracker, written = Tracker(rank), matrix + np.outer(value, key)
    on_device, svd = jnp.asarray(written), jax.jit(top_subspace, static_argnums=1)
    last = jax.device_put(top_subspace(matrix, rank, tracker.spare))
    jobs = {
        "tracker": functools.partial(tracker.step, last, on_device, jnp.asarray(key)),
        "jax": functools.partial(svd, on_device, rank),
        "numpy": functools.partial(top_subspace, written, rank),
    }
    return median_ms(jobs, rounds=1 if d > 512 else 3)


def errors(d: int, rank: int, gap: float, steps: int) -> list[str]:
    """Against a float64 SVD, at ten points of a run that is never corrected."""
    matrix, keys, values = walk(d, rank, gap, steps)
    tracker, found = Tracker(rank), []
    tracked = tracker.start(jnp.asarray(matrix))
    for step, (key, value) in enumerate(zip(keys, values, strict=True), 1):
        previous, matrix = matrix, matrix + np.outer(value, key)
        before, tracked = tracked, tracker.step(tracked, matrix, key)
        if step % (steps // 10) == 0:
            was, now = (top_subspace(m.astype(float), rank, 1) for m in (previous, matrix))
            old, new, exact_old, exact_new = (
                np.asarray(s.basis, float)[:, :rank] for s in (before, tracked, was, now)
            )
            turn = grassmann_distance(exact_old, exact_new)
            off = abs(grassmann_distance(old, new) - turn)
            gap_now = spectral_gap(now.spectrum, rank)
            found.append([gap_now, grassmann_distance(new, exact_new), turn, off])
    gaps, angles, turns, offs = np.transpose(found)
    return [f"{x:.2g}" for x in (gap, gaps.min(), angles.max(), np.median(turns), offs.max())]


@click.command(help=__doc__)
@click.option("--sizes", default="32,128,512,1024")
@click.option("--rank", default=16)
def main(sizes: str, rank: int) -> None:
    times, rows = {int(d): milliseconds(int(d), rank) for d in sizes.split(",")}, []
    for d, ms in times.items():
        svd = min(ms["jax"], ms["numpy"])
        rows.append([str(d), f"{ms['tracker']:.3g}", f"{svd:.3g}", f"{svd / ms['tracker']:.1f}×"])
    print_table(["d", "Tracker, ms", "Faster of JAX's and NumPy's SVD, ms", "Ratio"], rows)
    if len(large := [d for d in times if d >= 512]) > 1:
        slope = stats.linregress(np.log(large), np.log([times[d]["tracker"] for d in large])).slope
        print(f"From d=512, a step's time grows as d^{slope:.1f}")
    print_table(
        ["First gap", "Least gap", "Worst error, rad", "Median μΔ", "Worst error in μΔ"],
        [errors(512, rank, gap, steps=100) for gap in (5, 3, 1, 0.1, 0.001)],
    )


if __name__ == "__main__":
    main()
