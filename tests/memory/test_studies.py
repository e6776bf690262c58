import jax
import numpy as np
import pandas as pd
import pytest

import statelab
from statelab.launch.errors import InputError
from statelab.launch.studies.gating import hysteresis, mlp
from statelab.launch.studies.gating.noise import claims
from statelab.launch.studies.gating.noise.stream import Stream


def smoke(study, folder, seeds="100-101"):
    report = statelab.run(f"gating-{study}", preset="smoke", seeds=seeds, workdir=folder)
    assert np.isfinite(report.rows["value"]).all()
    assert "incomplete" not in [verdict["verdict"] for verdict in report.verdicts]
    assert "data:image/png" in report.path.read_text()
    return report.rows, lambda query: report.rows.query(query)["value"].to_numpy()


def test_separation(tmp_path):
    _, values = smoke("separation", tmp_path, seeds="100")
    assert values("metric == 'updates'") == 3 * 2 * 18
    assert values("metric == 'strict_largest'") < 1e-10
    assert values("metric == 'pearson'") == pytest.approx(-0.083, abs=0.03)
    # The published turn for family B's smallest update to the medium spectrum.
    smallest = values("family == 'B' and spectrum == 'medium'").min()
    assert smallest == pytest.approx(0.0057, abs=5e-5)


def test_noise(tmp_path):
    rows, values = smoke("noise", tmp_path)
    assert rows["arm"].nunique() == 13
    for gate, control in [("gate", "random"), ("gate-reverse", "random-reverse")]:
        rates = [values(f"metric == 'write_rate' and arm == '{arm}'") for arm in (gate, control)]
        np.testing.assert_allclose(*rates)
    assert (values("arm == 'never' and metric == 'recall_old'") == 1).all()
    assert (values("arm == 'never' and metric == 'write_rate'") == 0).all()


def test_hysteresis(tmp_path):
    _, values = smoke("hysteresis", tmp_path)
    fast, slow = (
        values(f"arm == 'ungated' and metric == 'area' and path == 'turn' and leg == {leg}").mean()
        for leg in (128, 512)
    )
    # A lag of d / step tokens on each leg encloses twice that share of the leg.
    assert (fast, slow) == pytest.approx((2 * 16 / 128, 2 * 16 / 512), rel=0.25)


def test_mlp(tmp_path):
    _, values = smoke("mlp", tmp_path)
    assert values("arm == 'linear' and metric == 'variation'").max() < 1e-4
    assert values("arm == 'mlp' and metric == 'variation'").min() > 1e-3


def test_a_stream_shows_the_current_pairs_and_marks_each_change_once():
    stream = Stream(d=8, pairs=3, changes=2, length=300, looks=3, distractor_share=0.5)
    keys, values, kinds, pair_keys, pair_values, _ = jax.device_get(
        jax.jit(stream.sample)(jax.random.key(0), 7.0)
    )
    np.testing.assert_allclose(np.linalg.norm(values[kinds == 3], axis=1), 7, rtol=1e-5)
    for step in np.flatnonzero(kinds != 3):
        current = [int(step >= 100), int(step >= 200), 0], [0, 1, 2]
        pairs = np.hstack([pair_keys[current], pair_values[current]]).tolist()
        assert [*keys[step], *values[step]] in pairs
    np.testing.assert_array_equal(keys[kinds == 1], pair_keys[1, :1])
    np.testing.assert_array_equal(keys[kinds == 2], pair_keys[0, 1:2])


def table(*entries):
    return pd.DataFrame(
        {"arm": arm, "seed": seed, "metric": metric, "value": value + 1e-3 * seed, **more}
        for arm, metric, value, more in entries
        for seed in range(3)
    )


@pytest.mark.parametrize(
    ("gate", "huber", "label"),
    [(0.79, 0.8, "SURVIVES"), (0.7, 0.8, "KILLED"), (0.7, 0.4, "vacuous")],
)
def test_the_kill_rule(gate, huber, label):
    scores = dict.fromkeys(["yaad", "gate", "gate-adaptive"], 0.1)
    scores |= {"gate-smooth": gate, "huber": huber, "gate-huber": 0.9, "never": 0.5}
    rows = table(*[(arm, "mean_recall", score, {}) for arm, score in scores.items()])
    assert claims.CLAIMS[0].verdict(rows).label == label
    assert claims.CLAIMS[0].verdict(rows.query("seed == 0")).label == "incomplete"


@pytest.mark.parametrize(
    ("fast", "slow", "travel", "label"),
    [
        (0.22, 0.2, 1, "LOOP"),
        (0.8, 0.2, 1, "NO-LOOP"),
        (0.01, 0.01, 1, "NO-LOOP"),
        (0.2, 0.2, 0, "vacuous"),
    ],
)
def test_only_a_loop_that_persists_counts(fast, slow, travel, label):
    rows = table(
        ("gate", "area", fast, {"leg": 1}),
        ("gate", "area", slow, {"leg": 4}),
        ("gate", "travel", travel, {"leg": 4}),
        ("ungated", "area", 0.005, {"leg": 4}),
    )
    assert hysteresis.STUDY.claims[0].verdict(rows).label == label


def test_stability_of_two_draws_in_opposite_order():
    found = mlp.stability(np.array([[1.0, 3], [3, 1]]))
    assert found == pytest.approx(
        {"turn": 2, "variation": 0.5**0.5, "spearman": -1, "agreement": 0}
    )


@pytest.mark.parametrize(
    ("study", "key", "value"),
    [
        ("separation", "task.rank", 0),
        ("separation", "task.rank", 129),
        ("noise", "task.length", 501),
        ("noise", "eval.amplitudes", (1, "loud")),
        ("noise", "eval.amplitudes", (1, 1)),
        ("hysteresis", "eval.fastest_leg", 100),
        ("mlp", "eval.probes", ()),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(study, key, value, tmp_path):
    with pytest.raises(InputError, match=key):
        statelab.run(f"gating-{study}", {key: value}, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()
