"""Recall, the gap, and what each kind of token does to the subspace."""

from collections.abc import Iterator

import pandas as pd

from statelab.launch.analysis.claims import select
from statelab.launch.analysis.plots import arm_style, band, canvas, confidence, log_axis, shades
from statelab.launch.analysis.results import Figure
from statelab.launch.studies.gating.noise.stream import KINDS

PANELS = {
    "No gate": ("delta", "titans", "yaad", "huber"),
    "Write if μΔ is large": ("gate", "gate-smooth", "gate-adaptive", "gate-huber", "random"),
    "Write if μΔ is small": ("gate-reverse", "size-reverse", "random-reverse"),
}
WATCHED = ("huber", "gate", "gate-reverse")


def draw(rows: pd.DataFrame) -> Iterator[Figure]:
    yield _recall(rows)
    if arms := [arm for arm in WATCHED if arm in set(rows["arm"])]:
        yield _gaps(rows, arms)
    if arms := [arm for arm in arms if arm.startswith("gate")]:
        yield _turns(rows, arms)


def _recall(rows: pd.DataFrame) -> Figure:
    drawing, panels = canvas(len(PANELS), width=11, height=4.2)
    recall = dict(list(select(rows, metric="recall").groupby("arm")))
    for axes, (title, arms) in zip(panels, PANELS.items(), strict=True):
        for arm in filter(recall.__contains__, (*arms, "never")):
            band(axes, recall[arm], "amplitude", confidence, **arm_style(arm))
        log_axis(axes.xaxis)
        axes.set(xlabel="distractor amplitude", ylim=(-0.02, 1.02), title=title)
        if axes.lines:
            axes.legend(loc="lower left")
    panels[0].set(ylabel="recall")
    return Figure("recall", "Means over seeds, with 95% intervals.", drawing)


def _gaps(rows: pd.DataFrame, arms: list[str]) -> Figure:
    drawing, panels = canvas(len(arms), width=11, height=3.4)
    for axes, arm in zip(panels, arms, strict=True):
        gaps = select(rows, arm=arm, metric="gap")
        for amplitude, style in shades(gaps["amplitude"]).items():
            part = select(gaps, amplitude=amplitude)
            band(axes, part, "step", confidence, label=f"{amplitude:g}", **style)
        axes.set(xlabel="tokens read", ylim=0, title=arm)
    panels[0].set(ylabel="spectral gap")
    drawing.legend(
        *panels[0].get_legend_handles_labels(), title="amplitude", loc="outside right upper"
    )
    return Figure("gap", "The gap below the stored pairs, by a full SVD.", drawing)


def _turns(rows: pd.DataFrame, arms: list[str]) -> Figure:
    drawing, panels = canvas(len(arms), width=9, height=3.4)
    for axes, arm in zip(panels, arms, strict=True):
        for kind, style in shades(KINDS).items():
            turns = select(rows, arm=arm, metric=f"turn_{kind}").groupby("amplitude")["value"]
            axes.plot(turns.median().index.astype(float), turns.median(), label=kind, **style)
        threshold = select(rows, arm=arm, metric="tuned_threshold")["value"].iloc[0]
        axes.axhline(threshold, color="grey", ls=":", label="threshold")
        log_axis(axes.xaxis)
        log_axis(axes.yaxis)
        axes.set(xlabel="distractor amplitude", title=arm)
    panels[0].set(ylabel="median turn, μΔ (rad)")
    drawing.legend(*panels[0].get_legend_handles_labels(), loc="outside right upper")
    return Figure("turn", "What the gate sees for each kind of token.", drawing)
