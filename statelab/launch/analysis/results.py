"""The results of one or more workdirs as tidy tables, and the choice among swept values."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.figure
import numpy as np
import pandas as pd

from statelab.data.files import in_parallel
from statelab.launch.analysis.claims import UNFINISHED, median, select, split
from statelab.launch.errors import InputError
from statelab.launch.workdir import seals
from statelab.launch.workdir.store import (
    Entry,
    Manifest,
    Workdir,
    describe,
    each_seed,
    result_in,
    without_conditions,
)

HYPERPARAMETERS = ("train.", "model.")


class Figure(NamedTuple):
    """One figure of a report, as `Study.figures` yields them.

    Args:
        name: its file's, and its key in `Report.figures`.
        caption: a sentence or two.
        drawing: a Matplotlib figure.

    >>> Figure("accuracy", "A dot for each seed.", matplotlib.figure.Figure()).name
    'accuracy'
    """

    name: str
    caption: str
    drawing: matplotlib.figure.Figure


@dataclasses.dataclass(frozen=True)
class Results:
    """Each table has the columns `arm`, `seed`, the `conditions`, and the `varied` keys."""

    rows: pd.DataFrame  # metric, value, ...; an unfinished seed has one row, UNFINISHED
    losses: pd.DataFrame  # step, loss
    predictions: pd.DataFrame  # prediction, as it was sealed
    stages: pd.DataFrame  # step, at which a curriculum changes the task
    conditions: list[str]  # of the cells, such as K
    varied: list[str]  # config keys that differ between cells, such as train.lr
    tuned: Sequence[str] = ()  # those of them that validation data may choose

    @property
    def finished(self) -> pd.DataFrame:
        return self.rows[self.rows["metric"] != UNFINISHED]

    def where(self, chosen: pd.DataFrame) -> "Results":
        """The part that matches some row of `chosen`."""
        tables = ("rows", "losses", "predictions", "stages")
        return dataclasses.replace(self, **{t: getattr(self, t).merge(chosen) for t in tables})


def read_results(workdirs: Sequence[Workdir]) -> Results:
    manifests = [workdir.manifest() for workdir in workdirs]
    configs = [m.config | entry.point for m in manifests for entry in m.cells]
    swept = {key for m in manifests for entry in m.cells for key in entry.point}
    differing = {
        key for c in configs for key in c | configs[0] if c.get(key) != configs[0].get(key)
    }
    rows, losses, predictions, stages = (list[dict]() for _ in range(4))
    seen: dict[str, Workdir] = {}
    conditions: dict[str, Any] = {}
    varied: dict[str, Any] = {}
    for workdir, manifest in zip(workdirs, manifests, strict=True):
        slots = list(each_seed(manifest.cells))
        found = in_parallel(functools.partial(_read_seed, workdir), slots)
        for (entry, seed), result in zip(slots, found, strict=True):
            config = manifest.config | entry.point
            settings = {key: config.get(key) for key in sorted(swept | differing)}
            settings = without_conditions(settings, entry.conditions)
            conditions, varied = conditions | entry.conditions, varied | settings
            columns = {
                k: str(v) if isinstance(v, list) else v
                for k, v in (entry.conditions | settings).items()
            }
            name = f"seed {seed} of {describe(entry.arm, columns)}"
            if seen.setdefault(name, workdir) is not workdir:
                raise InputError(f"{name} is in both {seen[name].path} and {workdir.path}")
            common = {"arm": entry.arm, "seed": seed, **columns}
            if result is None:
                rows.append(common | {"metric": UNFINISHED, "value": np.nan})
                continue
            rows += [common | row for row in result["rows"]]
            losses += [common | {"step": step, "loss": loss} for step, loss in result["loss"]]
            stages += [common | {"step": step} for step in entry.stage_ends]
            if result["sealed"]:
                predictions.append(common | {"prediction": result["prediction"]})
    keys = ["arm", "seed", *conditions, *varied]
    return Results(
        _table(rows, [*keys, "metric", "value"]),
        _table(losses, [*keys, "step", "loss"]),
        _table(predictions, [*keys, "prediction"]),
        _table(stages, [*keys, "step"]),
        list(conditions),
        list(varied),
        _hyperparameters(manifests, list(varied)),
    )


def _read_seed(workdir: Workdir, slot: tuple[Entry, int]) -> dict[str, Any] | None:
    if (result := result_in(folder := workdir.folder(*slot))) is None:
        return None
    return result | {"prediction": result["sealed"] and seals.unseal(folder / "seal.json")}


def _hyperparameters(manifests: Sequence[Manifest], varied: Sequence[str]) -> list[str]:
    """Not a key that changes the task, as a loss weight does: its losses cannot be compared."""
    keys = [key for key in varied if key.startswith(HYPERPARAMETERS)]
    cells = pd.DataFrame(
        {key: repr((m.config | entry.point).get(key)) for key in varied}
        | {"arm": describe(entry.arm, entry.conditions)}
        | {"task": repr([item for item in entry.definition.items() if item[0].startswith("task")])}
        for m in manifests
        for entry in m.cells
    )
    rivals = ["arm", *(key for key in varied if key not in keys)]

    def varies(key: str, within: list[str]) -> bool:
        return cells.groupby(within)[key].nunique().max() > 1

    return [key for key in keys if varies(key, [*rivals, "task"]) or not varies(key, rivals)]


def _table(records: list[dict], first: list[str]) -> pd.DataFrame:
    columns = dict.fromkeys([*first, *(name for record in records for name in record)])
    table = pd.DataFrame(records, columns=list(columns))
    # A condition such as h is absent from some rows, and should stay an integer in the rest.
    gappy = [c for c in columns if c not in first and pd.api.types.is_float_dtype(table[c])]
    return table.assign(**{column: table[column].convert_dtypes() for column in gappy})


def pick_best(results: Results) -> tuple[Results, list[str]]:
    """For each arm and condition, the hyperparameters with the lowest median validation loss.

    If some arm is not trained, there is nothing to pick on, and they are judged apart.
    """
    tuned, finished = list(results.tuned), results.finished
    if not tuned or set(finished["arm"]) - set(select(finished, metric="validation_loss")["arm"]):
        return results, []
    fixed = ["arm", *results.conditions, *(key for key in results.varied if key not in tuned)]
    chosen, notes = [], []
    for where, part in split(results.rows, fixed):
        scores = [(_validation_loss(rows), values) for values, rows in split(part, tuned)]
        loss, values = min(scores, key=lambda score: score[0])
        chosen.append(where | values)
        if len(scores) > 1 and loss > -np.inf:
            arm = where.pop("arm")
            notes.append(
                f"{describe(arm, where)}: {describe('', values)[1:]}, the best of {len(scores)} "
                f"on validation data (median loss {loss:.3g})"
            )
    kinds = results.rows.dtypes[fixed + tuned].to_dict()
    best = results.where(pd.DataFrame(chosen).astype(kinds))
    return dataclasses.replace(best, varied=[k for k in results.varied if k not in tuned]), notes


def _validation_loss(rows: pd.DataFrame) -> float:
    if len(select(rows, metric=UNFINISHED)):
        return -np.inf  # an unfinished candidate is kept, which leaves the claims incomplete
    return median(select(rows, metric="validation_loss")["value"], dead=np.inf)
