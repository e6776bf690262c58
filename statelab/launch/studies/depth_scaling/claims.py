"""The claims of `depth-scaling`, each over the rows of one arm."""

import functools
from collections.abc import Callable

import numpy as np
import pandas as pd

from ncr.scaling.coupling import ESTIMATORS
from statelab.launch.analysis.claims import (
    UNFINISHED,
    Claim,
    Incomplete,
    Verdict,
    by_seed,
    pass_if,
    select,
)
from statelab.launch.studies.depth_scaling.forecasts import WINDOWS

SOURCE = "Eastwood, doi:10.17605/OSF.IO/Y7QGD"
Rule = Callable[[pd.DataFrame], Verdict]


def of_arm(rows: pd.DataFrame, arm: str) -> pd.DataFrame:
    rows = select(rows, arm=arm)
    if rows.empty or len(select(rows, metric=UNFINISHED)):
        raise Incomplete(
            f"{arm} has not finished" if len(rows) else f"there are no results for {arm}"
        )
    return rows


def values(rows: pd.DataFrame, metric: str, **conditions: object) -> pd.Series:
    return select(rows, metric=metric, **conditions)["value"]


def exact(rows: pd.DataFrame) -> Verdict:
    r2, slope, error = (values(rows, m).mean() for m in ("r_squared", "slope", "relative_error"))
    same = (round(r2, 8), round(slope, 6), round(100 * error, 3)) == (1, 1.000102, 0.002)
    return pass_if(same, f"R² {r2:.8f}, slope {slope:.6f}, error {error:.3%}")


def noisy(rows: pd.DataFrame) -> Verdict:
    found = {name: select(rows, estimator=name) for name in ESTIMATORS}
    misses = {name: part["value"] - part["true_beta"] for name, part in found.items()}
    detail = "; ".join(
        f"{name} " + "/".join(f"{b:.3f}" for b in part.groupby("true_beta")["value"].mean())
        for name, part in found.items()
    )
    worst = misses["direct"].abs().max()
    biased = misses["derivative"].min() > 0.1
    return pass_if(worst <= 0.02 and biased, f"{detail}; direct is at most {worst:.4f} off")


def gemini(rows: pd.DataFrame) -> Verdict:
    found = select(rows, case="sequential").groupby("metric")["value"].mean()
    return pass_if(
        (round(found.endpoint, 2), round(found.regression, 2)) == (0.59, 0.49),
        f"endpoint {found.endpoint:.4f} [{found.low:.2f}, {found.high:.2f}], "
        f"regression {found.regression:.4f} (SE {found.standard_error:.4f})",
    )


def laws(rows: pd.DataFrame) -> Verdict:
    named = values(rows, "named")
    return pass_if(named.all(), f"{named.sum():.0f} of {len(named)}")


def consequences(rows: pd.DataFrame) -> Verdict:
    solution, crossover = (values(rows, f"{m}_error").max() for m in ("solution", "crossover"))
    synergy = values(rows, "synergy").mean()
    return pass_if(
        max(solution, crossover) < 1e-6 and np.isclose(synergy, 4 / 17),
        f"solution to {solution:.0e}, crossover to {crossover:.0e}; synergy ratio {synergy:.4f}",
    )


def transitions(rows: pd.DataFrame) -> Verdict:
    betas = rows.dropna(subset="value").groupby(["case", "window"])["value"].median()
    steady, bounded = betas["exact"].std(), betas.drop("exact").groupby("case")
    ends = "; ".join(f"{case} {b.iloc[0]:.2g} → {b.iloc[-1]:.2g}" for case, b in bounded)
    return pass_if(
        steady < 1e-6 and (bounded.max() - bounded.min() > 0.1).all(),
        f"exact sd {steady:.0e}; {ends}",
    )


def controls(rows: pd.DataFrame) -> Verdict:
    claimed = select(rows, metric="claimed")
    real = claimed["case"] == "growth"
    false, true, newton = (
        claimed["value"][~real],
        claimed["value"][real],
        values(rows, "beta").min(),
    )
    return pass_if(
        not false.any() and true.all() and newton > 1,
        f"{false.sum():.0f} of {len(false)} controls and {true.sum():.0f} of {len(true)} growth "
        f"curves claimed; Newton's β is {newton:.3f}",
    )


def coverage(rows: pd.DataFrame) -> Verdict:
    covered = select(rows, metric="covered")
    share, each = covered["value"].mean(), covered.groupby("family")["value"].mean()
    return pass_if(
        0.9 <= share <= 0.98,
        f"{share:.1%} of {len(covered)} intervals; by family {each.min():.1%} to {each.max():.1%}",
    )


def selection(rows: pd.DataFrame) -> Verdict:
    kept, alone = values(rows, "wins_or_ties"), values(rows, "wins_outright")
    return pass_if(
        kept.mean() >= 0.9 and alone.mean() >= 0.7,
        f"wins or ties in {kept.sum():.0f} of {len(kept)}; "
        f"outright in {alone.sum():.0f} of the {len(alone)} that no rival nests",
    )


def blind(rows: pd.DataFrame) -> Verdict:
    found = rows.groupby("metric")["value"].median()
    return pass_if(
        found.z < 2,
        f"β {found.beta:.2f} ± {found.beta_sd:.2f} predicts α {found.predicted_alpha:.2f}; "
        f"measured {found.alpha:.2f} ± {found.alpha_sd:.2f}; z {found.z:.2f}",
    )


def forecast(rows: pd.DataFrame, window: str) -> Verdict:
    labels = by_seed(rows, rows["arm"].iloc[0], "miss", "label", window=window).value_counts()
    detail = ", ".join(f"{count} {label}" for label, count in labels.items())
    scored = select(rows, window=window).dropna(subset="value")
    if len(scored):
        found, misses = scored.groupby("metric")["value"].median(), values(scored, "miss")
        detail += (
            f"; {' or '.join(scored['family'].unique())}; median exponent {found.predicted:.2f} "
            f"predicted, {found.observed:.2f} observed; misses {misses.min():+.3f} to "
            f"{misses.max():+.3f}"
        )
    label = labels.index[0] if labels.iloc[0] > labels.sum() / 2 else "inconclusive"
    outcomes = {"supported": "met", "refuted": "missed", "not evaluable": "vacuous"}
    return Verdict(label, detail, outcomes.get(label, "partly"))


def _on(arm: str, rule: Rule) -> Rule:
    return lambda rows: rule(of_arm(rows, arm))


CLAIMS = (
    Claim(
        "Exact solutions",
        _on("exact", exact),
        "The published figures, to their last digit",
        SOURCE,
        published="R² 1.00000000, slope 1.000102, error 0.002%",
        title="The estimator is exact on exact curves",
    ),
    Claim(
        "β under 3% noise",
        _on("noisy", noisy),
        "At β = 0.2/0.4/0.6/0.8, direct is within 0.02, and derivative over 0.1 too high",
        SOURCE,
        published="linearisation 0.208/0.403/0.602/0.801; derivative 0.950/0.946/0.950/0.972",
        title="One estimator survives noise, and another does not",
    ),
    Claim(
        "Gemini exponents",
        _on("gemini", gemini),
        "0.59 and 0.49",
        SOURCE,
        published="0.5904 [−1.34, 2.87], 0.4932 (SE 0.1984)",
        title="The paper's language-model exponents replicate",
    ),
    Claim(
        "Composition laws",
        _on("laws", laws),
        "Each obeys its own law and no other",
        SOURCE,
        published="15 of 15",
        title="Each kind of growth obeys only its own law",
    ),
    Claim(
        "Closed forms",
        _on("consequences", consequences),
        "Within 1e-6 of a numerical solution, and the synergy counterexample is 4/17",
        SOURCE,
        published="4/17; the crossover's errors are withdrawn",
        title="The closed forms solve their equations",
    ),
    Claim(
        "Local β",
        _on("transitions", transitions),
        "Its sd is under 1e-6 on an exact solution, and it moves by over 0.1 in the rest",
        SOURCE,
        published="sd < 1e-6; kuramoto 1.7 → 20; logistic 0.5 → −∞; rosenbrock 0.52 → 0.98",
        title="β is steady only where the law holds",
    ),
    Claim(
        "Controls",
        _on("controls", controls),
        "Only real growth has 0 < β < 1 and a supported forecast; Newton's method has β > 1",
        SOURCE,
        published="no false positives; β > 1",
        title="Curves that do not grow are not claimed",
    ),
    Claim(
        "Coverage",
        _on("calibration", coverage),
        "95% intervals cover in 90 to 98% of cases",
        title="The intervals cover as often as they say",
    ),
    Claim(
        "Selection",
        _on("calibration", selection),
        "The true family wins or ties in 90%, and wins outright in 70% where no rival nests it",
        title="The right family of curve is picked",
    ),
    *(
        Claim(
            f"Blind test, {system}",
            _on(system, blind),
            "z < 2, over the trials' spread",
            SOURCE,
            published=published,
            title=f"β predicts the growth of {system}",
        )
        for system, published in {
            "attachment": "failed: 3.33 predicted, 0.34 measured",
            "rosenbrock": "failed: 20 predicted, 0.87 measured",
            "kuramoto": "β 0.55 ± 0.28; z 1.19",
        }.items()
    ),
    *(
        Claim(
            f"Forecast of {arm}, {window}",
            _on(arm, functools.partial(forecast, window=window)),
            "The label of most seeds, by the interval of predicted less observed exponent",
            title=f"Shallow reads forecast the error of {arm} at {window} depths",
        )
        for arm in ("ncr", "fwm")
        for window in WINDOWS
    ),
)
