"""Retrieval by load and by depth, and alignment against size and against the accuracy gap."""

import itertools
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import stats

from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import canvas, log_axis, shades
from statelab.launch.analysis.results import Figure
from statelab.launch.studies.pretrained import tables


def draw(rows: pd.DataFrame) -> Iterator[Figure]:
    for length, cells in tables.accuracies(rows).groupby("L"):
        yield _retrieval(cells, tables.models(rows), length)
    if len(pairs := tables.pairs(rows)):
        yield _alignment(pairs)


def _retrieval(cells: pd.DataFrame, models: pd.DataFrame, length: int) -> Figure:
    drawing, panels = canvas(2, width=10)
    cells = cells.assign(right=(cells["value"] * cells["instances"]).round())
    for family, style in shades(models["family"]).items():
        colour = style["color"]
        by_size = select(models, family=family).sort_values("parameters", ascending=False)
        for arm, marker in zip(by_size.index, itertools.cycle("osD^vP")):
            for axes, column in zip(panels, ("N", "depth"), strict=True):
                sums = select(cells, arm=arm).groupby(column)[["right", "instances"]].sum()
                x, (right, total) = sums.index.astype(float), sums.astype(float).to_numpy().T
                band = stats.beta.interval(0.95, right + 0.5, total - right + 0.5)
                axes.fill_between(x, *band, color=colour, alpha=0.1, lw=0)
                (line,) = axes.plot(x, right / total, marker=marker, ms=5, lw=1, color=colour)
            line.set_label(arm)
    log_axis(panels[0].xaxis)
    panels[0].set(xlabel="facts, N", ylabel="accuracy", xticks=np.unique(cells["N"].astype(int)))
    panels[1].set(xlabel="share of the filler before the facts")
    top = max(axes.get_ylim()[1] for axes in panels)
    for axes in panels:
        axes.set_ylim(0, top)
    drawing.legend(loc="outside right upper")
    caption = f"Exact retrieval in {length} tokens, pooled over depths (left) and loads (right)."
    return Figure(f"retrieval-{length}", f"{caption} Bands are 95% intervals.", drawing)


def _alignment(pairs: pd.DataFrame) -> Figure:
    drawing, (by_size, by_gap) = canvas(2, width=10)
    for families, style in shades(pairs["families"]).items():
        part, colour = select(pairs, families=families), style["color"]
        by_size.scatter(part["smaller"] / 1e6, part["alignment"], color=colour, label=families)
        by_gap.scatter(part["alignment"], part["gap"].astype(float), color=colour)
    log_axis(by_size.xaxis)
    by_size.set(
        xlabel="the smaller model's parameters, in millions", ylabel="shared nearest neighbours"
    )
    by_gap.set(xlabel="shared nearest neighbours", ylabel="accuracy gap")
    drawing.legend(loc="outside right upper")
    caption = "A point for each pair of models. The gap is taken at L=896, N=16 and depth 0.1."
    return Figure("alignment", caption, drawing)
