"""Predictions A-i to A-iv of the hybrid paper."""

import numpy as np
import pandas as pd
from scipy import stats

from statelab.launch.analysis.claims import UNFINISHED, Claim, Incomplete, Vacuous, Verdict, select
from statelab.launch.studies.pretrained import tables

SOURCE = "arXiv:2607.14144, Appendix G.3, whose corpus is the Pile"
ALPHA, FEWEST_PAIRS = 0.05, 5
LEAD, FLAT = 0.30, 0.05
LEADER, RIVALS = "gpt_neox", ("mamba", "rwkv")
SIZE_CLASSES = {"1.4B": (1.2e9, 2e9), "2.8B": (2.4e9, 3.5e9)}


def scale_trend(rows: pd.DataFrame) -> Verdict:
    trends = {
        families: (*_spearman(part["alignment"], part["smaller"]), len(part))
        for families, part in _across_families(rows).groupby("families")
        if len(part) >= FEWEST_PAIRS and part["smaller"].nunique() > 1
    }
    if not trends:
        raise Incomplete(f"no two families have {FEWEST_PAIRS} pairs that differ in size")
    detail = (f"{name} {r:+.2f} (p={p:.2g}, n={n})" for name, (r, p, n) in trends.items())
    held = [r > 0 and p < ALPHA for r, p, _ in trends.values()]
    measured = f"Spearman: {'; '.join(detail)}"
    if unjudged := sorted(set(_across_families(rows)["families"]) - set(trends)):
        raise Incomplete(f"{', '.join(unjudged)} lacks {FEWEST_PAIRS} such pairs. {measured}")
    return Verdict(_label(held), measured)


def stratification(rows: pd.DataFrame) -> Verdict:
    models, cells = _models(rows), select(tables.accuracies(rows), depth=0.1)
    cells = cells[(cells["N"] >= 16) & (cells["L"] == cells["L"].max())]
    by_load = cells.pivot(index="N", columns="arm", values="value")
    leads: dict[str, float] = {}
    for size, bounds in SIZE_CLASSES.items():
        sized, best = models[models["parameters"].between(*bounds)], {}
        for family in (LEADER, *RIVALS):
            arms = by_load.columns.intersection(select(sized, family=family).index)
            if arms.empty:
                raise Incomplete(f"no {family} model near {size} has run at N ≥ 16, depth 0.1")
            best[family] = by_load[arms].max(axis=1)
        lead = best.pop(LEADER) - pd.DataFrame(best).max(axis=1)
        leads |= {f"{size}, N={N}": round(value, 9) for N, value in lead.items()}
    detail = "; ".join(f"{cell}: {100 * lead:+.1f}" for cell, lead in leads.items())
    met = [lead >= LEAD for lead in leads.values()]
    label = _label(met if any(met) else [False, min(leads.values()) > 0])
    return Verdict(label, f"Points of lead at L={cells['L'].max()}. {detail}")


def recency(rows: pd.DataFrame) -> Verdict:
    models, cells = _models(rows), tables.accuracies(rows)
    if cells["depth"].nunique() < 2:
        raise Incomplete("it needs two depths")
    cells = cells.assign(variance=cells["value"] * (1 - cells["value"]) / cells["instances"])
    held, detail = {}, []
    for (access, family), members in models.groupby(["access", "family"]):
        if access not in ("pure-compressive", "pure-index"):
            continue
        of_family = cells[cells["arm"].isin(members.index)]
        early, late = (select(of_family, depth=d) for d in cells["depth"].agg(["min", "max"]))
        gain = late["value"].mean() - early["value"].mean()
        margin = 1.96 * np.sqrt(late["variance"].sum() + early["variance"].sum()) / len(late)
        held[access, family] = abs(gain) <= FLAT if access == "pure-index" else gain > margin
        detail.append(f"{family} {100 * gain:+.1f} ± {100 * margin:.1f}")
    measured = f"Points gained from early to late facts: {'; '.join(detail) or 'none measured'}"
    if lacking := {"pure-compressive", "pure-index"} - {access for access, _ in held}:
        raise Incomplete(f"no {min(lacking)} model has run. {measured}")
    return Verdict(_label(list(held.values())), measured)


def dissociation(rows: pd.DataFrame) -> Verdict:
    pairs = _across_families(rows).dropna(subset="gap")
    if len(pairs) < FEWEST_PAIRS:
        cell = ", ".join(f"{name}={value}" for name, value in tables.DISSOCIATION.items())
        raise Incomplete(f"{len(pairs)} pairs have accuracies at {cell}; it needs {FEWEST_PAIRS}")
    r, p = _spearman(pairs["alignment"], pairs["gap"].round(9))
    partial, p_partial = partial_spearman(
        pairs["alignment"], pairs["gap"].round(9), pairs["mean_size"]
    )
    return Verdict(
        _label([r >= 0 or p >= ALPHA]),
        f"Spearman {r:+.2f} (p={p:.2g}, n={len(pairs)}); "
        f"given size, {partial:+.2f} (p={p_partial:.2g})",
    )


def partial_spearman(x: pd.Series, y: pd.Series, given: pd.Series) -> tuple[float, float]:
    """The correlation of the ranks' residuals on the ranks of `given`, and its two-sided p."""
    ranks = stats.rankdata([x, y, given], axis=1).T
    ranks -= ranks.mean(axis=0)
    residuals = ranks[:, :2] - ranks[:, 2:] @ np.linalg.lstsq(ranks[:, 2:], ranks[:, :2])[0]
    if np.linalg.norm(residuals, axis=0).min() < 1e-6:
        return np.nan, np.nan  # size explains one of them entirely
    r, half = np.corrcoef(residuals.T)[0, 1], (len(ranks) - 3) / 2
    return float(r), float(2 * stats.beta.sf((1 + abs(r)) / 2, half, half))


def _spearman(x: pd.Series, y: pd.Series) -> tuple[float, float]:
    for series in (x, y):
        if series.nunique() < 2:
            raise Vacuous(f"every pair has the same {series.name}")
    r, p = stats.spearmanr(x, y)
    return float(r), float(p)


def _models(rows: pd.DataFrame) -> pd.DataFrame:
    if len(pending := select(rows, metric=UNFINISHED)):
        raise Incomplete(f"{pending['arm'].iloc[0]} has not finished")
    return tables.models(rows)


def _across_families(rows: pd.DataFrame) -> pd.DataFrame:
    if _models(rows)["family"].nunique() < 2:
        raise Incomplete("it needs models of two families")
    pairs = tables.pairs(rows)
    return pairs[pairs["differ"]]


def _label(held: list[bool]) -> str:
    return "Supported" if all(held) else "Partial" if any(held) else "Failed"


CLAIMS = (
    Claim(
        "A-i",
        scale_trend,
        "For every two families, k-NN alignment rises with the smaller model's size, at p < 0.05",
        SOURCE,
        published="Supported: Spearman 0.57, 0.87 and 0.51",
        title="Larger models' features are more alike",
    ),
    Claim(
        "A-ii",
        stratification,
        "Pythia leads Mamba and RWKV by 30 points at 1.4B and 2.8B, for N ≥ 16 at depth 0.1",
        SOURCE,
        published="Partial: 32.0 points at 2.8B and N=16, 14.0 to 26.0 elsewhere",
        title="Attention retrieves far better than a state",
    ),
    Claim(
        "A-iii",
        recency,
        "Recurrent families gain significantly from early to late facts; attention is flat, "
        "which we take as within 5 points",
        SOURCE,
        published="Partial: Mamba-1.4b 0.065 to 0.326, Pythia-2.8b 0.441 to 0.452, RWKV at a floor",
        title="A state favours recent facts, and attention does not",
    ),
    Claim(
        "A-iv",
        dissociation,
        "Across families, alignment and the accuracy gap have no negative correlation at p < 0.05",
        SOURCE,
        published="Supported: Spearman +0.48 over 74 pairs; given size, +0.30",
        title="Alike features do not mean alike retrieval",
    ),
)
