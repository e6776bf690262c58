"""The choice among swept values, on validation data."""

import dataclasses
from collections.abc import Iterator

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import UNFINISHED, median, select, split
from statelab.launch.analysis.plots import arm_style, canvas, log_axis
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.workdir.store import describe


def pick_best(results: Results) -> tuple[Results, list[str]]:
    """For each arm and condition, the hyperparameters with the lowest median validation loss.

    Those keys leave `varied`, and stay in `tuned`.
    """
    if not (tuned := list(results.tuned)):
        return results, []
    fixed = ["arm", *results.conditions, *(key for key in results.varied if key not in tuned)]
    chosen, notes = [], []
    most = int(
        results.rows.drop_duplicates(fixed + tuned).groupby(fixed, dropna=False).size().max()
    )
    for where, part in split(results.rows, fixed):
        scores = [(_validation_loss(rows), values) for values, rows in split(part, tuned)]
        loss, values = min(scores, key=lambda score: score[0])
        chosen.append(where | values)
        name = describe(where["arm"], {k: v for k, v in where.items() if k != "arm"})
        picked = f"{name}: {describe('', values)[1:]}"
        if most > 1 and loss > -np.inf:
            tried = f"{len(scores)}{f' (others tried {most})' * (len(scores) < most)}"
            notes.append(
                f"{picked}, the best of {tried} on validation data (median loss {loss:.3g})"
            )
    kinds = results.rows.dtypes[fixed + tuned].to_dict()
    best = results.where(pd.DataFrame(chosen).astype(kinds))
    return dataclasses.replace(best, varied=[k for k in results.varied if k not in tuned]), notes


def _validation_loss(rows: pd.DataFrame) -> float:
    if len(select(rows, metric=UNFINISHED)):
        return -np.inf  # an unfinished candidate is kept, which leaves the claims incomplete
    return median(select(rows, metric="validation_loss")["value"], dead=np.inf)


def search_figures(results: Results) -> Iterator[Figure]:
    """For each swept key, what it was chosen by. Any other such keys are at their best."""
    rows = select(results.rows, metric="validation_loss")
    for key in results.tuned:
        if not rows.groupby("arm")[key].nunique().max() > 1:
            continue
        drawing, (axes,) = canvas()
        numeric = rows[key].dtype.kind in "if"
        for arm, of_arm in rows.groupby("arm", sort=False):
            points = pd.DataFrame(
                values | {"loss": _validation_loss(part)}
                for values, part in split(of_arm, results.tuned)
            )
            losses = points.groupby(key)["loss"].min().rename(None if numeric else str)
            (line,) = axes.plot(losses.index, losses, **arm_style(arm))
            if len(losses):
                axes.plot([losses.idxmin()], [losses.min()], "*", ms=11, color=line.get_color())
        if numeric and rows[key].min() > 0:
            log_axis(axes.xaxis)
        axes.set(xlabel=key, ylabel="median validation loss")
        drawing.legend(loc="outside right upper")
        yield Figure(f"search-{key}", f"The search over {key}. A star marks each choice.", drawing)
