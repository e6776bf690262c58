"""The registered predictions of Experiment C. Each stream is judged by itself, at T=256."""

import functools

import pandas as pd

from statelab.launch.analysis.claims import Claim, Verdict, by_seed
from statelab.launch.studies.sequence import HYBRID_PAPER
from statelab.launch.studies.sequence.judging import (
    PASS_MARK,
    PASS_RULE,
    listed,
    passes,
    require_learned,
    verdict,
)

EASIEST, TRAINED, JUDGED = 2, 40, 256


def clause(rows: pd.DataFrame, arm: str, should_pass: bool, T: int = JUDGED) -> dict[str, bool]:
    accuracy = by_seed(rows, arm, "accuracy", T=T)
    if not should_pass:
        require_learned(arm, f"T={EASIEST}", by_seed(rows, arm, "accuracy", T=EASIEST))
    wanted = "passes" if should_pass else "fails"
    return {f"{arm} {wanted} T={T}: {listed(accuracy)}": passes(accuracy) == should_pass}


def outcome(rows: pd.DataFrame, arm: str, should_pass: bool) -> Verdict:
    return verdict(clause(rows, arm, should_pass))


def ladder(rows: pd.DataFrame) -> Verdict:
    """Below the pass mark the means differ only by noise, so the order is of passing seeds."""
    arms = ("delta_b2", "product2", "product4")
    shares = pd.Series([(by_seed(rows, a, "accuracy", T=JUDGED) >= PASS_MARK).mean() for a in arms])
    judged = verdict(
        clause(rows, "delta_b2", False)
        | clause(rows, "product4", True)
        | {f"passing shares do not fall: {listed(shares)}": shares.is_monotonic_increasing}
    )
    return judged if shares.iloc[-1] else Verdict("Failed", judged.detail)


def transformers(rows: pd.DataFrame) -> Verdict:
    clauses = clause(rows, "attention", False) | clause(rows, "attention8", False)
    if (rows["stream"] == "swap").all():  # the paper asks the control to fit this stream alone
        clauses |= clause(rows, "attention8", True, TRAINED)
    return verdict(clauses)


def _expect(arm: str, should_pass: bool) -> functools.partial:
    return functools.partial(outcome, arm=arm, should_pass=should_pass)


CLAIMS = (
    Claim(
        "C-i",
        _expect("delta_b1", False),
        f"DeltaNet with β below 1 fails; {PASS_RULE}",
        HYBRID_PAPER,
        per=["stream"],
        published="Supported",
        title="A delta rule that cannot reflect loses track",
    ),
    Claim(
        "C-ii",
        _expect("delta_b2", True),
        f"With β up to 2, one factor passes swaps; {PASS_RULE}",
        HYBRID_PAPER,
        only={"stream": "swap"},
        published="Supported",
        title="One that can reflect tracks swaps",
    ),
    Claim(
        "C-iii",
        ladder,
        f"The general stream improves with 1, 2 and 4 factors: 1 fails and 4 passes; {PASS_RULE}",
        HYBRID_PAPER,
        only={"stream": "general"},
        published="Supported on 3 seeds; 3 of 8 pass",
        title="Any permutation takes four reflections",
    ),
    Claim(
        "C-iv",
        transformers,
        f"Transformers fail, though 8 layers fit swaps at T=40; {PASS_RULE}",
        HYBRID_PAPER,
        per=["stream"],
        published="Supported",
        title="Transformers lose track",
    ),
    Claim(
        "C-v",
        _expect("diagonal", False),
        f"The diagonal SSM fails; {PASS_RULE}",
        HYBRID_PAPER,
        per=["stream"],
        published="Supported",
        title="A diagonal state loses track",
    ),
    Claim(
        "C-vi",
        _expect("lstm", True),
        f"The LSTM passes; {PASS_RULE}",
        HYBRID_PAPER,
        per=["stream"],
        published="Supported",
        title="An LSTM keeps track",
    ),
)
