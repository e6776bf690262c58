import numpy as np
import pandas as pd
import pytest

from statelab.launch.analysis.claims import UNFINISHED, judge
from statelab.launch.studies.ncr import ablation, bank, cost
from statelab.launch.studies.ncr.claims import CLAIMS, RECOVERED
from statelab.launch.studies.ncr.depths import Grid


def verdicts(rows, claims=CLAIMS):
    found = (verdict for claim in claims for verdict in judge(claim, pd.DataFrame(rows)))
    return {(v["claim"], *v["conditions"].values()): v for v in found}


def invented(K=8, ncr=1.0, fwm=0.1, seeds=5):
    """Rows in which every seed of an arm has the same recovery beyond h=7."""
    for arm, deep in {"ncr": ncr, "fwm": fwm, "loopedvec": 0.0}.items():
        for seed in range(seeds):
            cell = {"arm": arm, "seed": seed, "K": K}
            yield cell | {"metric": "parameters", "value": 1000}
            for h in Grid(K).measured:
                yield cell | {"metric": RECOVERED, "h": h, "value": deep if h > 7 else 0.95}


def changed(rows, value, **where):
    return [row | {"value": value} if where.items() <= row.items() else row for row in rows]


def test_the_registered_depths():
    assert Grid(8).ladder == [5, 13, 21, 29, 61, 125, 253, 509, 1021]
    assert Grid(12).ladder == [9, 21, 45, 93, 189, 381, 765, 1533]
    for K, star, sweep, p2 in [
        (8, 61, (57, 64), 29),
        (12, 57, (49, 60), 45),
        (16, 125, (113, 128), 61),
    ]:
        grid = Grid(K)
        assert (grid.star, (grid.sweep[0], grid.sweep[-1]), grid.p2_point) == (star, sweep, p2)
    assert [Grid(8).residue(h) for h in (59, 60, 64)] == ["train-residue", "novel", "identity"]


def test_revivals_are_reported_and_not_readmitted():
    grid = Grid(8)
    recovered = dict.fromkeys(grid.measured, 1.0)
    assert grid.looks_like_a_reducer(recovered)
    recovered |= {125: 0.5, 253: 0.1, 1021: np.nan}
    assert (grid.failure_front(recovered), grid.revivals(recovered)) == (125, [509])
    assert not grid.looks_like_a_reducer(recovered)


def test_published_measurements_give_the_stored_verdicts(published_ncr):
    rows = []
    for cell in published_ncr["cells"]:
        common = {"arm": cell["arm"], "seed": cell["seed"], "K": 8}
        rows.append(common | {"metric": "parameters", "value": cell["params"]})
        for h, scores in cell["measured"].items():
            locked = {"locked_mean_cos": cell.get("predicted_mean_cos", {}).get(h)}
            rows += [
                common | {"metric": m, "h": int(h), "value": v}
                for m, v in (scores | locked).items()
            ]
        recovered = {int(h): scores[RECOVERED] for h, scores in cell["measured"].items()}
        assert Grid(8).failure_front(recovered) == cell["failure_front"]
    found, stored = verdicts(rows), published_ncr["verdict"]
    assert found["Axis A", 8]["verdict"] == stored["axis_a"]
    assert found["Axis C", 8]["verdict"] == stored["axis_c"]
    assert (
        found["Axis C", 8]["detail"]
        == "4 of 5 seeds follow their prediction to h=125, 0 of 5 to 509"
    )
    assert (found["P1", 8]["verdict"] == "PASS") == stored["P1"]
    assert "first fails at 253" in found["P1", 8]["detail"]
    assert (found["P2", 8]["verdict"] == "PASS") == stored["P2"]


@pytest.mark.parametrize(
    ("ncr", "labels"),
    [
        (0.9, ["WIN", "SEP-PARTIAL", "TIE"]),
        (0.7, ["SEP-PARTIAL", "TIE", "LOSE"]),
        (0.5, ["TIE", "LOSE", "LOSE"]),
    ],
)
def test_the_axis_a_table(ncr, labels):
    found = [verdicts(invented(ncr=ncr, fwm=fwm), CLAIMS[:1]) for fwm in (0.5, 0.7, 0.9)]
    assert [v["Axis A", 8]["verdict"] for v in found] == labels


@pytest.mark.parametrize(
    ("rows", "label"),
    [
        (changed(invented(), 0.1, arm="ncr", h=63), "SEP-PARTIAL"),
        (changed(invented(), 0.1, arm="ncr", h=58), "WIN"),  # a trained residue never counts
        (changed(invented(), 0.79, arm="fwm", h=5), "vacuous"),
        (changed(invented(), 1200, arm="fwm", metric="parameters"), "vacuous"),
        (list(invented(seeds=4)), "incomplete"),
        ([row for row in invented() if row["arm"] != "loopedvec"], "incomplete"),
        ([*invented(), {"arm": "ncr", "seed": 5, "K": 8, "metric": UNFINISHED}], "incomplete"),
        (
            [
                r | {"value": np.nan} if r["arm"] == "ncr" and r["seed"] < 3 and "h" in r else r
                for r in invented()
            ],
            "TIE",
        ),
    ],
)
def test_axis_a_preconditions_and_dead_seeds(rows, label):
    assert verdicts(rows, CLAIMS[:1])["Axis A", 8]["verdict"] == label


@pytest.mark.parametrize(
    ("at_8", "at_12", "label"),
    [
        ((1, 0), (1, 0), "WIN"),
        ((1, 0), (0.75, 0.27), "WIN-PARTIAL"),
        ((0, 0), (1, 0), "WIN-PARTIAL"),
        ((0.7, 0), (0.7, 0), "SEP-PARTIAL"),
        ((0.7, 0), (0, 0), "TIE"),
        ((1, 0), (0, 1), "LOSE"),
    ],
)
def test_axis_a_across_k(at_8, at_12, label):
    rows = [*invented(8, *at_8), *invented(12, *at_12)]
    assert verdicts(rows, CLAIMS[1:2])["Axis A across K",]["verdict"] == label


@pytest.mark.parametrize(("first", "legs", "label"), [(0.149, 2, "FAIL"), (0.95, 3, "PASS")])
def test_p1_k12_on_the_published_seeds(first, legs, label):
    classes = ["STRADDLE", "PREDICTED-HOLD", "STRADDLE", "PREDICTED-FAIL", "PREDICTED-HOLD"]
    rows = list(invented(12))
    for seed, value in enumerate([first, 1, 0.753, 0, 1]):
        rows = changed(rows, value, arm="ncr", seed=seed, h=57)
        rows.append(
            {"arm": "ncr", "seed": seed, "K": 12, "metric": "hold_horizon", "label": classes[seed]}
        )
    found = verdicts(rows)["P1-K12",]
    assert (found["verdict"], found["detail"][0]) == (label, str(legs))


@pytest.mark.parametrize(
    ("arm", "metric", "value", "flag"),
    [
        ("ncr", "reducer_flag", 1, "no flags"),
        ("fwm", "reducer_flag", 1, "mod-K reducer in 1 of 1 fwm seeds"),
        ("fwm", "least_spread", 0.03, "collapse in 1 of 1 fwm seeds"),
        ("fwm", "bottleneck_leak", 0.1, "bottleneck in 1 of 1 fwm seeds"),
        ("ncr", "loop_gap", np.nan, "loop agreement in 1 of 1 ncr seeds"),
    ],
)
def test_checks_flag_breaches(arm, metric, value, flag):
    sound = {
        "bottleneck_leak": 0,
        "loop_gap": 0,
        "leakage_bound": 0,
        "reducer_flag": 0,
        "least_spread": 1,
    }
    rows = [
        {"arm": arm, "seed": 0, "K": 8, "metric": name, "value": v, "label": "RULE-TRUSTED"}
        for name, v in (sound | {metric: value}).items()
    ]
    assert verdicts(rows, CLAIMS[-1:])["Checks", 8]["detail"] == flag


@pytest.mark.parametrize(
    ("speedup", "fwm", "ncr", "label"),
    [(10, 0.1, 1, "WIN"), (9, 0.1, 1, "TIE"), (0.9, 0.1, 1, "LOSE"), (50, 1, 0, "vacuous")],
)
def test_axis_b(speedup, fwm, ncr, label):
    rows = list(invented(ncr=ncr, fwm=fwm, seeds=1))
    seconds = {"ncr": 1, "loop": 2 * speedup, "fwm": speedup, "loopedvec": 99}
    for read, arm in cost.READS.items():
        timing = {"metric": "read_seconds", "h": 1021, "read": read, "value": seconds[read]}
        rows.append({"arm": arm, "seed": 0, "K": 8} | timing)
    assert verdicts(rows, cost.STUDY.claims)["Axis B", 8]["verdict"] == label


def curves(measured, sealed):
    for row in invented():
        yield row
        if row["arm"] == "ncr" and "h" in row:
            yield row | {"metric": "mean_cos", "value": measured if row["h"] > 3 else 1.0}
            yield row | {"metric": "leaky_mean_cos", "value": sealed}


def test_the_second_curve_is_judged_only_on_seeds_that_decay():
    def label(rows):
        return verdicts(rows)["Axis C with leakage", 8]["verdict"]

    rows = list(curves(0.5, 0.54))
    assert label(rows) == "PASS"
    assert label(changed(rows, 0.56, metric="leaky_mean_cos", seed=2, h=253)) == "FAIL"
    assert label(changed(rows, np.nan, metric="mean_cos", seed=2)) == "FAIL"
    assert label(changed(rows, 0.0, metric="leaky_mean_cos", h=1021)) == "PASS"
    assert label(list(curves(0.99, 0.99))) == "vacuous"
    assert label(changed(rows, 0.5, metric="mean_cos", h=3)) == "vacuous"


def test_the_write_with_a_prior_must_hold_all_the_way():
    grid, cell = Grid(8), {"arm": "delta_prior", "seed": 0, "K": 8, "metric": RECOVERED}
    rows = [cell | {"h": h, "value": 1.0} for h in grid.ladder + grid.far]
    assert verdicts(rows)["Write with a prior", 8]["verdict"] == "PASS"
    broken = verdicts(changed(rows, 0.5, h=32_765))["Write with a prior", 8]
    assert (broken["verdict"], broken["detail"]) == ("FAIL", "the median holds through h=8,189")
    assert ("Write with a prior", 8) not in verdicts(invented())


def test_a_bank_needs_all_nine_seeds_and_a_control_at_chance():
    scores = {RECOVERED: 0.95, "chain": 0.92, "wrong_relation": 0.15}
    rows = [
        {"arm": "ncr", "seed": seed, "K": 8, "h": 61, "metric": metric, "value": value}
        for seed in range(9)
        for metric, value in scores.items()
    ]

    def labels(rows):
        return [v["verdict"] for v in verdicts(rows, bank.STUDY.claims).values()]

    assert labels(rows) == ["PASS"] * 3
    assert labels(changed(rows, 0.89, seed=8)) == ["FAIL"] * 3
    assert labels(rows[:-3])[0] == "incomplete"
    assert labels(changed(rows, 0.1, metric=RECOVERED))[2] == "vacuous"


def test_the_ablation_names_what_is_enough_and_what_is_needed():
    study = ablation.STUDY
    leaving = {"all", "only_soap", *(f"without_{c}" for c in ablation.CHANGES if c != "soap")}
    rows = [
        {"arm": cell.arm, "seed": 0, "K": 8, "metric": "plateau_steps"}
        | {"value": 100 if cell.arm in leaving else np.inf}
        for cell in study.cells(study.config("cpu"))
    ]
    found = verdicts(rows, study.claims)["Plateau", 8]
    assert found["detail"] == "enough alone: soap; needed: soap"
    assert (
        verdicts(changed(rows, 5, arm="none"), study.claims)["Plateau", 8]["verdict"] == "vacuous"
    )


def test_the_front_counts_the_depth_of_comparison_where_it_is_no_rung():
    grid = Grid(12)
    assert grid.failure_front({h: float(h < 57) for h in grid.measured}) == 57
