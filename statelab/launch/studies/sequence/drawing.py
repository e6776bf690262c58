"""The plots that the sequence studies share."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import log_axis


def band(axes: Axes, rows: pd.DataFrame, along: str, stretch: float = 1, **style: Any) -> None:
    """The mean over seeds against a condition, in a band from the least seed to the greatest."""
    values = rows.groupby(along)["value"]
    x = stretch * values.mean().index.to_numpy(float)
    style.setdefault("marker", "o")
    (line,) = axes.plot(x, values.mean(), ms=3, **style)
    axes.fill_between(x, values.min(), values.max(), color=line.get_color(), alpha=0.15, lw=0)
    log_axis(axes.xaxis, base=2)


def bands_by_arm(axes: Axes, rows: pd.DataFrame, metric: str, along: str, colour: dict) -> None:
    for arm, of_arm in select(rows, metric=metric).groupby("arm", sort=False):
        band(axes, of_arm, along, color=colour[arm], label=arm)
    axes.set(xlabel=along, ylabel=metric.replace("_", " "))


def seed_bars(axes: Axes, groups: dict[str, pd.Series]) -> None:
    """A bar for each group's mean, with a dot for each seed."""
    for place, values in enumerate(groups.values()):
        axes.bar(place, values.mean(), color="C0", alpha=0.4)
        axes.plot([place] * len(values), values, "o", ms=3, color="C0")
    axes.set_xticks(range(len(groups)), list(groups))
