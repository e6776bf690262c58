"""The recall paper's table and its walk over cache sizes, and how far the state really holds."""

import numpy as np
import pandas as pd

from statelab.launch.analysis.claims import (
    Claim,
    Incomplete,
    Vacuous,
    Verdict,
    by_seed,
    interval,
    met_if,
    select,
)
from statelab.launch.studies.sequence.judging import curve, listed

SOURCE = "Larson, “Constant-memory recall”, pebble research note, 2026"
HORIZONS, DECISION, HOLD = (454, 902, 1798), 902, 0.99
MARGIN, EXTENDED_SEEDS = 0.2, 9
TRAILS = 1 - HOLD  # a state further than this behind the uncapped transformer has not won
SINGLE_HOP = {"hops": 1}


def bar(rows: pd.DataFrame) -> float:
    """Three times chance."""
    return 3 * by_seed(rows, "deltanet", "chance").max()


def horizon(rows: pd.DataFrame) -> Verdict:
    worst = {
        n: by_seed(rows, "deltanet", "accuracy", length=n).min()
        for n in curve(rows, "deltanet", "accuracy", "length").index
    }
    if missing := set(HORIZONS) - set(worst):
        raise Incomplete(f"deltanet has no accuracy at length {min(missing)}")
    failed = next((length for length, least in worst.items() if not least >= HOLD), None)
    detail = f"worst seed {'/'.join(f'{worst[n]:.4f}' for n in HORIZONS)}; "
    detail += f"under {HOLD} from length {failed:,}" if failed else f"holds to {max(worst):,}"
    holds = not failed or failed > max(HORIZONS)
    return met_if(holds, ("HOLDS", "FAILS"), f"{detail}; {worst[max(worst)]:.4f} at {max(worst):,}")


def walk(rows: pd.DataFrame) -> Verdict:
    """From the largest cache down, for as long as the transformer keeps up with the state."""
    checked: dict[str, dict] = {"accuracy_without_filler": {}, "accuracy": {"length": DECISION}}
    for metric, where in checked.items():
        if (uncapped := by_seed(rows, "transformer", metric, **where)).mean() <= bar(rows):
            detail = f"the uncapped {metric} is {listed(uncapped)}, so no M* is certified"
            return Verdict("baseline non-competitive", detail, "vacuous")
    state = by_seed(rows, "deltanet", "accuracy", length=DECISION)
    whole = by_seed(rows, "transformer", "accuracy", length=DECISION).mean()
    sizes = curve(rows, "transformer", "capped_accuracy", "M", length=DECISION).index
    caught, judged, detail = np.inf, 0, "every cap keeps up"
    for M in sorted(set(sizes) - {1}, reverse=True):  # M=1 is only described
        capped = by_seed(rows, "transformer", "capped_accuracy", length=DECISION, M=M)
        if max(state.mean(), capped.mean()) <= bar(rows):
            continue
        if state.mean() <= bar(rows):
            raise Vacuous(
                f"deltanet scores {listed(state)}, so a cache has nothing to keep up with"
            )
        gaps, judged = state - capped, judged + 1
        if gaps.isna().any() or len(gaps) < 2:
            raise Incomplete("a paired interval needs the same two or more seeds of both arms")
        _, low, high = interval(gaps)
        if high < MARGIN:
            caught = M
            continue
        detail = f"at M={M} the gap is {low:.3f} to {high:.3f}"
        if low > MARGIN:
            break
        if len(gaps) < EXTENDED_SEEDS:
            raise Incomplete(
                f"{detail}, which straddles {MARGIN}: extend to {EXTENDED_SEEDS} seeds"
            )
        return Verdict("INDETERMINATE", f"{detail}, on {len(gaps)} seeds", "partly")
    if not judged:
        return Verdict("TIE", "neither arm clears three times chance at any M")
    label = "WIN" if caught >= 8 else "TIE" if caught == 4 else "LOSE"
    if label == "WIN" and state.mean() < whole - TRAILS:
        label, detail = "TIE", f"{detail}; but uncapped it scores {whole:.3f}"
    return Verdict(label, f"M* = {_size(rows, caught)} to match {state.mean():.3f}; {detail}")


def _size(rows: pd.DataFrame, M: float) -> str:
    if np.isinf(M):
        return "∞"
    cap = select(rows, metric="capped_accuracy", M=M).iloc[0]
    return f"{M} ({cap['cap_tokens']:,.0f} tokens, {cap['cap_bytes']:,.0f} bytes)"


def baseline(rows: pd.DataFrame) -> Verdict:
    plain = by_seed(rows, "transformer", "accuracy_without_filler")
    filled = by_seed(rows, "transformer", "accuracy", length=DECISION, filler="buffer")
    learns = min(plain.mean(), filled.mean()) >= 0.9
    return met_if(
        learns,
        ("LEARNS", "DOES NOT LEARN"),
        f"{listed(plain)} with no filler, {listed(filled)} at {DECISION}",
    )


def ablation(rows: pd.DataFrame) -> Verdict:
    matrix, vector = (
        by_seed(rows, arm, "accuracy_without_filler") for arm in ("deltanet", "vector")
    )
    if matrix.mean() <= bar(rows):
        raise Vacuous("deltanet itself does not clear three times chance")
    return met_if(
        vector.mean() <= bar(rows),
        ("SEPARATED", "NOT SEPARATED"),
        f"deltanet {listed(matrix)}, vector {listed(vector)}",
    )


def hops(rows: pd.DataFrame) -> Verdict:
    by_hops = curve(rows, "deltanet", "hop_accuracy", "h")
    trained, unseen = by_hops.loc[: rows["hops"].max()], by_hops.loc[rows["hops"].max() + 1 :]
    detail = ", ".join(f"{value:.3f} at h={h}" for h, value in by_hops.items())
    if trained.min() <= bar(rows):
        return Verdict("NOT LEARNED", detail, "missed")
    return met_if(unseen.min() > bar(rows), ("GENERALISES", "TRAINED HOPS ONLY"), detail)


CLAIMS = (
    Claim(
        "Horizon",
        horizon,
        f"Every deltanet seed has {HOLD} or more at lengths 454, 902 and 1798",
        SOURCE,
        per=["filler"],
        only=SINGLE_HOP,
        published={("buffer",): "0.9983 or more at 1,798, the longest tested"},
        title="The state keeps its facts for 1,798 tokens",
    ),
    Claim(
        "Ablation",
        ablation,
        "With no filler, deltanet clears three times chance and vector does not",
        SOURCE,
        only=SINGLE_HOP,
        published="0.9995 and 0.034",
        title="That takes a matrix, and not a vector",
    ),
    Claim(
        "Baseline",
        baseline,
        "The uncapped transformer reaches 0.9, with no filler and at 902 with the published one",
        SOURCE,
        only=SINGLE_HOP,
        published="0.028 and 0.031",
        title="The transformer learns the task",
    ),
    Claim(
        "Walk",
        walk,
        "M* is the smallest cache, in multiples of the state's bytes, surely within 0.2 of "
        "deltanet at 902: 8 or more wins, unless the state trails the uncapped one; 4 ties. "
        "FIFO eviction largely fixes it, since a cap "
        "short of the stream drops the bindings first",
        SOURCE,
        per=["filler"],
        only=SINGLE_HOP,
        beside=["accuracy_without_filler", "chance"],
        published={("buffer",): "baseline non-competitive"},
        title="A transformer needs eight times the bytes to keep up",
    ),
    Claim(
        "Multi-hop",
        hops,
        "deltanet clears three times chance at each trained number of hops, and then at the rest",
        SOURCE,
        unless=SINGLE_HOP,
        published="3 of 9 seeds leave chance, with no hop count in the query",
        title="The state answers more hops than it trained on",
    ),
)
