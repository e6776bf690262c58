import dataclasses
import json

import jax
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import statelab
from statelab.cli.fit import fit
from statelab.launch.errors import InputError
from statelab.launch.studies.depth_scaling import STUDY, calibration, claims, systems
from statelab.launch.workdir.seals import SealError, seal

pytestmark = pytest.mark.usefixtures("unoptimised")

pytestmark = pytest.mark.xdist_group("depth-scaling")
CELLS = {cell.arm: cell for cell in STUDY.cells(STUDY.config("smoke"))}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("scaling")
    arms = [arm for arm in CELLS if arm != "ncr"]  # its test borrows weights, to save a compilation
    return statelab.run("depth-scaling", preset="smoke", seeds=[0], arms=arms, workdir=workdir)


def test_the_papers_checks_come_out_as_published(report):
    verdicts = [verdict["verdict"] for verdict in report.verdicts]
    assert verdicts[:7] == ["PASS"] * 7  # these are the same size in every preset
    waiting = [v["claim"] for v in report.verdicts if v["verdict"] in ("incomplete", "vacuous")]
    assert waiting == ["Forecast of ncr, near", "Forecast of ncr, far"]
    gemini = report.rows.query("arm == 'gemini'").set_index(["metric", "case"])["value"]
    published = {
        "endpoint": [0.5904, 0.3146],
        "regression": [0.4932, 0.3389],
        "standard_error": [0.1984, 0.0932],
        "r_squared": [0.8607, 0.9297],
    }
    for metric, values in published.items():
        np.testing.assert_allclose(gemini[metric], values, atol=1e-4)


def test_the_checks_fail_on_other_numbers_and_wait_for_missing_ones(report):
    wrong = report.rows.assign(value=report.rows["value"] * 0)
    for claim in STUDY.claims[:9]:
        assert claim.verdict(wrong).label == "FAIL", claim.name
    assert {claim.verdict(wrong[:0]).label for claim in STUDY.claims} == {"incomplete"}


def test_200_curves_are_covered_and_recognised():
    rows = pd.DataFrame(calibration.calibrate(200, np.random.default_rng(0)))
    for rule in (claims.coverage, claims.selection):
        found = rule(rows.astype({"value": float}))
        assert found.label == "PASS", found.detail


def test_later_depths_need_the_seal_and_a_dead_seed_stays_in(report, tmp_path):
    trained = statelab.load(report.path.parent, "fwm")
    assert trained.sealed()["forecast"]["window"] == [1, 5]
    with pytest.raises(SealError, match="no sealed prediction"):
        list(STUDY.measure(dataclasses.replace(trained, folder=tmp_path)))
    variables = jax.tree.map(lambda x: x * np.nan, trained.variables)
    assert "nan" in STUDY.predict(dataclasses.replace(trained, variables=variables))["refused"]
    dead = {"arm": "fwm", "metric": "miss", "window": "near", "label": "not evaluable"}
    rows = pd.DataFrame([dead | {"seed": seed, "value": np.nan} for seed in range(2)])
    assert claims.forecast(rows, "near") == statelab.Verdict(
        "not evaluable", "2 not evaluable", "vacuous"
    )


def test_ncr_is_forecast_from_the_same_writer(report, tmp_path):
    fwm = statelab.load(report.path.parent, "fwm")
    trained = dataclasses.replace(fwm, cell=CELLS["ncr"], folder=tmp_path)
    seal(tmp_path / "seal.json", STUDY.predict(trained), trained.fingerprint)
    rows = pd.DataFrame(STUDY.measure(trained))
    errors = rows.query("metric == 'error'").set_index("h")["value"]
    observed = rows.query("metric == 'observed' and window == 'far'")["value"].item()
    assert list(errors.index) == [1, 2, 3, 5, 13, 21, 29, 37]
    assert observed == pytest.approx(np.log(errors[37] / errors[29]) / np.log(37 / 29), abs=0.1)


def test_fit_reads_a_workdir(report):
    arguments = [str(report.path.parent), "--json", "--no-plot"]
    found = json.loads(CliRunner().invoke(fit, arguments, catch_exceptions=False).stdout)
    assert (found["x"], found["y"], found["observable"]) == ("h", "error", "error")
    assert [(c["group"], c["rows"]) for c in found["curves"]] == [("arm=fwm", 8)]


def test_windows_that_overlap_are_refused(tmp_path):
    with pytest.raises(InputError, match=r"beyond forecast\.early"):
        statelab.run("depth-scaling", {"forecast.near": (29, 61)}, workdir=tmp_path)


def test_the_systems_do_what_theory_says():
    rng = np.random.default_rng(0)
    _, won, fair = systems.attachment(rng, 1500, exponent=1.0)
    assert won[6] / fair[6] / (won[3] / fair[3]) == pytest.approx(2, rel=0.2)
    assert systems.rosenbrock(np.array([[-1.0], [1.0]]), 5000, rate=1e-3)[0][0, -1] < 1e-9
    # With Cauchy frequencies of width 0.3, the order settles at √(1 − 0.6/K).
    orders = systems.kuramoto(rng, trials=1, size=500, steps=600, dt=0.05, coupling=1.2)
    assert orders[0, -200:].mean() == pytest.approx(np.sqrt(0.5), abs=0.07)
