"""The registered predictions of Experiments E and D-ii. A cell is a pair (T, N)."""

import itertools
from collections.abc import Callable

import pandas as pd

from statelab.launch.analysis.claims import Claim, Vacuous, Verdict, by_seed
from statelab.launch.studies.sequence import HYBRID_PAPER
from statelab.launch.studies.sequence.judging import (
    COLLAPSED,
    PASS_MARK,
    PASS_RULE,
    curve,
    listed,
    passes,
    require_learned,
    verdict,
)

LENGTHS, LOADS = (40, 64, 128, 256), (4, 16, 64)
GRID = list(itertools.product(LENGTHS, LOADS))
RIVALS = ("state", "attention8", "hybrid_b1", "hybrid_window")
LONG, LOADED = (256, 16), (40, 64)  # the cells that lean on tracking, and on recall
FAR = (2048, 64)
CHANNELS = ("state", "attention")


def accuracy(rows: pd.DataFrame, arm: str, cell: tuple, metric: str = "accuracy") -> pd.Series:
    return by_seed(rows, arm, metric, T=cell[0], N=cell[1])


def passed(rows: pd.DataFrame, arm: str) -> list[tuple[int, int]]:
    return [cell for cell in GRID if passes(accuracy(rows, arm, cell))]


def _require_learned(rows: pd.DataFrame, *rivals: str) -> None:
    for arm in rivals:
        require_learned(arm, str(GRID[0]), accuracy(rows, arm, GRID[0]))


def hybrid_passes(rows: pd.DataFrame) -> Verdict:
    cells, hardest = passed(rows, "hybrid"), GRID[-1]
    easier = len(set(cells) - {hardest})
    return verdict(
        {
            f"passes {hardest}: {listed(accuracy(rows, 'hybrid', hardest))}": hardest in cells,
            f"passes {easier} of the {len(GRID) - 1} easier cells": easier == len(GRID) - 1,
        }
    )


def state_is_bounded(rows: pd.DataFrame) -> Verdict:
    _require_learned(rows, "state")
    light, heavy = (accuracy(rows, "state", (256, N)) for N in (4, 64))
    return verdict(
        {
            f"passes (256, 4): {listed(light)}": passes(light),
            f"mean {heavy.mean():.3f} at (256, 64)": heavy.mean() <= 0.5,
        }
    )


def fits_but_fails(arm: str) -> Callable[[pd.DataFrame], Verdict]:
    def rule(rows: pd.DataFrame) -> Verdict:
        _require_learned(rows, arm)
        short, long = (accuracy(rows, arm, (T, 4)) for T in (40, 256))
        fails = all(T < 256 for T, _ in passed(rows, arm))
        return verdict(
            {
                f"passes (40, 4): {listed(short)}": passes(short),
                f"fails T=256: {listed(long)} at N=4": fails,
            }
        )

    return rule


def window_fails(rows: pd.DataFrame) -> Verdict:
    _require_learned(rows, "hybrid_window")
    cells = [cell for cell in passed(rows, "hybrid_window") if cell[1] >= 16]
    means = (f"{accuracy(rows, 'hybrid_window', (256, N)).mean():.3f}" for N in (16, 64))
    return verdict({f"passes {len(cells)} cells; means {' and '.join(means)} at T=256": not cells})


def witness(rows: pd.DataFrame) -> Verdict:
    _require_learned(rows, *RIVALS)
    theirs = {cell for arm in RIVALS for cell in passed(rows, arm)}
    cells = [cell for cell in passed(rows, "hybrid") if cell not in theirs]
    detail = f"only hybrid passes in {len(cells)} cells: {', '.join(map(str, cells))}"
    return Verdict("Met", detail) if cells else Verdict("Not met", "hybrid passes no cell alone")


def beyond(rows: pd.DataFrame) -> Verdict:
    near, far = accuracy(rows, "hybrid", GRID[-1]), accuracy(rows, "hybrid", FAR, "far_accuracy")
    return verdict(
        {
            f"{GRID[-1]}: {listed(near)}": (near >= 0.99).all(),
            f"{FAR}: {listed(far)}": (far >= PASS_MARK).all(),
        }
    )


def fair_separation(rows: pd.DataFrame) -> Verdict:
    """A state that fails everywhere shows only that it did not train."""
    light = accuracy(rows, "state", (256, 4))
    if not (light >= PASS_MARK).all():
        raise Vacuous(
            f"state does not reach {PASS_MARK} at (256, 4) on every seed: {listed(light)}"
        )
    for N in curve(rows, "state", "accuracy", "N", T=256).index:
        hybrid, state = (accuracy(rows, arm, (256, N)) for arm in ("hybrid", "state"))
        if apart := (hybrid >= PASS_MARK).all() and (state < 0.5).all():
            break
    return verdict({f"at (256, {N}) hybrid {listed(hybrid)}, state {listed(state)}": apart})


def _require_a_solver(rows: pd.DataFrame) -> None:
    if not passes(accuracy(rows, "hybrid", LONG)):
        raise Vacuous(f"hybrid does not pass {LONG}, so there is no solution to take apart")


def probes(rows: pd.DataFrame) -> Verdict:
    _require_a_solver(rows)
    clauses = {}
    for target, leader, other in [("referent", *CHANNELS), ("value", *CHANNELS[::-1])]:
        lead, rest = (
            by_seed(rows, "hybrid", f"probe_{target}", channel=c).mean() for c in (leader, other)
        )
        text = f"{target}: {leader} {lead:.3f}, {other} {rest:.3f}"
        clauses[text] = lead >= 0.5 and lead - rest >= 0.2
    return verdict(clauses, divisible=False)


def _lesioned(rows: pd.DataFrame, channel: str, cell: tuple) -> pd.Series:
    return accuracy(rows, "hybrid", cell, f"accuracy_without_{channel}")


def lesions_differ(rows: pd.DataFrame) -> Verdict:
    _require_a_solver(rows)
    clauses = {}
    for channel, cells in zip(CHANNELS, [(LONG, LOADED), (LOADED, LONG)], strict=True):
        own, other = (
            (accuracy(rows, "hybrid", c) - _lesioned(rows, channel, c)).mean() for c in cells
        )
        text = f"without {channel}: −{own:.3f} at {cells[0]}, −{other:.3f} at {cells[1]}"
        clauses[text] = own >= 0.5 and own > other
    return verdict(clauses, divisible=False)


def both_needed(rows: pd.DataFrame) -> Verdict:
    _require_a_solver(rows)
    best = {c: max(_lesioned(rows, c, cell).max() for cell in (LONG, LOADED)) for c in CHANNELS}
    clauses = {f"without {c} at most {value:.3f}": value <= COLLAPSED for c, value in best.items()}
    return verdict(clauses, divisible=False)


CLAIMS = (
    Claim(
        "E-i",
        hybrid_passes,
        f"hybrid passes (256, 64) and every easier cell; {PASS_RULE}",
        HYBRID_PAPER,
        published="0.801 there",
        title="A hybrid tracks and recalls at once",
    ),
    Claim(
        "E-ii",
        state_is_bounded,
        f"state passes (256, 4), and is 0.5 or less at (256, 64); {PASS_RULE}",
        HYBRID_PAPER,
        published="0.269",
        title="A pure state does so only for few bindings",
    ),
    Claim(
        "E-iii",
        fits_but_fails("attention8"),
        f"attention8 passes (40, 4), fails T=256; {PASS_RULE}",
        HYBRID_PAPER,
        published="Fails both",
        title="A transformer fits short streams and fails on long ones",
    ),
    Claim(
        "E-iv",
        fits_but_fails("hybrid_b1"),
        f"hybrid_b1 passes (40, 4), fails T=256; {PASS_RULE}",
        HYBRID_PAPER,
        published="Fails both",
        title="So does a hybrid that cannot reflect",
    ),
    Claim(
        "E-v",
        window_fails,
        f"hybrid_window fails wherever N≥16; {PASS_RULE}",
        HYBRID_PAPER,
        published="0.275 and 0.044",
        title="A hybrid with only a window cannot recall",
    ),
    Claim(
        "Witness",
        witness,
        f"In some cell only hybrid passes; {PASS_RULE}",
        HYBRID_PAPER,
        published="Met in 7 cells",
        title="Somewhere only the hybrid succeeds",
    ),
    Claim(
        "D-ii(a)",
        probes,
        "The state leads on the referent and attention on the value, by 0.2 and with 0.5 or more",
        HYBRID_PAPER,
        published="Failed",
        title="The state holds the product, and attention the value",
    ),
    Claim(
        "D-ii(b)",
        lesions_differ,
        f"Losing the state costs 0.5 at {LONG}, and more than at {LOADED}; attention the reverse",
        HYBRID_PAPER,
        published="Failed",
        title="Removing each kind of layer harms its own skill",
    ),
    Claim(
        "Joint necessity",
        both_needed,
        f"Either lesion leaves every seed at {COLLAPSED} or less in both cells (not registered)",
        HYBRID_PAPER,
        published="At most 0.008",
        title="The hybrid needs both kinds of layer",
    ),
    Claim(
        "Beyond",
        beyond,
        f"Every hybrid seed reaches 0.99 at {GRID[-1]} and 0.9 at {FAR} (not registered)",
        HYBRID_PAPER,
        published="0.801 at the first",
        title="The hybrid holds for 2,048 swaps",
    ),
    Claim(
        "Fair separation",
        fair_separation,
        "At some load every hybrid seed passes and every state seed is under 0.5, though state "
        "passes N=4 (not registered)",
        HYBRID_PAPER,
        published="One state seed solves N=16",
        title="The hybrid beats a pure state that did learn",
    ),
)
