"""The registered predictions of Experiments B and D. Errors are means over all seeds."""

import itertools
from typing import Any

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import (
    Claim,
    Incomplete,
    Vacuous,
    Verdict,
    by_seed,
    met_if,
    select,
)
from statelab.launch.studies.floor import bounds
from statelab.launch.studies.sequence import HYBRID_PAPER
from statelab.launch.studies.sequence.judging import curve, listed, require_learned, verdict

MAIN: dict[str, Any] = {"overlap": "high", "layout": "early", "block": 1, "collisions": 0}
PURE, FITTED = ("state64", "state256", "state1024"), "state256"
WIDE = "hybrid_wide"  # at twice the width, its one cache is as large as the two of `attention`
NOISE = 0.02  # two standard errors of a mean over three seeds of 1,024 sequences, at worst
NOMINAL_BITS = 16
SOLVED = 0.125  # the error up to which the paper counts a hybrid as solving the task


def variant(rows: pd.DataFrame, **changed: Any) -> pd.DataFrame:
    """The runs that differ from the main comparison in just these conditions."""
    found = select(rows, **MAIN | changed)
    if found.empty:
        overrides = " ".join(f"task.{name}={value}" for name, value in changed.items())
        raise Incomplete(f"it needs a run with {overrides or 'the default task'}")
    return found


def errors(rows: pd.DataFrame, arm: str, metric: str = "error") -> pd.Series:
    return curve(rows, arm, metric, "N")


def _require_learned(rows: pd.DataFrame, *rivals: str) -> None:
    for arm in rivals:
        N = errors(rows, arm).index[0]
        require_learned(arm, f"N={N}", 1 - by_seed(rows, arm, "error", N=N))


def scalars(rows: pd.DataFrame, arm: str) -> float:
    return by_seed(rows, arm, "state_scalars").max()


def fitted_bits(rows: pd.DataFrame) -> float:
    bits = bounds.effective_bits(errors(rows, FITTED), scalars(rows, FITTED))
    if np.isnan(bits):
        raise Vacuous(f"the error of {FITTED} does not rise through 0.5, so p_eff has no fit")
    return bits


def overloaded(rows: pd.DataFrame, arm: str, least: float) -> pd.Series:
    """The errors at the loads whose ratio x, at the fitted p_eff, is `least` or more."""
    found = errors(rows, arm)
    return found[bounds.load_ratio(found.index, scalars(rows, arm), fitted_bits(rows)) >= least]


def rise(rows: pd.DataFrame) -> Verdict:
    _require_learned(rows, *PURE)
    fall = max(-errors(rows, arm).diff().min() for arm in PURE)
    least = pd.concat([overloaded(rows, arm, 4) for arm in PURE]).min()
    clauses = {
        f"greatest fall with N {max(fall, 0):.3f}": fall <= NOISE,
        f"least error {least:.3f} at x≥4, with p_eff {fitted_bits(rows):.2f}": least > 0.5,
    }
    return verdict(clauses)


def collapse(rows: pd.DataFrame) -> Verdict:
    """Equal x is equal N/m, whatever p_eff is."""
    by_ratio = {arm: errors(rows, arm) for arm in PURE}
    for arm, found in by_ratio.items():
        found.index /= scalars(rows, arm)
    gaps = {
        (a, b): (by_ratio[a] - by_ratio[b]).abs().max() for a, b in itertools.combinations(PURE, 2)
    }
    if np.isnan(list(gaps.values())).any():
        raise Incomplete("some pair of states shares no load ratio")
    return verdict({f"{a} and {b} within {gap:.3f}": gap <= 0.1 for (a, b), gap in gaps.items()})


def scissors(rows: pd.DataFrame) -> Verdict:
    hybrid, pure = errors(rows, "hybrid"), errors(rows, "state64")
    if 128 not in hybrid:
        raise Incomplete("there is no error at N=128")
    _require_learned(rows, "state64")
    worst = hybrid.loc[:128].max(skipna=False)
    judged = verdict(
        {
            f"hybrid at most {worst:.3f}": worst <= 0.05,
            f"state64 {pure[128]:.3f} at N=128": pure[128] > 0.5,
        }
    )
    return judged if worst <= 0.5 else Verdict("Failed", judged.detail)


def horizon(rows: pd.DataFrame) -> Verdict:
    mixed = variant(rows, layout="mixed")
    outside, inside = errors(mixed, "window"), errors(mixed, "window", "error_late")
    if not inside.min() < 0.5:
        raise Vacuous(f"window errs at least {inside.min():.3f} even on the bindings that it sees")
    clauses = {
        f"outside at least {outside.min():.3f}": outside.min() >= 1 - 2**-bounds.BITS - NOISE,
        f"inside {inside.min():.3f} to {inside.max():.3f}": inside.max() <= 0.1,
    }
    return verdict(clauses)


def fano(rows: pd.DataFrame) -> Verdict:
    margins = []
    for arm in PURE:
        found = errors(rows, arm)
        floor = bounds.fano_floor(bounds.load_ratio(found.index, scalars(rows, arm), NOMINAL_BITS))
        margins += list((found - floor)[floor > 0])
    if not margins:
        raise Vacuous("at 16 bits a scalar the floor is zero at every measured load")
    return verdict({f"least margin over the floor {min(margins):.3f}": min(margins) >= 0})


def overlap(rows: pd.DataFrame) -> Verdict:
    mixed = variant(rows, overlap="mixed")

    def gap(arm: str) -> float:
        return (errors(mixed, arm) - errors(mixed, arm, "error_low_overlap")).mean()

    detail = f"high overlap adds {gap(FITTED):+.3f} to the error of {FITTED}"
    if gap(FITTED) <= NOISE:
        return Verdict("Partial" if gap(FITTED) >= -NOISE else "Failed", detail)
    return verdict(
        {detail: True, f"and {gap('hybrid'):+.3f} to hybrid's": gap("hybrid") < gap(FITTED)}
    )


def compressibility(rows: pd.DataFrame) -> Verdict:
    nominal = fitted_bits(variant(rows)) * scalars(variant(rows), FITTED) / bounds.BITS
    clauses: dict = {}
    for block in (4, 16):
        found = bounds.half_load(errors(variant(rows, block=block), FITTED))
        if np.isnan(found):
            raise Vacuous(f"with blocks of {block}, the error does not rise through 0.5")
        effective = nominal * bounds.BITS / (bounds.BITS - np.log2(block))
        text = f"blocks of {block}: N50 {found:.1f}, predicted {effective:.1f}, plain {nominal:.1f}"
        clauses[text] = abs(np.log(found / effective)) < abs(np.log(found / nominal))
    return verdict(clauses)


def window_only(rows: pd.DataFrame) -> Verdict:
    _require_learned(rows, "hybrid_window")
    least = overloaded(rows, "hybrid_window", 4).min()
    return verdict({f"hybrid_window errs at least {least:.3f} at x≥4": least > 0.5})


def falsification(rows: pd.DataFrame) -> Verdict:
    pure = pd.concat([overloaded(rows, arm, 8) for arm in PURE]).min()
    hybrid = overloaded(rows, "hybrid", 4).min()
    if np.isnan(pure):
        raise Incomplete("no load reaches x=8")
    detail = f"least errors: pure states {pure:.3f} at x≥8, hybrid {hybrid:.3f} at x≥4"
    return met_if(not (pure <= 0.1 or hybrid > 0.5), ("Not falsified", "Falsified"), detail)


def collision_control(rows: pd.DataFrame) -> Verdict:
    error_floor, loss_floor = bounds.collision_floor(rows["collisions"].iloc[0])
    error = errors(rows, "hybrid") - error_floor
    loss = errors(rows, "hybrid", "log_loss") - loss_floor
    judged = verdict(
        {
            f"error {error.min():+.3f} to {error.max():+.3f} from {error_floor:.3f}": (
                error.abs() <= 0.05
            ).all(),
            f"loss {loss.min():+.2f} to {loss.max():+.2f} bits from {loss_floor:.2f}": (
                loss.abs() <= 0.4
            ).all(),
        }
    )
    label, detail = judged.label, judged.detail
    if error.min() < -0.02:
        detail += "; over 0.02 below the floor, which is sampling noise or a bug"
    return Verdict("Failed" if error.max() > 0.15 else label, detail)


def alignment(rows: pd.DataFrame) -> Verdict:
    initial, early, final = (
        by_seed(rows, "hybrid", "mutual_knn", checkpoint=name)
        for name in ("initial", "early", "final")
    )
    solving = by_seed(rows, "hybrid", "error", N=errors(rows, "hybrid").index[-1]) <= SOLVED
    if not solving.any():
        raise Vacuous("no hybrid solves the task")
    others = pd.concat([early, final[~solving]]).mean()
    clauses = {
        f"solving {final[solving].mean():.3f} above initial {initial.mean():.3f}": (
            final[solving].mean() > initial.mean()
        ),
        f"early and failing {others:.3f} not above it": others <= initial.mean(),
    }
    return verdict(clauses, divisible=False)


def equal_bytes(rows: pd.DataFrame) -> Verdict:
    N, arms = errors(rows, "attention").index[-1], ("attention", WIDE)
    control = by_seed(rows, "attention", "error", N=N)
    if not (control <= 0.05).all():
        raise Vacuous(f"attention has not learned the task: it errs {listed(control)} at N={N}")
    sizes = {arm: by_seed(rows, arm, "state_bytes").max() for arm in arms}
    if max(sizes.values()) > 1.05 * min(sizes.values()):
        raise Vacuous(f"the bytes are not within 5%: {sizes['attention']:,.0f}, {sizes[WIDE]:,.0f}")
    lead = control.mean() - errors(rows, WIDE)[N]
    detail = (
        f"{arm} errs {listed(by_seed(rows, arm, 'error', N=N))} with {size:,.0f} bytes"
        for arm, size in sizes.items()
    )
    return Verdict(
        "TIE" if abs(lead) <= NOISE else "WIN" if lead > 0 else "LOSE", "; ".join(detail)
    )


CLAIMS = (
    Claim(
        "B-i",
        rise,
        "A pure state's error never falls with N, and is over 0.5 at x≥4",
        HYBRID_PAPER,
        only=MAIN,
        published="Supported",
        title="A fixed state errs more as the load grows",
    ),
    Claim(
        "B-ii",
        collapse,
        "The three states agree within 0.1 at equal x",
        HYBRID_PAPER,
        only=MAIN,
        published="Partial: up to 0.15",
        title="Its error depends only on load over size",
    ),
    Claim(
        "B-iii",
        scissors,
        "Up to N=128 hybrid errs at most 0.05, and there state64 errs over 0.5",
        HYBRID_PAPER,
        only=MAIN,
        published="Partial: 0.060 and 0.994; met at twice the steps",
        title="One attention layer removes the floor",
    ),
    Claim(
        "B-iv",
        horizon,
        "A window errs at most 0.1 inside, and is at chance outside",
        HYBRID_PAPER,
        across=tuple(MAIN),
        published="Partial",
        title="A window recalls only what is inside it",
    ),
    Claim(
        "B-v",
        fano,
        "No pure state beats the Fano floor at 16 bits a scalar",
        HYBRID_PAPER,
        only=MAIN,
        published="Supported",
        title="No state beats the bound from information theory",
    ),
    Claim(
        "B-vi",
        overlap,
        "High overlap adds error, and less to a hybrid's",
        HYBRID_PAPER,
        across=tuple(MAIN),
        published="Partial: no effect",
        title="Look-alike distractors add error",
    ),
    Claim(
        "B-vii",
        compressibility,
        "With values repeated c times, N50 follows an entropy of 8 − log₂c bits",
        HYBRID_PAPER,
        across=tuple(MAIN),
        published="Partial: at c=16, not at 4",
        title="A state holds more bindings if they compress",
    ),
    Claim(
        "B-viii",
        window_only,
        "A window-only hybrid errs over 0.5 at x≥4, like a pure state",
        HYBRID_PAPER,
        only=MAIN,
        published="Supported",
        title="Windowed attention does not remove the floor",
    ),
    Claim(
        "B falsification",
        falsification,
        "Falsified if a pure state errs 0.1 or less at x≥8, or hybrid over 0.5 throughout x≥4",
        HYBRID_PAPER,
        only=MAIN,
        published="Not falsified",
        title="No result contradicts the theory outright",
    ),
    Claim(
        "Collision control",
        collision_control,
        "hybrid is within 0.05 of the error c/(c+1), and 0.4 bits of the loss log₂(c+1)",
        HYBRID_PAPER,
        per=["collisions"],
        only={"overlap": "high", "layout": "early", "block": 1},
        unless={"collisions": 0},
        published={(1,): "Both met", (3,): "Error met, loss not", (7,): "Error met, loss not"},
        title="With ambiguous keys, error meets its exact floor",
    ),
    Claim(
        "Equal bytes",
        equal_bytes,
        "If attention errs at most 0.05, WIN when a hybrid of its bytes errs less (not registered)",
        HYBRID_PAPER,
        only=MAIN,
        published="attention errs 0.912",
        title="A hybrid beats attention that holds as many bytes",
    ),
    Claim(
        "D-i",
        alignment,
        "Only solving hybrids' blocks align (mutual k-NN) above their initial values",
        HYBRID_PAPER,
        only=MAIN,
        published="Failed: 0.284 against 0.576",
        title="The two layers of a solving hybrid grow alike",
    ),
)
