"""The registered verdicts of the NCR note, as rules over result rows."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import (
    Claim,
    Incomplete,
    Vacuous,
    Verdict,
    by_seed,
    median,
    met_if,
    pass_if,
    select,
)
from statelab.launch.studies.ncr.depths import HOLDS, Grid

SOURCE = 'Larson, "O(log h) reads", pebble research note, 2026'
RECOVERED = "recovered_frac@0.9"
BASELINES = ("fwm", "loopedvec")
OF_RECORD = ("ncr", *BASELINES)
WITH_PRIOR = "delta_prior"
SEEDS = 5
NEAR = 0.05
MAJORITY = 3 / 5


def separation(rows: pd.DataFrame) -> Verdict:
    """Axis A's table, on however many seeds there are."""
    grid = _grid(rows)
    bands = {arm: _band(rows, arm, grid) for arm in OF_RECORD}
    _require_fair_baselines(rows)
    lead = bands["ncr"] - max(bands[arm] for arm in BASELINES)
    label = {2: "WIN", 1: "SEP-PARTIAL", 0: "TIE"}.get(lead, "LOSE")
    return _ranked(label, _medians(rows, OF_RECORD, grid.star))


def axis_a(rows: pd.DataFrame) -> Verdict:
    return _on_enough_seeds(separation(rows), rows, OF_RECORD)


def axis_a_across_k(rows: pd.DataFrame) -> Verdict:
    labels = {}
    for K in (8, 12):
        if select(rows, K=K).empty:
            raise Incomplete(f"needs a run with task.K={K} too")
        labels[K] = axis_a(select(rows, K=K)).label
    found = set(labels.values())
    if "LOSE" in found:
        label = "LOSE"
    elif len(found) == 1:
        (label,) = found
    else:
        label = "WIN-PARTIAL" if "WIN" in found else "TIE"
    return _ranked(label, ", ".join(f"K={K} {label}" for K, label in labels.items()))


def _tracking(rows: pd.DataFrame, locked: str, through: int) -> pd.DataFrame:
    """Each seed's distance from a sealed curve, with a column for each novel depth."""
    grid = _grid(rows)
    gaps = {
        h: by_seed(rows, "ncr", "mean_cos", h=h) - by_seed(rows, "ncr", locked, h=h)
        for h in sorted({*grid.ladder, *grid.sweep})
        if h <= through and grid.residue(h) == "novel"
    }
    if not gaps:
        raise Vacuous(f"no registered depth lies at or below h={through}")
    return pd.DataFrame(gaps).abs()


def axis_c(rows: pd.DataFrame) -> Verdict:
    near, far = ((_tracking(rows, "locked_mean_cos", h) <= NEAR).all(axis=1) for h in (125, 509))
    label = "WIN" if far.mean() >= MAJORITY else "TIE" if near.mean() >= MAJORITY else "LOSE"
    detail = f"{_count(near)} seeds follow their prediction to h=125, {_count(far)} to 509"
    return _on_enough_seeds(Verdict(label, detail), rows, ["ncr"])


def leaky_curve(rows: pd.DataFrame) -> Verdict:
    """A curve that stays at 1, or at chance, is easy to predict. Dead seeds count as misses."""
    gaps = _tracking(rows, "leaky_mean_cos", 509)
    deepest = gaps.columns[-1]
    shallow, deep = (by_seed(rows, "ncr", "mean_cos", h=h) for h in (3, deepest))
    decayed = ~((shallow < HOLDS) | (deep >= HOLDS))
    if not decayed.any():
        raise Vacuous(f"no seed's mean cosine falls through {HOLDS} between h=3 and {deepest}")
    worst = gaps[decayed].max(axis=1, skipna=False)
    detail = (
        f"{_count(worst <= NEAR)} decaying seeds track it to h={deepest}; gap {worst.max():.3f}"
    )
    return _on_enough_seeds(pass_if((worst <= NEAR).all(), detail), rows, ["ncr"])


def prior_depth(rows: pd.DataFrame) -> Verdict:
    grid, deepest = _grid(rows), 0
    for h in [*grid.ladder, *grid.far]:
        if not _median(rows, WITH_PRIOR, h) >= HOLDS:
            break
        deepest = h
    return pass_if(deepest > 100_000, f"the median holds through h={deepest:,}")


def p1(rows: pd.DataFrame) -> Verdict:
    grid = _grid(rows)
    holds = by_seed(rows, "ncr", RECOVERED, h=grid.star) >= HOLDS
    curves = pd.DataFrame({h: by_seed(rows, "ncr", RECOVERED, h=h) for h in grid.rungs})
    front = np.median([grid.failure_front(curve) for curve in curves.to_dict("records")])
    shown = f"{front:g}" if math.isfinite(front) else f"no depth up to {grid.ladder[-1]}"
    detail = f"{_count(holds)} seeds hold at h={grid.star}; the median seed first fails at {shown}"
    if grid.K == 8:
        detail += f", {'inside' if 87 <= front <= 442 else 'outside'} [87, 442]"
    return _on_enough_seeds(pass_if(holds.mean() >= MAJORITY, detail), rows, ["ncr"])


def p1_k12(rows: pd.DataFrame) -> Verdict:
    holds = by_seed(rows, "ncr", RECOVERED, h=_grid(rows).star) >= HOLDS
    classes = by_seed(rows, "ncr", "hold_horizon", column="label")
    hold, fail, straddle = groups = [
        holds[classes == name] for name in ("PREDICTED-HOLD", "PREDICTED-FAIL", "STRADDLE")
    ]
    legs = [hold.all(), not fail.any(), 2 * straddle.sum() >= len(straddle)]
    counts = "{} predicted to, {} predicted not to, {} straddling".format(*map(_count, groups))
    detail = f"{sum(legs)} of 3 legs; seeds that hold: {counts}"
    return _on_enough_seeds(pass_if(all(legs), detail), rows, ["ncr"])


def p2(rows: pd.DataFrame) -> Verdict:
    h = _grid(rows).p2_point
    failed = max(_median(rows, arm, h) for arm in BASELINES) < 0.5
    _require_a_real_baseline(rows)
    return _on_enough_seeds(pass_if(failed, _medians(rows, BASELINES, h)), rows, BASELINES)


def checks(rows: pd.DataFrame) -> Verdict:
    """A breach is flagged and its seed kept. A value that is not a number is a breach."""
    flags = []
    for arm in rows["arm"].unique():
        sound = {"bottleneck": by_seed(rows, arm, "bottleneck_leak") <= 1e-5}
        if arm in ("ncr", WITH_PRIOR):
            sound["loop agreement"] = by_seed(rows, arm, "loop_gap") <= 5e-4
            labels = select(rows, arm=arm, metric="leakage_bound")
            sound["trust"] = (labels["label"] != "UNTRUSTED").groupby(labels["seed"]).all()
        else:  # a plain matrix power cannot reduce h, so only learned reads are suspects
            sound["mod-K reducer"] = by_seed(rows, arm, "reducer_flag") == 0
        if arm in BASELINES:
            sound["collapse"] = by_seed(rows, arm, "least_spread") >= 0.04
        flags += [
            f"{name} in {_count(~ok)} {arm} seeds" for name, ok in sound.items() if not ok.all()
        ]
    return met_if(not flags, ("PASS", "FLAGGED"), "; ".join(flags) or "no flags")


def _ranked(label: str, detail: str) -> Verdict:
    return Verdict(label, detail, "partly" if label.endswith("PARTIAL") else "")


def _grid(rows: pd.DataFrame) -> Grid:
    return Grid(int(rows["K"].iloc[0]))


def _median(rows: pd.DataFrame, arm: str, h: int) -> float:
    return median(by_seed(rows, arm, RECOVERED, h=h), dead=0)


def _medians(rows: pd.DataFrame, arms: Sequence[str], h: int) -> str:
    def shown(arm: str) -> str:
        learned = _median(rows, arm, 1) > 0.5
        return f"{arm} {_median(rows, arm, h):.3f}" + ("" if learned else " (never learned)")

    return f"h={h}: " + ", ".join(map(shown, arms))


def _band(rows: pd.DataFrame, arm: str, grid: Grid) -> int:
    """FAIL 0, DEGRADED 1 or HOLD 2 at h*, less one if any novel residue of the sweep is worse."""
    medians = {h: _median(rows, arm, h) for h in grid.sweep if grid.residue(h) == "novel"}
    bands = {h: (value > 0.5) + (value >= HOLDS) for h, value in medians.items()}
    return bands[grid.star] - (min(bands.values()) < bands[grid.star])


def _require_a_real_baseline(rows: pd.DataFrame) -> None:
    if (shallow := _median(rows, "fwm", 5)) < 0.8:
        raise Vacuous(
            f"fwm has not learned the task: its median is {shallow:.3f} at h=5, under 0.8"
        )


def _require_fair_baselines(rows: pd.DataFrame) -> None:
    _require_a_real_baseline(rows)
    for arm in BASELINES:
        ratio = by_seed(rows, arm, "parameters").max() / by_seed(rows, "ncr", "parameters").max()
        if abs(ratio - 1) > 0.15:
            raise Vacuous(f"{arm} has {ratio:.2f} times ncr's parameters, outside ±15%")


def _on_enough_seeds(verdict: Verdict, rows: pd.DataFrame, arms: Sequence[str]) -> Verdict:
    fewest = min(select(rows, arm=arm)["seed"].nunique() for arm in arms)
    if fewest < SEEDS:
        raise Incomplete(f"{fewest} of {SEEDS} seeds, so far {verdict.label} ({verdict.detail})")
    return verdict


def _count(holds: pd.Series) -> str:
    return f"{holds.sum()} of {len(holds)}"


CLAIMS: Sequence[Claim] = (
    Claim(
        "Axis A",
        axis_a,
        "WIN when ncr's median recovery at h* is 0.9 or more and every baseline's 0.5 or less",
        SOURCE,
        per=["K"],
        published={
            (8,): "WIN: ncr 1.000, fwm 0.158",
            (12,): "SEP-PARTIAL: ncr 0.753 (0.870 over ten seeds), fwm 0.270",
        },
        title="A linear read still answers at a depth where the baselines fail",
    ),
    Claim(
        "Axis A across K",
        axis_a_across_k,
        "WIN when Axis A is a WIN at both K=8 and K=12",
        SOURCE,
        across=["K"],
        published="WIN-PARTIAL",
        title="It does so for cycles of both 8 and 12",
    ),
    Claim(
        "Axis C",
        axis_c,
        "3 of 5 seeds stay within 0.05 of the curve predicted from their matrices: "
        "WIN to h=509, TIE to h=125",
        SOURCE,
        per=["K"],
        published={(8,): "TIE: 4 of 5, 0 of 5", (12,): "TIE: 8 of 10, 1 of 10"},
        title="A matrix predicts how its reads decay with depth",
    ),
    Claim(
        "Axis C with leakage",
        leaky_curve,
        "Every seed that decays by h=509 stays within 0.05 of the second sealed curve that far",
        "Not registered",
        per=["K"],
        title="A prediction from the whole matrix follows seeds that decay",
    ),
    Claim(
        "Write with a prior",
        prior_depth,
        "A delta-rule write, which builds in the form of the solution, holds beyond h=100,000",
        "Not registered",
        per=["K"],
        only={"arm": WITH_PRIOR},
        title="A delta-rule write holds for 100,000 hops",
    ),
    Claim(
        "P1",
        p1,
        "3 of 5 ncr seeds recover 0.9 or more at h*",
        SOURCE,
        per=["K"],
        published={(8,): "PASS: 5 of 5; first fails at 253", (12,): "5 of 10"},
        title="Most seeds hold at the depth of comparison",
    ),
    Claim(
        "P1-K12",
        p1_k12,
        "Every PREDICTED-HOLD seed holds, no PREDICTED-FAIL seed, and half the STRADDLE seeds",
        SOURCE,
        only={"K": 12},
        published="2 of 3 legs",
        title="A matrix's eigenvalues predict whether its seed holds",
    ),
    Claim(
        "P2",
        p2,
        "Every baseline's median recovery is under 0.5 at h=4K-3",
        SOURCE,
        per=["K"],
        published={(8,): "PASS: fwm 0.489", (12,): "PASS: fwm 0.413"},
        title="The baselines have failed by half that depth",
    ),
    Claim(
        "Checks",
        checks,
        "Bottleneck, agreement of squaring and loop, trust labels, collapse, mod-K reducer",
        SOURCE,
        per=["K"],
        title="No shortcut or numerical fault explains the results",
    ),
)
