"""The accelerator benchmark notices a wrong primitive, and invents no figure."""

import functools
import json
import os
import time

import jax
import pytest
from click.testing import CliRunner

from benchmarks.accelerator import __main__ as command
from benchmarks.accelerator import checks, problems, steps, targets
from benchmarks.accelerator.worker import Trial, run
from ssm_hybrid import scan

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.mark.parametrize("name", problems.SHAPES)
def test_the_float64_check_passes(name):
    assert checks.check(name, None)["passed"]


@pytest.mark.parametrize(
    "spoil",
    [lambda x: 1.01 * x - jax.lax.stop_gradient(0.01 * x), lambda x: x * float("nan")],
    ids=["gradient alone", "nan"],
)
def test_a_wrong_primitive_fails_the_command(spoil, monkeypatch, tmp_path):
    right = scan.linear_scan
    monkeypatch.setattr(scan, "linear_scan", lambda a, b, method: right(a, spoil(b)))
    # In this process, where the patch holds, and only as far as the first check.
    monkeypatch.setattr(command, "run", lambda trials, deadline: [next(iter(trials)).measure()])
    result = CliRunner().invoke(command.main, ["--only=checks", f"--json={tmp_path / 'a.json'}"])
    assert result.exit_code == 1 and "1 off" in result.output
    assert json.loads((tmp_path / "a.json").read_text())["checks"][0]["passed"] is False


def test_trials_that_fail_or_overrun_are_reported():
    calls = [(int, "x"), (os._exit, 3), (dict, {"ms": 1})]
    rows = list(run([Trial({}, functools.partial(*c)) for c in calls], time.monotonic() + 600))
    assert rows[0]["not measured"].startswith("ValueError")
    assert "died" in rows[1]["not measured"] and rows[2] == {"ms": 1}
    rows = list(run([Trial({}, functools.partial(time.sleep, 600))] * 2, time.monotonic() + 0.2))
    assert all(set(row) == {"not measured"} for row in rows)


def test_a_target_needs_all_of_its_measurements():
    timed = [trial.labels | {"projected minutes": 2.0} for trial in steps.trials()]
    raced = [
        {"function": "delta_rule", "peer": "MaxText", "shape": shape, "lead": lead}
        for lead, shape in enumerate(problems.SHAPES["delta_rule"], 3)
    ]
    found = [row.get("here") for row in targets.figures(raced, timed, {})]
    assert found == [8, 960, 960, 3, None]
    found = [row.get("here") for row in targets.figures(raced[1:], timed[1:], {})]
    assert found == [None, 960, 960, None, None]
