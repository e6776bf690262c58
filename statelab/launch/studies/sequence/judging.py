"""The hybrid paper's pass rule and verdict labels."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from statelab.launch.analysis.claims import Incomplete, Vacuous, Verdict, by_seed, median, select

PASS_MARK = 0.9
PASS_RULE = "to pass is to reach 0.9 on two seeds in three"
COLLAPSED = 0.15  # copying any of 16 values in the stream scores about 0.07


def passes(accuracies: pd.Series) -> bool:
    return 3 * (accuracies >= PASS_MARK).sum() >= 2 * len(accuracies)


def listed(values: pd.Series) -> str:
    return "/".join(f"{value:.3f}" for value in values)


def require_learned(arm: str, case: str, accuracies: pd.Series) -> None:
    """The failure of a model that never learned says nothing of what it could do."""
    if not median(accuracies, dead=0) > COLLAPSED:
        raise Vacuous(f"{arm} has not learned the easiest case, {case}: {listed(accuracies)}")


def verdict(clauses: Mapping[str, bool], divisible: bool = True) -> Verdict:
    """Supported if every clause holds; Partial if some do, and the claim is `divisible`."""
    held = sum(map(bool, clauses.values()))
    label = "Supported" if held == len(clauses) else "Partial" if held and divisible else "Failed"
    parts = (text if holds else f"{text} (missed)" for text, holds in clauses.items())
    return Verdict(label, "; ".join(parts))


def curve(rows: pd.DataFrame, arm: str, metric: str, along: str, **where: Any) -> pd.Series:
    """The mean over all seeds, at each value of the condition `along`."""
    measured = select(rows, arm=arm, metric=metric, **where)
    if measured.empty:
        raise Incomplete(f"there is no {metric} for {arm}")
    return pd.Series(
        {
            int(at): by_seed(rows, arm, metric, **where, **{along: at}).mean(skipna=False)
            for at in sorted(set(measured[along]))
        }
    )
