"""The study's rows, as a table of models, one of retrieval cells and one of pairs."""

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import select

DISSOCIATION = {"L": 896, "N": 16, "depth": 0.1}  # where the accuracy gap of a pair is taken


def models(rows: pd.DataFrame) -> pd.DataFrame:
    """family, access and parameters, by arm."""
    found = _of(rows, "parameters", ["arm", "family", "access"]).drop_duplicates("arm")
    return found.rename(columns={"value": "parameters"}).set_index("arm")


def accuracies(rows: pd.DataFrame) -> pd.DataFrame:
    """arm, L, N, depth, the mean `value`, and the `instances` of all seeds together."""
    cells = _of(rows, "accuracy", ["arm", "L", "N", "depth", "instances"])
    by_cell = cells.groupby(["arm", "L", "N", "depth"], as_index=False, sort=False)
    return by_cell.agg({"value": "mean", "instances": "sum"})


def pairs(rows: pd.DataFrame) -> pd.DataFrame:
    """Each pair's k-NN `alignment`, `families`, whether they `differ`, sizes and accuracy `gap`."""
    found = _of(rows, "mutual_knn", ["first", "second"]).drop_duplicates(["first", "second"])
    known = models(rows).join(select(accuracies(rows), **DISSOCIATION).set_index("arm")["value"])
    found = found[found["first"].isin(known.index) & found["second"].isin(known.index)]
    a, b = (known.loc[found[side]].set_axis(found.index) for side in ("first", "second"))
    both = zip(a["family"], b["family"], strict=True)
    return found.rename(columns={"value": "alignment"}).assign(
        families=["–".join(sorted(two)) for two in both],
        differ=a["family"] != b["family"],
        smaller=np.minimum(a["parameters"], b["parameters"]),
        mean_size=np.sqrt(a["parameters"] * b["parameters"]),
        gap=(a["value"] - b["value"]).abs(),
    )


def _of(rows: pd.DataFrame, metric: str, columns: list[str]) -> pd.DataFrame:
    """The columns exist even where nothing has been measured yet."""
    return select(rows, metric=metric).reindex(columns=[*columns, "value"])
