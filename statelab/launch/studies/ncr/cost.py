"""Study `ncr-cost`: the time of a read against its depth (Axis B)."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import jax
import numpy as np
import pandas as pd
from ml_collections import ConfigDict
from scipy import stats

from ncr.arms import NCR, Arm, LoopedNCR
from statelab.launch.analysis.claims import Claim, Incomplete, Vacuous, Verdict, by_seed, select
from statelab.launch.analysis.plots import arm_style, canvas, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies.ncr import NCRStudy, claims, instruments
from statelab.launch.studies.ncr.depths import MAX_DEPTH
from statelab.launch.studies.timing import seconds
from statelab.launch.study import Cell, Row, Trained
from statelab.launch.training.evaluation import joined
from statelab.tasks.base import Task

COMPARED_AT = 1021
# Each read, and the arm whose weights it uses.
READS = {"ncr": "ncr", "loop": "ncr", "fwm": "fwm", "loopedvec": "loopedvec"}


def axis_b(rows: pd.DataFrame) -> Verdict:
    """Like the author's code, this decides on the ratio and reports the fits."""
    times = _median_times(rows)
    if COMPARED_AT not in times.index:
        raise Incomplete(f"there is no timing at h={COMPARED_AT}")
    accuracy = claims.separation(rows).label
    if accuracy == "LOSE":
        raise Vacuous("Axis A is a LOSE, and a fast wrong read is no result")
    looped = times.drop(columns="ncr")
    ratios = looped.min(axis=1) / times["ncr"]
    ratio, deepest = ratios[COMPARED_AT], times.index[-1]
    detail = f"{ratio:.1f}× faster than {looped.loc[COMPARED_AT].idxmin()} at h={COMPARED_AT}"
    if len(times) > 2:
        in_log = stats.linregress(np.log(times.index), times["ncr"]).rvalue ** 2
        in_h = min(stats.linregress(times.index, looped[read]).rvalue ** 2 for read in looped)
        detail += (
            f", {ratios[deepest]:,.0f}× the fastest at h={deepest:,}; "
            f"R² {in_log:.3f} in log h for ncr, at worst {in_h:.3f} in h for the rest"
        )
    label = "WIN" if ratio >= 10 else "TIE" if ratio > 1 else "LOSE"
    return Verdict(label, f"{detail}; Axis A on these seeds: {accuracy}")


def _median_times(rows: pd.DataFrame) -> pd.DataFrame:
    """Seconds, with a row for each depth and a column for each read."""
    depths = sorted(map(int, set(select(rows, metric="read_seconds").get("h", ()))))
    medians = {
        read: [by_seed(rows, arm, "read_seconds", read=read, h=h).median() for h in depths]
        for read, arm in READS.items()
    }
    return pd.DataFrame(medians, index=depths)


ARM_MEANINGS = NCRStudy.arm_meanings
SETTINGS = dict(NCRStudy.settings_help) | {
    "cost.episodes": Setting("Cycles in each timed call", 1, 10**5),
    "cost.depths": Setting("Depths to time", 1, MAX_DEPTH),
    "cost.seconds": Setting("For how long each timing repeats, and at least once", 0.0, 3600.0),
}


class CostStudy(NCRStudy):
    name = "ncr-cost"
    title = "NCR: the cost of a read"
    question = (
        "How long does it take to follow a link h times? Repeated squaring needs O(log h) matrix "
        "products, and the other reads need h steps."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = (
        Claim(
            "Axis B",
            axis_b,
            "With Axis A a TIE or better, WIN when ncr is 10× the fastest O(h) read at h=1021",
            claims.SOURCE,
            per=["K"],
            published={(8,): "WIN: 20.9× at h=1021, about 13,000× at 2^20+5"},
            title="Squaring is ten times as fast as a step for each link",
        ),
    )

    def config(self, preset: str) -> ConfigDict:
        config = super().config(preset)
        depths = (5, 61, 253, COMPARED_AT, *(2**n + 5 for n in (10, 14, 17, 20)))
        config.cost = {"episodes": 32, "depths": depths, "seconds": 1.0}
        if preset == "smoke":
            config.cost.update(depths=(5, 61, COMPARED_AT), seconds=0.0)
        return config

    def cells(self, config: ConfigDict) -> list[Cell]:
        # Time does not depend on the weights; one seed shows that the timed read is also right.
        cells = [dataclasses.replace(cell, seeds=[0]) for cell in super().cells(config)]
        return [cell for cell in cells if cell.arm in claims.OF_RECORD]

    def measure(self, trained: Trained) -> Iterator[Row]:
        yield from super().measure(trained)
        arm, cost = cast(Arm, trained.model), trained.config.cost
        variables = jax.device_put(trained.variables)
        episodes = trained.observe(
            instruments.written, cast(Task, trained.cell.task), cost.episodes, "time"
        )
        batch, state = jax.device_put(joined(episodes))
        readers = {trained.cell.arm: arm}
        if isinstance(arm, NCR):
            readers["loop"] = LoopedNCR(arm.d, arm.encoder)
        for h in sorted(set(cost.depths)):
            for name, reader in readers.items():
                read = compiled_read(reader, variables, h, state, batch.queries)
                yield {
                    "metric": "read_seconds",
                    "value": seconds(read, cost.seconds),
                    "h": h,
                    "read": name,
                }

    def figures(self, results: Results) -> Iterator[Figure]:
        drawing, (axes,) = canvas()
        for read, timed in select(results.rows, metric="read_seconds").groupby("read", sort=False):
            times = timed.groupby("h")["value"].median()
            axes.plot(times.index.astype(int), 1000 * times, **arm_style(read))
        log_axis(axes.xaxis)
        log_axis(axes.yaxis)
        axes.set(xlabel="links followed, h", ylabel="milliseconds a read")
        drawing.legend(loc="outside right upper")
        yield Figure("cost", "Time against depth. `loop` reads ncr's operator in h steps.", drawing)


def compiled_read(arm: Arm, variables: Any, h: int, *inputs: Any) -> Callable[[], Any]:
    """Every arm alike: one compiled call, with the depth and the weights as constants."""
    read = jax.jit(functools.partial(arm.apply, variables, depths=(h,), method="read"))
    return functools.partial(read.lower(*inputs).compile(), *inputs)


STUDY = CostStudy()
