"""The figures of `depth-scaling`."""

from collections.abc import Iterator

import pandas as pd

from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import arm_colour, canvas, log_axis
from statelab.launch.analysis.results import Figure, Results


def draw(results: Results) -> Iterator[Figure]:
    if len(noisy := select(results.rows, arm="noisy")):
        yield _estimators(noisy)
    if len(select(results.rows, metric="forecast")):
        yield _forecasts(results)


def _estimators(rows: pd.DataFrame) -> Figure:
    drawing, (axes,) = canvas()
    axes.axline((0.5, 0.5), slope=1, color="0.7", lw=0.8)
    for (name, part), marker in zip(rows.groupby("estimator"), "o+x", strict=True):
        axes.plot(
            part["true_beta"].astype(float),
            part["value"],
            marker,
            color="0.2",
            mfc="none",
            ms=7,
            label=name,
        )
    axes.set(xlabel="true coupling, β", ylabel="estimated coupling", xlim=(0, 1), ylim=(0, 1))
    drawing.legend(loc="outside right upper")
    return Figure("estimators", "Three estimators on exact solutions with 3% noise.", drawing)


def _forecasts(results: Results) -> Figure:
    drawing, (axes,) = canvas()
    for arm in select(results.rows, metric="forecast")["arm"].unique():
        colour = arm_colour(arm)
        curves = select(results.rows, arm=arm).dropna(subset="h").astype({"h": int})
        error, forecast = (
            select(curves, metric=metric).pivot(index="h", columns="seed", values="value")
            for metric in ("error", "forecast")
        )
        axes.plot(forecast, color=colour, lw=0.7)[0].set_label(str(arm))
        axes.plot(error, ".", color=colour, ms=3)
    sealed = next(p for p in results.predictions["prediction"] if "forecast" in p)
    axes.axvspan(*sealed["forecast"]["window"], color="0.93", zorder=0)
    log_axis(axes.xaxis)
    log_axis(axes.yaxis)
    lowest = select(results.rows, metric="error")["value"].min()
    axes.set(
        xlabel="links followed, h", ylabel="error, 1 − cosine", ylim=(max(lowest / 2, 1e-9), 4)
    )
    drawing.legend(loc="outside right upper")
    caption = "Each seed's error (points), and the forecast sealed from the shaded depths (lines)."
    return Figure("forecasts", caption, drawing)
