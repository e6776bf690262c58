"""The rules of Experiment A, on made-up rows in the shape of the `paper` preset."""

import itertools
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import statelab
from statelab.launch.analysis.claims import UNFINISHED
from statelab.launch.errors import InputError
from statelab.launch.studies.pretrained import STUDY, claims

SIZES = {
    "gpt_neox": [0.07, 0.16, 0.41, 1.01, 1.41, 2.78],
    "mamba": [0.13, 0.37, 0.79, 1.37, 2.77],
    "rwkv": [0.17, 0.43, 1.52, 2.98],
}


def made_up(attention=lambda size, depth: 0.3 + size / 10, trend=1, families=tuple(SIZES)):
    models = {f"{family}-{size}": (family, size) for family in families for size in SIZES[family]}
    rows = []
    for arm, (family, size) in models.items():
        access = "pure-index" if family == "gpt_neox" else "pure-compressive"
        rows.append({"arm": arm, "metric": "parameters", "value": size * 1e9})
        rows[-1] |= {"family": family, "access": access}
        for L, N, depth in itertools.product((896, 1900), (4, 16), (0.1, 0.9)):
            value = attention(size, depth) if family == "gpt_neox" else depth / 5
            rows.append({"arm": arm, "metric": "accuracy", "value": value})
            rows[-1] |= {"L": L, "N": N, "depth": depth, "instances": 200}
    for a, b in itertools.combinations(models, 2):
        value = 0.5 + trend * min(models[a][1], models[b][1]) / 10
        rows.append({"arm": "alignment", "metric": "mutual_knn", "value": value})
        rows[-1] |= {"first": a, "second": b}
    return pd.DataFrame(rows).assign(seed=0)


def labels(rows):
    return [claim.verdict(rows).label for claim in STUDY.claims]


def test_rows_that_follow_the_predictions_support_them():
    rows = made_up()
    assert labels(rows) == ["Supported"] * 4
    assert all(f"n={n})" in claims.scale_trend(rows).detail for n in (30, 24, 20))
    assert "n=74" in claims.dissociation(rows).detail


@pytest.mark.parametrize(
    ("rule", "rows", "label"),
    [
        (claims.scale_trend, {"trend": -1}, "Failed"),
        (claims.stratification, {"attention": lambda size, depth: size / 8}, "Partial"),
        (claims.stratification, {"attention": lambda size, depth: 0.1}, "Partial"),
        (claims.stratification, {"attention": lambda size, depth: 0.32}, "Supported"),
        (claims.stratification, {"attention": lambda size, depth: 0.01}, "Failed"),
        (claims.recency, {"attention": lambda size, depth: depth / 2}, "Partial"),
    ],
)
def test_other_rows_get_other_labels(rule, rows, label):
    assert rule(made_up(**rows)).label == label


def test_alignment_that_predicts_parity_fails_the_dissociation():
    rows = made_up()
    pairs = rows["metric"] == "mutual_knn"
    of_pythia = rows.loc[pairs, "first"].str.extract(r"gpt_neox-(.*)")[0].astype(float)
    rows.loc[pairs, "value"] = 1 - of_pythia.fillna(0) / 3
    assert claims.dissociation(rows).label == "Failed"


def test_missing_models_or_rows_are_incomplete():
    rows = made_up()
    pending = pd.DataFrame([{"arm": "late", "seed": 0, "metric": UNFINISHED}])
    assert labels(made_up(families=["gpt_neox"])) == ["incomplete"] * 4
    assert labels(pd.concat([rows, pending])) == ["incomplete"] * 4
    assert labels(pending) == ["incomplete"] * 4
    assert labels(made_up(families=["gpt_neox", "mamba"]))[1] == "incomplete"
    assert labels(rows[rows["arm"] != "alignment"])[::3] == ["incomplete"] * 2
    assert labels(rows[rows["arm"] == "alignment"]) == ["incomplete"] * 4
    assert labels(made_up(trend=0))[::3] == ["vacuous"] * 2


def test_partial_spearman_against_the_textbook_formula():
    rng = np.random.default_rng(0)
    z, x, y = rng.integers(9, size=(3, 30)).cumsum(axis=0)
    r = stats.spearmanr(np.stack([x, y, z], axis=1)).statistic
    expected = (r[0, 1] - r[0, 2] * r[1, 2]) / np.sqrt((1 - r[0, 2] ** 2) * (1 - r[1, 2] ** 2))
    p = 2 * stats.t.sf(abs(expected) * np.sqrt(27 / (1 - expected**2)), 27)
    assert claims.partial_spearman(x, y, z) == pytest.approx((expected, p))
    assert claims.partial_spearman(x, y, 0 * z)[0] == pytest.approx(r[0, 1])
    assert np.isnan(claims.partial_spearman(x, y, x)).all()


def test_the_paper_preset_lists_the_three_families():
    arms = [cell.arm for cell in STUDY.cells(STUDY.config("paper"))]
    assert [sum(name in arm for arm in arms) for name in ("pythia", "mamba", "rwkv")] == [6, 5, 4]


def test_without_the_extra_the_run_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(InputError, match=r"pip install \"\.\[pretrained\]"):
        statelab.run("pretrained", preset="smoke", workdir=tmp_path)
