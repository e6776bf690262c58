import json

import jax
import numpy as np
import pytest

import statelab
from statelab.launch.analysis.seals import SealError
from statelab.launch.studies.ncr import STUDY

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return statelab.run("ncr", preset="smoke", seeds=[0], workdir=tmp_path_factory.mktemp("ncr"))


def test_the_paper_preset_is_the_published_recipe():
    config = STUDY.config("paper")
    cells = STUDY.cells(config)
    seeds = {cell.arm: len(cell.seeds) for cell in cells}
    assert seeds == {"ncr": 5, "fwm": 5, "loopedvec": 5, "cmlp": 3}
    assert config.eval.episodes == 2048
    for cell in cells:
        recipe, task, encoder = cell.recipe, cell.task, cell.model.encoder
        assert (recipe.optimizer, recipe.batch, recipe.steps) == ("adam", 256, 80_000)
        assert (recipe.clip, recipe.weight_decay, recipe.b2) == (1, 0, 0.999)
        np.testing.assert_allclose([recipe.rate(step) for step in (0, 40_000, 79_999)], 3e-4)
        assert (task.K, task.d, task.depths, task.exhaustive) == (8, 16, (1, 2, 3), False)
        assert (encoder.input_gain, encoder.row_query_sd, encoder.torch_init) == (1, 0.02, True)
        assert [share for share, _ in cell.curriculum] == [0]


def test_the_cpu_preset_keeps_its_budget_and_one_recipe():
    cells = STUDY.cells(STUDY.config("cpu"))
    ((recipe, task, encoder),) = {(cell.recipe, cell.task, cell.model.encoder) for cell in cells}
    assert recipe.batch * recipe.steps <= 100_000
    assert task.depths == (1, 2, 3)
    assert (encoder.width, encoder.layers, encoder.heads) == (64, 3, 4)


@pytest.mark.xdist_group("ncr")
def test_every_arm_is_measured_judged_and_drawn(report):
    deepest = report.rows.query("metric == 'recovered_frac@0.9' and h == 1021")
    assert list(deepest["arm"]) == ["ncr", "fwm", "loopedvec", "cmlp"]
    assert report.rows.query("metric == 'bottleneck_leak'")["value"].max() < 1e-5
    assert report.rows.query("metric == 'shadow_gap' and h <= 7")["value"].max() < 1e-4
    assert {v["claim"]: v["verdict"] for v in report.verdicts}["Axis A"] == "vacuous"
    assert "train.steps: 20 (paper: 80000)" in report.departures
    page = report.path.read_text()
    assert page.count("data:image/png") == 4
    assert "http" not in page.split("base64")[0]


@pytest.mark.xdist_group("ncr")
def test_deep_evaluation_needs_a_valid_lock(report):
    trained = statelab.load(report.path.parent, "ncr")
    other = jax.tree.map(lambda x: x + 1, trained.variables)
    with pytest.raises(SealError, match="other parameters"):
        list(
            STUDY.measure(statelab.Trained(trained.cell, trained.config, 0, other, trained.folder))
        )

    lock = trained.folder / "seal.json"
    original = lock.read_text()
    edited = json.loads(original)
    edited["prediction"]["mean_cos"][0] += 0.01
    lock.write_text(json.dumps(edited))
    with pytest.raises(SealError, match="edited"):
        list(STUDY.measure(trained))
    with pytest.raises(SealError, match="edited"):
        statelab.report(report.path.parent)
    lock.unlink()
    with pytest.raises(SealError, match="no sealed prediction"):
        list(STUDY.measure(trained))
    lock.write_text(original)


@pytest.mark.xdist_group("ncr")
def test_the_cost_study_times_every_read(tmp_path):
    report = statelab.run("ncr-cost", preset="smoke", workdir=tmp_path)
    timed = report.rows.query("metric == 'read_seconds' and h == 1021")
    assert sorted(timed["read"]) == ["fwm", "loop", "loopedvec", "ncr"]
    assert report.verdicts[0]["verdict"] == "vacuous"  # twenty steps teach fwm nothing
