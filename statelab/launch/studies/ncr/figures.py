"""The NCR report's figures, for one K."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.patches import Circle

from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import arm_style, canvas, log_axis, shades
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.studies.ncr.claims import RECOVERED
from statelab.launch.studies.ncr.depths import HOLDS, Grid
from statelab.tasks.cycle import KCycle


def draw(results: Results) -> Iterator[Figure]:
    grid = Grid(int(results.rows["K"].iloc[0]))
    yield recovery(results.rows)
    if len(locks := select(results.predictions, arm="ncr")):
        yield _locked(select(results.rows, arm="ncr"), grid)
        yield _eigenvalues(locks, grid)


def _curves(rows: pd.DataFrame, metric: str) -> pd.DataFrame:
    """A row for each depth and a column for each seed."""
    curves = select(rows, metric=metric).pivot(index="h", columns="seed", values="value")
    return curves.set_axis(curves.index.astype(int))


def _depth_axis(axes: Axes, grid: Grid) -> None:
    log_axis(axes.xaxis)
    axes.set_xticks([1, 3, *(m * grid.K - 3 for m in (1, 2, 4, 8, 16, 32, 64, 128))])
    axes.set_xlabel("links followed, h")
    axes.axvspan(1, 3, color="0.93", zorder=0)
    axes.axvline(grid.star, color="0.6", lw=0.8, ls=":")


def recovery(rows: pd.DataFrame) -> Figure:
    grid = Grid(int(rows["K"].iloc[0]))
    drawing, (axes,) = canvas()
    for arm in rows["arm"].unique():
        curves, style = _curves(select(rows, arm=arm), RECOVERED), arm_style(arm)
        axes.plot(curves, color=style["color"], lw=0.6, alpha=0.3)
        axes.plot(curves.median(axis=1), lw=1.8, markevery=0.08, **style)
    axes.axhline(HOLDS, color="0.6", lw=0.8, ls=":")
    chance = KCycle(grid.K, grid.K).chance[RECOVERED]
    axes.axhline(chance, color="0.6", lw=0.8, ls="--", label="a random entity")
    axes.set(ylabel="share of reads with cosine above 0.9", ylim=(-0.03, 1.03))
    _depth_axis(axes, grid)
    drawing.legend(loc="outside right upper")
    caption = (
        "Recovery against depth: a thin line for each seed, and the median. Training saw only "
        f"the shaded depths. Dotted lines mark 0.9, and the depth of comparison, h={grid.star}."
    )
    return Figure("recovery", caption, drawing)


def _locked(rows: pd.DataFrame, grid: Grid) -> Figure:
    drawing, (axes,) = canvas()
    measured, locked, leaky = (_curves(rows, f"{of}mean_cos") for of in ("", "locked_", "leaky_"))
    for seed, style in shades(measured.columns).items():
        colour = style["color"]
        axes.plot(measured[seed], color=colour, lw=1.3, label=f"seed {seed}")
        axes.plot(locked[seed], color=colour, lw=1, ls="--")
        axes.plot(leaky[seed], "o", color=colour, ms=4, mfc="none")
    axes.set(ylabel="mean cosine with the answer")
    _depth_axis(axes, grid)
    if len(measured.columns) <= 10:
        drawing.legend(loc="outside right upper")
    caption = (
        "NCR's measured curves (solid) against those sealed from calibration episodes: the "
        "published predictor (dashed), and the one with leakage (circles)."
    )
    return Figure("locked", caption, drawing)


def _eigenvalues(locks: pd.DataFrame, grid: Grid) -> Figure:
    drawing, (whole, near) = canvas(columns=2)
    whole.add_patch(Circle((0, 0), 1, fill=False, color="0.75", lw=0.8))
    turn = 2 * np.pi / grid.K
    roots = np.exp(1j * turn * np.arange(grid.K))
    whole.plot(roots.real, roots.imag, "o", color="0.4", mfc="none", ms=11)
    colour = {seed: style["color"] for seed, style in shades(locks["seed"]).items()}
    for seed, lock in zip(locks["seed"], locks["prediction"], strict=True):
        values = np.array([1, 1j]) @ lock["eigenvalues"]
        drift = (np.angle(values) + turn / 2) % turn - turn / 2
        whole.plot(values.real, values.imag, ".", color=colour[seed], ms=5)
        near.plot(1000 * drift, np.abs(values), ".", color=colour[seed], ms=5)
    whole.set(aspect="equal", xlabel="real part", ylabel="imaginary part")
    near.set(xlabel="phase from the nearest root (mrad)", ylabel="modulus")
    caption = (
        "Eigenvalues of the written operators within the entities' span, divided by their scale, "
        f"on the unit circle with the {grid.K} roots of unity (left) and magnified (right). "
        "A colour for each seed."
    )
    return Figure("eigenvalues", caption, drawing)
