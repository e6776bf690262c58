import pandas as pd
import pytest

from statelab.launch.analysis.claims import judge
from statelab.launch.studies.recall import claims

# At length 902, from Larson, "Constant-memory recall", 2026.
DELTANET, UNCAPPED = [0.9995, 0.9983, 0.9990], [0.0271, 0.0293, 0.0286]
CAPPED = {
    32: [0.0222, 0.0208, 0.0322],
    16: [0.0200, 0.0205, 0.0315],
    8: [0.0254, 0.0222, 0.0317],
    4: [0.0269, 0.0234, 0.0327],
    2: [0.0256, 0.0269, 0.0334],
    1: [0.0217, 0.0244, 0.0303],
}


def walk(deltanet, uncapped, capped, filled=None):
    at = {"length": 902, "filler": "buffer"}
    columns = [
        ("deltanet", "chance", [1 / 32] * len(deltanet), {}),
        ("deltanet", "accuracy", deltanet, at),
        ("transformer", "accuracy_without_filler", uncapped, {}),
        ("transformer", "accuracy", filled or uncapped, at),
    ]
    for M, values in capped.items():
        size = {"M": M, "cap_tokens": 8 * M, "cap_bytes": 32_768 * M}
        columns.append(("transformer", "capped_accuracy", values, at | size))
    rows = pd.DataFrame(
        {"arm": arm, "seed": seed, "hops": 1, "metric": metric, "value": value, **where}
        for arm, metric, values, where in columns
        for seed, value in enumerate(values)
    )
    (claim,) = (claim for claim in claims.CLAIMS if claim.name == "Walk")
    (found,) = judge(claim, rows.astype({"M": "Int64"}), ["hops"])
    return found["verdict"], found["detail"]


def test_the_published_table_certifies_nothing():
    label, detail = walk(DELTANET, UNCAPPED, CAPPED)
    assert label == "baseline non-competitive" and "M* =" not in detail
    # Without that clause, the same table would be the strongest win.
    assert walk(DELTANET, [1, 1, 1], CAPPED) == (
        "WIN",
        "M* = ∞ to match 0.999; at M=32 the gap is 0.959 to 0.989",
    )


@pytest.mark.parametrize(("least", "label"), [(8, "WIN"), (4, "TIE"), (2, "LOSE"), (1, "LOSE")])
def test_m_star_is_the_last_cap_that_keeps_up(least, label):
    capped = {M: DELTANET if least <= M else values for M, values in CAPPED.items()}
    found, detail = walk(DELTANET, DELTANET, capped)
    M = max(least, 2)
    assert found == label and f"M* = {M} ({8 * M} tokens, {32_768 * M:,} bytes)" in detail


def test_a_straddling_interval_asks_for_nine_seeds_and_then_gives_up():
    label, detail = walk([1] * 3, [1] * 3, {32: [0.7, 0.8, 0.9]})
    assert label == "incomplete" and "extend to 9 seeds" in detail
    assert walk([1] * 9, [1] * 9, {32: [0.7, 0.8, 0.9] * 3})[0] == "INDETERMINATE"


def test_cells_where_neither_arm_recalls_are_skipped():
    assert walk(UNCAPPED, DELTANET, CAPPED)[0] == "TIE"


def test_neither_a_failed_state_nor_a_baseline_lost_in_the_filler_is_a_win():
    assert walk(UNCAPPED, DELTANET, CAPPED | {32: DELTANET})[0] == "vacuous"
    assert walk(DELTANET, DELTANET, CAPPED, filled=UNCAPPED)[0] == "baseline non-competitive"


def test_the_horizon_is_the_worst_seeds_and_names_where_it_ends():
    def horizon(at_1798):
        by_length = {454: [1, 1], 902: [1, 1], 1798: at_1798, 4096: [1, 0.5]}
        return claims.horizon(
            pd.DataFrame(
                {"arm": "deltanet", "seed": seed, "metric": "accuracy", "length": n, "value": value}
                for n, values in by_length.items()
                for seed, value in enumerate(values)
            )
        )

    found = horizon([1, 0.99])
    assert found.label == "HOLDS" and "from length 4,096" in found.detail
    assert horizon([1, 0.985]).label == "FAILS"
