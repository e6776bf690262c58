"""Claims: pure rules over result rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import pandas as pd
from scipy import special

from statelab.launch.errors import InputError


class Verdict(NamedTuple):
    label: str
    detail: str = ""


class Incomplete(Exception):
    """Raised inside a rule when rows that it needs are missing."""


class Vacuous(Exception):
    """Raised inside a rule when its precondition fails, so that no label would mean anything."""


@dataclasses.dataclass(frozen=True)
class Claim:
    name: str
    rule: Callable[[pd.DataFrame], Verdict]
    threshold: str = ""
    source: str = ""
    per: Sequence[str] = ()  # conditions that are judged apart, as the cells' own always are
    across: Sequence[str] = ()  # cells' conditions that the rule needs to see together
    only: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those where it applies
    # The published verdict and figure, by the values of `per`.
    published: Mapping[tuple, str] = dataclasses.field(default_factory=dict)
    unless: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # those where it does not
    beside: Sequence[str] = ()  # metrics that have no value of `per`, and count for every value

    def verdict(self, rows: pd.DataFrame) -> Verdict:
        try:
            return self.rule(rows)
        except Incomplete as reason:
            return Verdict("incomplete", str(reason))
        except Vacuous as reason:
            return Verdict("vacuous", str(reason))


def judge(claim: Claim, rows: pd.DataFrame, apart: Sequence[str] = ()) -> Iterator[dict[str, Any]]:
    """The claim's verdict for each value of its conditions, and of the `apart` columns."""
    if not set(claim.per) <= set(rows):  # no seed has been measured yet
        return
    columns = [
        c for c in dict.fromkeys([*claim.per, *apart]) if c not in (*claim.across, *claim.only)
    ]
    for conditions, part in split(select(rows, **claim.only), columns):
        if any(conditions[name] is None for name in claim.per):
            continue
        if claim.unless and len(select(part, **claim.unless)) == len(part):
            continue
        # An unfinished seed has no value yet for a condition such as h, so it too counts for all.
        pending = rows[rows["metric"].isin(["pending", *claim.beside])]
        for name, value in {**claim.only, **conditions}.items():
            pending = pending[pending[name].isna() | pending[name].isin([value])]
        label, detail = claim.verdict(rows.loc[part.index.union(pending.index)])
        yield {
            "claim": claim.name,
            "conditions": conditions,
            "verdict": label,
            "detail": detail,
            "published": claim.published.get(tuple(conditions[name] for name in claim.per), ""),
            "threshold": claim.threshold,
            "source": claim.source,
        }


def split(rows: pd.DataFrame, columns: Sequence[str]) -> Iterator[tuple[dict, pd.DataFrame]]:
    if rows.empty:
        return
    if columns:
        for values, part in rows.groupby(list(columns), dropna=False):
            yield dict(zip(columns, (None if pd.isna(v) else v for v in values), strict=True)), part
    else:
        yield {}, rows


def select(rows: pd.DataFrame, **values: Any) -> pd.DataFrame:
    for column, value in values.items():
        rows = rows[rows[column].isin([value])] if column in rows else rows[:0]
    return rows


def by_seed(
    rows: pd.DataFrame, arm: str, metric: str, column: str = "value", **conditions: Any
) -> pd.Series:
    """The metric for every seed of the arm, dead ones included; Incomplete if one lacks it."""
    of_arm = select(rows, arm=arm)
    if of_arm.empty:
        raise Incomplete(f"there are no results for {arm}")
    found = select(of_arm, metric=metric, **conditions).set_index("seed")
    what = " ".join([metric, *(f"{name}={value}" for name, value in conditions.items())])
    if missing := sorted(set(of_arm["seed"]) - set(found.index)):
        raise Incomplete(f"{arm} lacks {what} for seeds {', '.join(map(str, missing))}")
    if not found.index.is_unique:
        raise InputError(f"{arm} has several rows of {what} for one seed; name more conditions")
    return found[column].sort_index()


def median(values: pd.Series, dead: float) -> float:
    """The median over all seeds, where a seed with no finite value counts as `dead`."""
    return float(values.fillna(dead).median())


def interval(values: pd.Series) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of its 95% t-interval."""
    if len(values) < 2:
        raise Incomplete("an interval needs at least two seeds")
    mean = values.mean(skipna=False)
    half = special.stdtrit(len(values) - 1, 0.975) * values.sem(skipna=False)
    return mean, mean - half, mean + half


def pass_if(holds: object, detail: str) -> Verdict:
    return Verdict("PASS" if holds else "FAIL", detail)
