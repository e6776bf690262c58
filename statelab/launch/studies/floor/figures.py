"""The panels of the hybrid paper's Figure 4, and the alignment of Experiment D."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import Incomplete, Vacuous, select, split
from statelab.launch.analysis.plots import (
    arm_colour,
    arm_style,
    band,
    bands_by_arm,
    canvas,
    log_axis,
    seed_bars,
)
from statelab.launch.analysis.results import Figure
from statelab.launch.studies.floor import bounds, claims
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
    bands_by_arm(left, rows, "error", "N", xlabel="bindings, N", ylabel="share of wrong answers")
    drawing.legend(loc="outside right upper")
    bands_by_arm(right, rows, "log_loss", "N", xlabel="bindings, N", ylabel="log-loss in bits")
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
                band(left, of_arm, "N", color=arm_colour(arm), ls=":", lw=0.9)
            caption += f" Dotted: {name}."
    if "collisions" in changed:
        for axes, floor in zip(
            (left, right), bounds.collision_floor(changed["collisions"]), strict=True
        ):
            axes.axhline(floor, **FLOOR)
        caption += " Dashed: the floor that no model can beat."
    return Figure(describe("recall", changed), caption, drawing)


def _collapse(rows: pd.DataFrame) -> Figure:
    bits = claims.fitted_bits(rows)
    drawing, panels = canvas(2, width=10.5)
    floors = {"error": bounds.fano_floor, "log_loss": bounds.shannon_floor}
    for axes, (metric, floor) in zip(panels, floors.items(), strict=True):
        for arm in (arm for arm in claims.PURE if arm in set(rows["arm"])):
            found = select(rows, arm=arm, metric=metric)
            x = bounds.load_ratio(found["N"].astype(float), claims.scalars(rows, arm), bits)
            band(axes, found.assign(x=x), "x", **arm_style(arm))
        log_axis(axes.xaxis, base=2)
        x = np.geomspace(*axes.get_xlim(), 200)
        axes.plot(x, floor(x), **FLOOR)
        axes.set(xlabel="bits to store over bits of state, x", ylabel=metric.replace("_", " "))
    drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    caption = (
        f"The pure states against x = 8N/(m·p_eff), with p_eff = {bits:.2f} bits a scalar fitted "
        f"on {claims.FITTED}. Dashed: the Fano and Shannon floors of a state that holds that much."
    )
    return Figure("collapse", caption, drawing)


def _alignment(rows: pd.DataFrame) -> Figure:
    drawing, panels = canvas(2, width=10.5)
    labels = {"mutual_knn": "shared nearest neighbours", "linear_cka": "linear kernel alignment"}
    for axes, (metric, label) in zip(panels, labels.items(), strict=True):
        groups = select(rows, metric=metric).groupby(["arm", "checkpoint"], sort=False)["value"]
        seed_bars(axes, {"\n".join(name): values for name, values in groups})
        axes.set(ylabel=label)
    return Figure("alignment", "Alignment of the delta block with the attention block.", drawing)
