"""The panels of the hybrid paper's Figure 4, and the alignment of Experiment D."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import Incomplete, Vacuous, select, split
from statelab.launch.analysis.plots import canvas, colours
from statelab.launch.analysis.results import Figure
from statelab.launch.studies.floor import bounds, claims
from statelab.launch.studies.sequence.drawing import band, bands_by_arm, seed_bars
from statelab.launch.workdir.store import describe

FLOOR: dict[str, Any] = {"color": "black", "ls": "--", "lw": 0.9}


def draw(rows: pd.DataFrame) -> Iterator[Figure]:
    main = select(rows, **claims.MAIN)
    for where, part in split(rows, list(claims.MAIN)):
        changed = {name: value for name, value in where.items() if value != claims.MAIN[name]}
        yield _recall(part, changed, main)
    with contextlib.suppress(Incomplete, Vacuous):  # without a fit there is no x to plot against
        yield _collapse(main)
    if len(select(main, metric="mutual_knn")):
        yield _alignment(main)


def _recall(rows: pd.DataFrame, changed: dict, main: pd.DataFrame) -> Figure:
    """A variant is drawn beside its contrast, or else beside the same arms on the main task."""
    drawing, (left, right) = canvas(2, width=10.5)
    colour = colours(pd.concat([main, rows])["arm"])
    bands_by_arm(left, rows, "error", "N", colour)
    drawing.legend(loc="outside right upper")
    bands_by_arm(right, rows, "log_loss", "N", colour)
    caption = "Error and log-loss (bits) against load: the mean, in a band that spans the seeds."
    contrasts = {
        "bindings next to the query": select(rows, metric="error_late"),
        "low overlap": select(rows, metric="error_low_overlap"),
        "the main task": select(main, metric="error")[: None if changed else 0],
    }
    for name, contrast in contrasts.items():
        contrast = contrast[contrast["arm"].isin(rows["arm"])]
        if len(contrast) and not caption.count("Dotted"):
            for arm, of_arm in contrast.groupby("arm"):
                band(left, of_arm, "N", color=colour[arm], ls=":", marker="")
            caption += f" Dotted: {name}."
    if "collisions" in changed:
        for axes, floor in zip(
            (left, right), bounds.collision_floor(changed["collisions"]), strict=True
        ):
            axes.axhline(floor, **FLOOR)
        caption += " Dashed: the floor that no model can beat."
    return Figure(describe("recall", changed), caption, drawing)


def _collapse(rows: pd.DataFrame) -> Figure:
    bits, colour = claims.fitted_bits(rows), colours(rows["arm"])
    drawing, panels = canvas(2, width=10.5)
    floors = {"error": bounds.fano_floor, "log_loss": bounds.shannon_floor}
    for axes, (metric, floor) in zip(panels, floors.items(), strict=True):
        for arm in (arm for arm in claims.PURE if arm in colour):
            stretch = float(bounds.load_ratio(1, claims.scalars(rows, arm), bits))
            label = arm if metric == "error" else None
            band(
                axes,
                select(rows, arm=arm, metric=metric),
                "N",
                stretch,
                color=colour[arm],
                label=label,
            )
        x = np.geomspace(*axes.get_xlim(), 200)
        axes.plot(x, floor(x), **FLOOR)
        axes.set(xlabel="load ratio x", ylabel=metric.replace("_", " "))
    drawing.legend(loc="outside right upper")
    caption = (
        f"The pure states against x = 8N/(m·p_eff), with p_eff = {bits:.2f} bits a scalar fitted "
        f"on {claims.FITTED}. Dashed: the Fano and Shannon floors of a state that holds that much."
    )
    return Figure("collapse", caption, drawing)


def _alignment(rows: pd.DataFrame) -> Figure:
    drawing, panels = canvas(2, width=10.5)
    for axes, metric in zip(panels, ("mutual_knn", "linear_cka"), strict=True):
        groups = select(rows, metric=metric).groupby(["arm", "checkpoint"], sort=False)["value"]
        seed_bars(axes, {"\n".join(name): values for name, values in groups})
        axes.set(ylabel=metric)
    return Figure("alignment", "Alignment of the delta block with the attention block.", drawing)
