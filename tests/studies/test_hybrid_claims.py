"""The hybrid paper's rules, on its authors' own results and on results that break them."""

import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from statelab.launch.analysis.claims import judge
from statelab.launch.studies import find_study
from statelab.launch.studies.floor import bounds, figures
from statelab.launch.studies.floor.claims import MAIN

ARMS = {
    "dp2": "product2",
    "dp4": "product4",
    "diag": "diagonal",
    "attn": "attention",
    "attn8": "attention8",
    "swa": "window",
    "hybrid_local": "hybrid_window",
    "state3": "state",
}


def arm_of(run):
    name = run["arch"][2:].removesuffix("_d2a")
    return ARMS.get(name, name)


def verdicts(study, rows, apart=()):
    found = (v for claim in find_study(study).claims for v in judge(claim, rows, apart))
    return {" ".join([v["claim"], *map(str, v["conditions"].values())]): v for v in found}


def labels(found):
    return {name: v["verdict"] for name, v in found.items()}


def s5_rows(runs, seeds, easiest=1.0):
    """Each cell at the longest budget that it was given. The authors did not measure T=2."""
    runs = sorted(
        (r for r in runs if r["study"] == "s5" and r["seed"] < seeds), key=lambda r: r["steps"]
    )
    longest = {(r["arch"], r["stream"], r["seed"]): r for r in runs}
    return pd.DataFrame(
        {
            "arm": arm_of(r),
            "seed": r["seed"],
            "stream": r["stream"],
            "metric": "accuracy",
            "T": int(T),
            "value": v,
        }
        for r in longest.values()
        for T, v in (r["final_acc"] | {2: easiest}).items()
    )


def test_s5_gives_the_published_verdicts(published_hybrid):
    rows = s5_rows(published_hybrid, seeds=3)
    found = labels(verdicts("s5", rows, ["stream"]))
    assert len(found) == 10 and set(found.values()) == {"Supported"}

    later = verdicts("s5", s5_rows(published_hybrid, seeds=8), ["stream"])["C-iii"]
    assert later["verdict"] == "Partial" and "0.375" in later["detail"]
    flipped = rows.assign(value=rows["value"].where(rows["T"] == 2, 1 - rows["value"]))
    assert set(labels(verdicts("s5", flipped, ["stream"])).values()) == {"Failed"}


def test_a_rival_that_cannot_multiply_two_permutations_shows_nothing(published_hybrid):
    rows = s5_rows(published_hybrid, seeds=3, easiest=0.1)
    for given, label in (rows, "vacuous"), (rows[rows["T"] > 2], "incomplete"):
        found = labels(verdicts("s5", given, ["stream"]))
        standing = {name for name in found if found[name] != label}
        assert standing == {"C-ii", "C-vi swap", "C-vi general"}


def floor_rows(runs, hybrid_steps=12_000):
    rows = []
    for r in (r for r in runs if r["study"] == "floor"):
        cell = {"overlap": r["kappa"], "layout": r.get("layout", "early")}
        cell |= {"block": r["value_block"], "collisions": r.get("collide", 0)}
        if arm_of(r) == "hybrid" and cell == MAIN and r["steps"] != hybrid_steps:
            continue
        cell |= {"arm": arm_of(r), "seed": r["seed"]}
        final, size = r["final"].get("high", r["final"]), re.search(r"state(\d+)", r["arch"])
        rows.append(cell | {"metric": "state_scalars", "value": int(size[1]) if size else 64})
        for metric, field, by_load in [
            ("error", "err", final),
            ("log_loss", "nll_bits", final),
            ("error_low_overlap", "err", r["final"].get("low", {})),
            ("error_late", "err", r["bindings_late"] if cell["layout"] == "mixed" else {}),
        ]:
            rows += [
                cell | {"metric": metric, "N": int(N), "value": v[field]}
                for N, v in by_load.items()
            ]
    return pd.DataFrame(rows)


def test_floor_gives_the_published_verdicts(published_hybrid):
    rows = floor_rows(published_hybrid)
    found = verdicts("floor", rows, list(MAIN))
    assert labels(found) == {
        "B-i": "Supported",
        "B-ii": "Partial",
        "B-iii": "Partial",
        "B-iv": "Partial",
        "B-v": "vacuous",  # published: Supported, though the floor is zero at every load
        "B-vi": "Partial",
        "B-vii": "Partial",
        "B-viii": "vacuous",  # published: Supported, though the arm is at chance on two bindings
        "B falsification": "Not falsified",
        "Collision control 1": "Supported",
        "Collision control 3": "Partial",
        "Collision control 7": "Partial",
        "Equal bytes": "vacuous",
        "D-i": "incomplete",  # the file holds no alignments
    }
    assert "p_eff 0.39" in found["B-i"]["detail"]
    assert "state256 and state1024 within 0.022" in found["B-ii"]["detail"]
    doubled = verdicts("floor", floor_rows(published_hybrid, 24_000), list(MAIN))
    assert doubled["B-iii"]["verdict"] == "Supported"
    assert len({figure.name for figure in figures.draw(rows)}) == 10

    # A pure state that never errs, at loads far past its bits, breaks the theory.
    perfect = (rows["arm"] == "state64") & (rows["metric"] == "error")
    broken = rows.assign(
        value=rows["value"].mask(perfect, 0.0), N=rows["N"].mask(perfect, rows["N"] * 4)
    )
    found = labels(verdicts("floor", broken, list(MAIN)))
    assert (found["B-v"], found["B falsification"]) == ("Failed", "Falsified")


@pytest.mark.parametrize(
    ("early", "final", "error", "label"),
    [(0.527, 0.284, 0.0, "Failed"), (0.527, 0.7, 0.0, "Supported"), (0.527, 0.7, 0.5, "vacuous")],
)
def test_alignment_rule(early, final, error, label):
    rows = [{"metric": "error", "N": 128, "value": error}]
    for name, value in {"initial": 0.576, "early": early, "final": final}.items():
        rows.append({"metric": "mutual_knn", "checkpoint": name, "value": value})
    rows = pd.DataFrame(rows).assign(arm="hybrid", seed=0, **MAIN)
    assert verdicts("floor", rows)["D-i"]["verdict"] == label


def test_floors():
    assert bounds.load_ratio(128, 64, 16) == 1
    np.testing.assert_allclose(bounds.shannon_floor([0.5, 1, 2, 8]), [0, 0, 4, 7])
    np.testing.assert_allclose(bounds.fano_floor([1.1, 2, 8]), [0, 0.375, 0.75])
    assert bounds.collision_floor(7) == (0.875, 3)
    assert bounds.half_load(pd.Series({4: 0.1, 8: 0.3, 32: 0.7})) == pytest.approx(16)
    assert np.isnan(bounds.half_load(pd.Series({4: 0.6, 8: 0.9})))


def test_conjunction_gives_the_published_verdicts(published_hybrid):
    rows = [
        {
            "arm": arm_of(r),
            "seed": r["seed"],
            "metric": "accuracy",
            "T": int(at[1]),
            "N": int(at[2]),
            "value": v,
        }
        for r in published_hybrid
        if r["study"] == "conjunction" and r["steps"] == 120_000
        for name, v in r["final_acc"].items()
        if (at := re.fullmatch(r"T(\d+)_N(\d+)", name))
    ]
    # The authors' probes, and the most that any of their lesioned cells scored.
    probes = {
        ("referent", "state"): [0.838, 0.020, 0.066],
        ("referent", "attention"): [0.620, 0.996, 0.527],
        ("value", "state"): [0.004, 0.004, 0.003],
        ("value", "attention"): [1, 1, 1],
    }
    for (target, channel), values in probes.items():
        for seed, value in enumerate(values):
            of = {"arm": "hybrid", "seed": seed}
            T, N = (256, 16) if target == "value" else (40, 64)
            rows.append(of | {"metric": f"probe_{target}", "channel": channel, "value": value})
            rows.append(
                of | {"metric": f"accuracy_without_{channel}", "T": T, "N": N, "value": 0.008}
            )
    found = verdicts("conjunction", pd.DataFrame(rows))
    assert labels(found) == {
        "E-i": "Partial",
        "E-ii": "Supported",
        "E-iii": "Partial",
        "E-iv": "Partial",
        "E-v": "Supported",
        "Witness": "Met",
        "D-ii(a)": "Failed",
        "D-ii(b)": "Failed",
        "Joint necessity": "Supported",
        "Beyond": "incomplete",
        "Fair separation": "vacuous",
    }
    assert "in 7 cells" in found["Witness"]["detail"]
    assert "0.269" in found["E-ii"]["detail"] and "0.275 and 0.044" in found["E-v"]["detail"]


@pytest.mark.parametrize(
    ("far", "state", "want"),
    [
        (0.95, (0.95, 0.7, 0.4), ["Supported", "Supported"]),
        (0.85, (0.95, 0.7, 0.5), ["Partial", "Failed"]),
        (np.nan, (0.8, 0.1, 0.1), ["Partial", "vacuous"]),
    ],
)
def test_the_unregistered_conjunction_claims_need_every_seed(far, state, want):
    rows = []
    for seed in range(3):
        last, of = seed == 2, {"seed": seed, "metric": "accuracy", "T": 256}
        for N, value in zip((4, 16, 64), state if last else (1, 0.1, 0.1), strict=True):
            rows += [
                of | {"arm": a, "N": N, "value": v} for a, v in [("hybrid", 1), ("state", value)]
            ]
        at = {"arm": "hybrid", "metric": "far_accuracy", "T": 2048, "N": 64}
        rows.append(of | at | {"value": far if last else 1})
    found = labels(verdicts("conjunction", pd.DataFrame(rows)))
    assert [found["Beyond"], found["Fair separation"]] == want


@pytest.mark.parametrize(
    ("control", "hybrid", "want"),
    [(0.04, 0.0, "WIN"), (0.0, 0.01, "TIE"), (0.0, 0.1, "LOSE"), (0.9, 0.0, "vacuous")],
)
def test_equal_bytes_needs_a_control_that_learned(control, hybrid, want):
    rows = [
        MAIN | {"arm": arm, "seed": 0} | row
        for arm, error in [("attention", control), ("hybrid_wide", hybrid)]
        for row in [
            {"metric": "error", "N": 128, "value": error},
            {"metric": "state_bytes", "value": 1000},
        ]
    ]
    assert labels(verdicts("floor", pd.DataFrame(rows)))["Equal bytes"] == want


def test_a_win_over_a_rival_that_never_learned_is_no_win():
    saved = Path(__file__).parents[2] / "docs/results"
    found = labels(verdicts("conjunction", pd.read_csv(saved / "conjunction-tracking.csv")))
    assert {found[name] for name in ("E-ii", "E-v", "Witness")} == {"vacuous"}
    walks = labels(verdicts("recall", pd.read_csv(saved / "recall.csv"), ["hops"]))
    assert (walks["Walk buffer"], walks["Walk clauses"]) == ("WIN", "TIE")
