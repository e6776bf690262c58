"""Claims: pure rules over result rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
from scipy import special

from statelab.launch.errors import InputError, require_known

UNFINISHED = "(unfinished)"  # the one metric of a seed that has no results yet
OUTCOMES = ("met", "partly", "missed", "", "vacuous", "incomplete")  # in a report's order
_USUAL = {
    **dict.fromkeys(["pass", "win", "supported", "met"], "met"),
    **dict.fromkeys(["partial", "tie"], "partly"),
    **dict.fromkeys(["fail", "lose", "failed", "not met"], "missed"),
}


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What a claim's rule finds.

    Args:
        label: in the claim's own words, such as "PASS" or "SEP-PARTIAL".
        detail: the figures behind it.
        outcome: "met", "partly" or "missed". The usual labels, such as PASS, Partial and LOSE,
            imply theirs. A claim that cannot be judged gets "vacuous" or "incomplete".

    >>> Verdict("PASS", "0.97").outcome
    'met'
    """

    label: str
    detail: str = ""
    outcome: str = ""

    def __post_init__(self) -> None:
        require_known("outcome", self.outcome, OUTCOMES)
        object.__setattr__(self, "outcome", self.outcome or _USUAL.get(str(self.label).lower(), ""))


class Incomplete(Exception):
    """Raised inside a rule when rows that it needs are missing."""


class Vacuous(Exception):
    """Raise it in a rule whose precondition fails, so that no label would mean anything.

    Args:
        reason: shown in place of the figures.

    >>> def rule(rows):
    ...     raise Vacuous("the baseline never learned")
    >>> Claim("Lead", rule).verdict(pd.DataFrame()).outcome
    'vacuous'
    """


@dataclasses.dataclass(frozen=True)
class Claim:
    """A rule that turns a run's rows into a `Verdict`, once for each value of its conditions.

    Args:
        name: its short name, or its code in a paper.
        rule: a function of a DataFrame like results.csv.
        threshold: the rule, in words.
        source: whose claim it is.
        per: conditions that are judged apart, as the cells' own always are.
        across: cells' conditions that the rule needs to see together.
        only, unless: the values of conditions where it applies, and where it does not.
        published: the published verdict and figure, or a mapping to them from the values of `per`.
        beside: metrics that have no value of `per`, and count for every value.
        title: what it claims, in plain words.

    >>> def learns(rows):
    ...     return Verdict("PASS" if rows["value"].min() > 0.9 else "FAIL")
    >>> Claim("Learns", learns).verdict(pd.DataFrame({"value": [0.95, 0.99]})).label
    'PASS'
    """

    name: str
    rule: Callable[[pd.DataFrame], Verdict]
    threshold: str = ""
    source: str = ""
    per: Sequence[str] = ()
    across: Sequence[str] = ()
    only: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    published: str | Mapping[tuple, str] = ""
    unless: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    beside: Sequence[str] = ()
    title: str = ""

    def verdict(self, rows: pd.DataFrame) -> Verdict:
        try:
            return self.rule(rows)
        except Incomplete as reason:
            return Verdict("incomplete", str(reason), "incomplete")
        except Vacuous as reason:
            return Verdict("vacuous", str(reason), "vacuous")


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
        pending = rows[rows["metric"].isin([UNFINISHED, *claim.beside])]
        for name, value in {**claim.only, **conditions}.items():
            pending = pending[pending[name].isna() | pending[name].isin([value])]
        verdict, published = (
            claim.verdict(rows.loc[part.index.union(pending.index)]),
            claim.published,
        )
        if not isinstance(published, str):
            published = published.get(tuple(conditions[name] for name in claim.per), "")
        yield {
            "claim": claim.name,
            "title": claim.title,
            "conditions": conditions,
            "verdict": verdict.label,
            "outcome": verdict.outcome,
            "detail": verdict.detail,
            "published": published,
            "threshold": claim.threshold,
            "source": claim.source,
        }


def split(
    rows: pd.DataFrame, columns: Sequence[str], sort: bool = True
) -> Iterator[tuple[dict, pd.DataFrame]]:
    if rows.empty:
        return
    if columns:
        for values, part in rows.groupby(list(columns), dropna=False, sort=sort):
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
    """A metric for every seed of an arm, dead ones too. If one lacks it, the claim is incomplete.

    Args:
        rows: as a claim's rule gets them.
        arm, metric: which rows.
        column: which of their columns.
        conditions: values of other columns, such as h=61, that leave one row for each seed.

    >>> rows = pd.DataFrame({"arm": "mlp", "seed": [0, 1], "metric": "loss", "value": [0.2, 0.4]})
    >>> by_seed(rows, "mlp", "loss").to_dict()
    {0: 0.2, 1: 0.4}
    """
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
    """The median over all seeds.

    Args:
        values: one for each seed, as from `by_seed`.
        dead: what a seed counts as if its value is NaN.

    >>> median(pd.Series([0.9, float("nan"), float("nan")]), dead=0)
    0.0
    """
    return float(values.fillna(dead).median())


def interval(values: pd.Series) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of its 95% t-interval."""
    if len(values) < 2:
        raise Incomplete("an interval needs at least two seeds")
    mean = values.mean(skipna=False)
    half = special.stdtrit(len(values) - 1, 0.975) * values.sem(skipna=False)
    return mean, mean - half, mean + half


def pass_if(holds: object, detail: str) -> Verdict:
    return met_if(holds, ("PASS", "FAIL"), detail)


def met_if(holds: object, labels: tuple[str, str], detail: str) -> Verdict:
    """With a claim's own labels for holding and for failing."""
    return Verdict(labels[not holds], detail, "met" if holds else "missed")
