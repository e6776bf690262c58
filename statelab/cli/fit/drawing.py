"""The figure of `statelab fit`: a panel for each curve.

It does without the reports' plotting helpers, whose import of pandas would add a third to a run.
"""

import io
import math
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
from etils import epath
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from ncr.scaling.curve import Curve
from ncr.scaling.families import FAMILIES
from ncr.scaling.forecast import Forecast
from ncr.scaling.ranking import Ranking
from statelab.cli.fit.curves import Source
from statelab.data.files import write_file
from statelab.launch.errors import InputError

CREATOR = "statelab fit"  # stored in each figure, so that only our own is ever replaced
FORMATS = ("png", "svg", "pdf")
COLOURS = {family: f"C{index}" for index, family in enumerate(FAMILIES)}


def check_target(path: epath.Path) -> None:
    if path.suffix[1:].lower() not in FORMATS:
        raise InputError(f"--plot must end in .{', .'.join(FORMATS)}, unlike {path}")
    if path.exists() and CREATOR.encode() not in path.read_bytes():
        raise InputError(f"{path} exists and was not drawn by {CREATOR}; choose another --plot")


def draw(
    path: epath.Path, source: Source, rankings: dict[str, Ranking], forecasts: dict[str, Forecast]
) -> None:
    across = min(len(source.curves), 3 if len(source.curves) > 4 else 2)
    down, image = math.ceil(len(source.curves) / across), io.BytesIO()
    with matplotlib.rc_context({"text.parse_math": False}):  # names may hold dollar signs
        size = (2 + 4.5 * across, 0.4 + 3.6 * down)
        drawing = matplotlib.figure.Figure(figsize=size, layout="constrained")
        handles: dict[str, Artist] = {}
        for place, (group, curve) in enumerate(source.curves.items(), start=1):
            axes = drawing.add_subplot(down, across, place)
            axes.set(title=group, xlabel=source.x, ylabel=source.y)
            _panel(axes, curve, rankings.get(group), forecasts.get(group))
            drawn, labels = axes.get_legend_handles_labels()
            handles |= zip(labels, drawn, strict=True)
        if handles:
            shown = list(handles.values())
            drawing.legend(handles=shown, loc="outside right upper", title="solid: best or tied")
        drawing.savefig(
            image, format=path.suffix[1:].lower(), dpi=120, metadata={"Creator": CREATOR}
        )
    write_file(path, image.getvalue())


def _panel(axes: Axes, curve: Curve, ranking: Ranking | None, forecast: Forecast | None) -> None:
    axes.plot(curve.depths, curve.values, ".", color="0.25", ms=4, rasterized=len(curve) > 2000)
    axes.spines[["top", "right"]].set_visible(False)
    for axis, scale, numbers in (
        (axes.xaxis, axes.set_xscale, curve.depths),
        (axes.yaxis, axes.set_yscale, curve.values),
    ):
        if 0 < 20 * numbers.min() < numbers.max():
            scale("log", subs=[])
            axis.set_major_formatter("{x:g}")
    axes.set(xlim=axes.get_xlim(), ylim=axes.get_ylim())  # a poor fit must not stretch the view
    if ranking is None:
        return
    spacing: Any = np.geomspace if axes.get_xscale() == "log" else np.linspace
    depths = spacing(curve.depths[0], curve.depths[-1], 300)
    for fit in reversed(ranking.fits):
        style = {"lw": 1.6} if fit.name in ranking.tied else {"lw": 0.8, "ls": "--"}
        axes.plot(depths, fit(depths), color=COLOURS[fit.name], label=fit.name, **style)
    if forecast:
        later = depths[depths >= forecast.window[1]]
        low, high = np.quantile(forecast(later, forecast.draws), [0.025, 0.975], axis=0)
        shade = {"color": COLOURS[forecast.family], "alpha": 0.25, "lw": 0}
        axes.fill_between(later, low, high, label="sealed, 95%", **shade)  # type: ignore[arg-type]
        axes.axvspan(*forecast.window, color="0.93", zorder=0, label="fitted depths")
