"""The results of one or more workdirs as tidy tables."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import matplotlib.figure
import numpy as np
import pandas as pd

from statelab.data.files import in_parallel
from statelab.launch.analysis.claims import UNFINISHED
from statelab.launch.errors import InputError
from statelab.launch.workdir import seals
from statelab.launch.workdir.store import (
    Entry,
    Workdir,
    describe,
    each_seed,
    result_in,
    without_conditions,
)

BUDGETS = ("steps", "batch", "width", "layers")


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


def read_results(workdirs: Sequence[Workdir], tunable: Sequence[str] = ()) -> Results:
    """Only keys that start as one of `tunable` may be picked."""
    manifests = [workdir.manifest() for workdir in workdirs]
    configs = [m.config | entry.point for m in manifests for entry in m.cells]
    swept = {key for m in manifests for entry in m.cells for key in entry.point}
    differing = {
        key for c in configs for key in c | configs[0] if c.get(key) != configs[0].get(key)
    }
    rows, losses, predictions, stages, traits = (list[dict]() for _ in range(5))
    seen: dict[str, Workdir] = {}
    conditions: dict[str, Any] = {}
    varied: dict[str, Any] = {}
    for workdir, manifest in zip(workdirs, manifests, strict=True):
        slots = list(each_seed(manifest.cells))
        found = in_parallel(functools.partial(_read_seed, workdir), slots)
        for (entry, seed), result in zip(slots, found, strict=True):
            config = manifest.config | entry.point
            settings = {key: config.get(key) for key in sorted(swept | differing)}
            traits.append(_traits(entry, settings, result))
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
    # An arm that never trains gives nothing to pick on.
    trained = {e.arm for manifest in manifests for e in manifest.entries.values() if e.steps}
    tunable = tunable if trained >= {row["arm"] for row in rows} else ()
    return Results(
        _table(rows, [*keys, "metric", "value"]),
        _table(losses, [*keys, "step", "loss"]),
        _table(predictions, [*keys, "prediction"]),
        _table(stages, [*keys, "step"]),
        list(conditions),
        list(varied),
        _hyperparameters(pd.DataFrame(traits), list(varied), tuple(tunable)),
    )


def _read_seed(workdir: Workdir, slot: tuple[Entry, int]) -> dict[str, Any] | None:
    if (result := result_in(folder := workdir.folder(*slot))) is None:
        return None
    return result | {"prediction": result["sealed"] and seals.unseal(folder / "seal.json")}


def _hyperparameters(cells: pd.DataFrame, varied: Sequence[str], tunable: tuple) -> list[str]:
    """Not a key that changes the task, as a loss weight does: its losses cannot be compared.

    Nor one of budget or size, where more would always win, unless it only follows the conditions.
    """
    keys = [key for key in varied if key.startswith(tunable)]
    conditions = ["conditions", *(key for key in varied if key not in keys)]
    rivals = ["arm", *conditions]

    def varies(key: str, within: list[str]) -> bool:
        return cells.groupby(within)[key].nunique().max() > 1

    def buys_more(key: str) -> bool:
        if key.rpartition(".")[2] in BUDGETS:
            return varies(key, conditions)
        others = [*rivals, *(other for other in keys if other != key)]
        return varies("budget", others) or varies("parameters", others)

    alike = [key for key in keys if varies(key, [*rivals, "task"]) or not varies(key, rivals)]
    return [key for key in alike if not buys_more(key)]


def _traits(entry: Entry, settings: dict[str, Any], result: dict | None) -> dict[str, Any]:
    sizes = (
        row["value"] for row in (result or {}).get("rows", ()) if row["metric"] == "parameters"
    )
    return {key: repr(value) for key, value in settings.items()} | {
        "arm": entry.arm,
        "conditions": describe("", entry.conditions),
        "task": repr([item for item in entry.definition.items() if item[0].startswith("task")]),
        "budget": repr([entry.steps, entry.definition.get("recipe.batch")]),
        "parameters": next(sizes, None),
    }


def _table(records: list[dict], first: list[str]) -> pd.DataFrame:
    columns = dict.fromkeys([*first, *(name for record in records for name in record)])
    table = pd.DataFrame(records, columns=list(columns))
    # A condition such as h is absent from some rows, and should stay an integer in the rest.
    gappy = [c for c in columns if c not in first and pd.api.types.is_float_dtype(table[c])]
    return table.assign(**{column: table[column].convert_dtypes() for column in gappy})
