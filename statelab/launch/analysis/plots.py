"""What every study's figures share, and the loss curves that every report shows."""

import contextlib
import contextvars
import io
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import matplotlib
import matplotlib.figure
import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from statelab.launch.analysis.claims import interval, select, split
from statelab.launch.analysis.results import Figure, Results

_STYLE: Any = {
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlesize": 11,
    "legend.frameon": False,
    "legend.fontsize": 9,
    "legend.handlelength": 3,
    "text.parse_math": False,  # an arm's name may hold dollar signs
    "pdf.fonttype": 42,  # publishers refuse Type 3
    "svg.hashsalt": "statelab",
}
_PAIRS = matplotlib.color_sequences["tab20"]
_COLOURS = [*_PAIRS[::2], *_PAIRS[1::2]]
# Lines that coincide still show through each other's gaps, and their hollow markers nest.
_DASHES = ((0, (4, 2)), (0, (1, 1.5)), (0, (6, 3, 1, 3)), (0, (2, 3)), (0, (3, 5)))
_MARKERS = (("o", 9.5), ("s", 6), ("^", 4), ("D", 7.5), ("v", 10), ("x", 5), ("+", 10))

_arms = contextvars.ContextVar[list[object]]("arms")


@contextlib.contextmanager
def drawing_arms(arms: Iterable[object]) -> Iterator[None]:
    """Within it, each arm looks the same in every figure."""
    token = _arms.set(list(dict.fromkeys(arms)))
    try:
        with matplotlib.rc_context(_STYLE):
            yield
    finally:
        _arms.reset(token)


def arm_colour(arm: object) -> Any:
    return _COLOURS[_place(arm) % len(_COLOURS)]


def arm_style(arm: object) -> dict[str, Any]:
    place = _place(arm)
    marker, size = _MARKERS[place % len(_MARKERS)]
    line = {"color": arm_colour(arm), "ls": _dashes(place), "label": arm}
    return line | {"marker": marker, "ms": size, "mfc": "none"}


def _dashes(place: int) -> Any:
    """Only the first line, which lies under the rest, is solid."""
    return _DASHES[(place - 1) % len(_DASHES)] if place else "-"


def _place(arm: object) -> int:
    arms = _arms.get([])
    return arms.index(arm) if arm in arms else len(arms)


def shades[Name](names: Iterable[Name]) -> dict[Name, dict[str, Any]]:
    """Styles for what is not an arm, such as seeds, in colours that no arm has."""
    names = list(dict.fromkeys(names))
    colours = matplotlib.colormaps["viridis"](np.linspace(0, 0.85, len(names)))
    return {name: {"color": colours[i], "ls": _dashes(i)} for i, name in enumerate(names)}


def canvas(
    columns: int = 1, width: float = 7.5, height: float = 3.8
) -> tuple[matplotlib.figure.Figure, list[Axes]]:
    drawing = matplotlib.figure.Figure(figsize=(width, height), layout="constrained")
    return drawing, list(drawing.subplots(1, columns, squeeze=False)[0])


def rendered(drawing: matplotlib.figure.Figure) -> dict[str, bytes]:
    """By suffix. The files have no dates, so that the same results give the same bytes."""
    files = {}
    for suffix, metadata in {
        "png": {},
        "pdf": {"CreationDate": None},
        "svg": {"Date": None},
    }.items():
        drawing.savefig(file := io.BytesIO(), format=suffix, dpi=120, metadata=metadata)
        drawing.set_layout_engine("none")  # the first layout serves the rest
        files[suffix] = file.getvalue()
    return files


class _RoundNumbers(ticker.LogLocator):
    """A narrow range may hold no power of the base, and still needs numbers."""

    def tick_values(self, vmin: float, vmax: float) -> Any:
        ticks = super().tick_values(vmin, vmax)
        for finer in ticker.LogLocator(subs=(1, 2, 5)), ticker.MaxNLocator(4):
            if sum(vmin <= tick <= vmax for tick in ticks) < 3:
                ticks = finer.tick_values(vmin, vmax)
        return ticks


def log_axis(axis: matplotlib.axis.Axis, base: int = 10) -> None:
    """A logarithmic axis with plain tick labels."""
    getattr(axis.axes, f"set_{axis.axis_name}scale")("log", base=base)  # type: ignore[attr-defined]
    axis.set_major_locator(_RoundNumbers(base))
    axis.set_major_formatter("{x:,.10g}")
    axis.set_minor_locator(ticker.NullLocator())


def extremes(values: pd.Series) -> tuple[float, float]:
    return values.min(), values.max()


def confidence(values: pd.Series) -> tuple[float, float]:
    return interval(values)[1:] if len(values) > 1 else extremes(values)


def band(
    axes: Axes,
    rows: pd.DataFrame,
    along: str,
    ends: Callable[[pd.Series], tuple[float, float]] = extremes,
    **style: Any,
) -> None:
    """The mean over seeds against a condition, in a band between its `ends`."""
    if rows.empty:
        return
    groups = rows.groupby(along)["value"]
    at = groups.mean().index.to_numpy(float)
    (line,) = axes.plot(at, groups.mean(), **style)
    low, high = np.transpose([ends(values) for _, values in groups])
    axes.fill_between(at, low, high, color=line.get_color(), alpha=0.15, lw=0)


def bands_by_arm(axes: Axes, rows: pd.DataFrame, metric: str, along: str, **labels: str) -> None:
    """Against a size, on an axis of powers of two."""
    for arm, of_arm in select(rows, metric=metric).groupby("arm", sort=False):
        band(axes, of_arm, along, **arm_style(arm))
    log_axis(axes.xaxis, base=2)
    axes.set(**{"ylabel": metric.replace("_", " ")} | labels)


def seed_bars(axes: Axes, groups: dict[str, pd.Series], arm: str | None = None) -> None:
    """A bar for each group's mean, with a dot for each seed. A name may begin with its arm."""
    for place, (name, values) in enumerate(groups.items()):
        colour = arm_colour(arm or name.partition("\n")[0])
        axes.bar(place, values.mean(), color=colour, alpha=0.4)
        axes.plot([place] * len(values), values, "o", ms=3, color=colour)
    axes.set_xticks(range(len(groups)), list(groups))


def loss_figures(results: Results) -> Iterator[Figure]:
    if results.losses.empty:
        return
    drawing, (axes,) = canvas()
    for arm, of_arm in results.losses.groupby("arm", sort=False):
        style = {"color": arm_colour(arm), "ls": arm_style(arm)["ls"], "lw": 1.1, "alpha": 0.8}
        for _, curve in split(of_arm, ["seed"]):
            (line,) = axes.plot(curve["step"], curve["loss"], **style)
        line.set_label(str(arm))
    for step in (changes := set(results.stages["step"])):
        axes.axvline(step, color="0.75", lw=0.7, zorder=0)
    if (results.losses["loss"] > 0).any():
        log_axis(axes.yaxis)
    axes.set(xlabel="training step", ylabel="training loss")
    drawing.legend(loc="outside right upper", ncols=1 + results.losses["arm"].nunique() // 16)
    marks = " Grey lines mark where the curriculum changes the task." * bool(changes)
    yield Figure("loss", f"Training loss, a line for each seed.{marks}", drawing)
