"""Figures that the docs quote in their sentences, each worked out from the committed rows."""

import re
from collections.abc import Sequence
from typing import Any

import pandas as pd

from statelab.launch.studies.ncr.depths import HOLDS


def figure(
    rows: pd.DataFrame, where: str, of: str = "mean", style: str = ".3f", over: str = ""
) -> str:
    """`of` is a statistic of pandas, or "hold". `over` picks rows to divide by."""
    if (values := rows.query(where)["value"]).empty:
        raise ValueError(f"no row has {where}")
    if of == "hold":
        return holding(values)
    below = getattr(rows.query(over)["value"], of)(skipna=False) if over else 1
    return format(getattr(values, of)(skipna=False) / below, style)


def holding(values: pd.Series) -> str:
    return f"{(values >= HOLDS).sum()} of {len(values)}"


def requoted(page: str, rows: pd.DataFrame, text: str, figures: Sequence[dict[str, Any]]) -> str:
    """The page, with today's figures in the one sentence that reads as `text` around each {}."""
    words = [r"\s+".join(map(re.escape, re.split(r"\s+", part))) for part in text.split("{}")]
    found = list(re.finditer(r"(\d+ of \d+|\d+(?:\.\d+)?)".join(words), page))
    if len(found) != 1:
        raise ValueError(f"{len(found)} sentences read: {text}")
    for place, spec in reversed(list(enumerate(figures, 1))):
        page = page[: found[0].start(place)] + figure(rows, **spec) + page[found[0].end(place) :]
    return page
