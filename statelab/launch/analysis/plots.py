"""What every study's figures share, and the loss curves that every report shows."""

import itertools
from collections.abc import Iterable, Iterator

import matplotlib
import matplotlib.figure
from matplotlib.axes import Axes

from statelab.launch.analysis.claims import split
from statelab.launch.analysis.results import Figure, Results

STYLE = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "text.parse_math": False,  # an arm's name may hold dollar signs
}


def canvas(
    columns: int = 1, width: float = 7.5, height: float = 3.8
) -> tuple[matplotlib.figure.Figure, list[Axes]]:
    drawing = matplotlib.figure.Figure(figsize=(width, height), layout="constrained")
    return drawing, list(drawing.subplots(1, columns, squeeze=False)[0])


def colours(names: Iterable[object]) -> dict[object, str]:
    cycle = itertools.cycle(matplotlib.rcParams["axes.prop_cycle"].by_key()["color"])
    return dict(zip(dict.fromkeys(names), cycle, strict=False))


def log_axis(axis: matplotlib.axis.Axis, base: int = 10) -> None:
    """A logarithmic axis with plain tick labels."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)  # type: ignore[attr-defined]
    axis.set_major_formatter("{x:g}")
    axis.set_minor_locator(matplotlib.ticker.NullLocator())


def loss_figures(results: Results) -> Iterator[Figure]:
    if results.losses.empty:
        return
    drawing, (axes,) = canvas()
    colour = colours(results.rows["arm"])
    for arm, of_arm in results.losses.groupby("arm", sort=False):
        for _, curve in split(of_arm, ["seed"]):
            (line,) = axes.plot(curve["step"], curve["loss"], color=colour[arm], lw=0.9, alpha=0.7)
        line.set_label(str(arm))
    if (results.losses["loss"] > 0).any():
        log_axis(axes.yaxis)
    axes.set(xlabel="step", ylabel="training loss")
    drawing.legend(loc="outside right upper")
    yield Figure("loss", "Training loss, a line for each seed.", drawing)
