import csv
import json
import shutil
import threading

import numpy as np
import pandas as pd
import pytest
from etils import epath

import statelab
from statelab.launch.analysis.claims import UNFINISHED, judge
from statelab.launch.errors import InputError, Preempted
from statelab.launch.workdir import lock
from tests.launch import toy_study
from tests.launch.helpers import TOY, interrupt_after, parameters, run_toy, snapshot


def test_finished_cells_are_kept_when_seeds_and_arms_are_added(tmp_path):
    run_toy(tmp_path, seeds=[0, 1])
    before = snapshot(tmp_path / "cells/narrow,n=2")
    report = run_toy(tmp_path, seeds="1-2", arms="narrow,wide")
    assert before.items() <= snapshot(tmp_path / "cells").items()
    assert report.rows.groupby("arm")["seed"].unique().map(list).to_dict() == {
        "narrow": [0, 1, 2],
        "wide": [1, 2],
    }


def test_another_config_is_refused_and_nothing_changes(clean):
    before = snapshot(clean)
    with pytest.raises(InputError, match=r"train\.lr is 0\.02 there, 0\.5 here"):
        run_toy(clean, {"train.lr": 0.5})
    with pytest.raises(InputError, match='study is "toy" there, "ncr" here'):
        statelab.run("ncr", workdir=clean)
    assert snapshot(clean) == before


@pytest.mark.parametrize("name", ["config.json", "results.csv"])
def test_someone_elses_files_are_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match=name):
        run_toy(tmp_path)
    assert snapshot(tmp_path) == {tmp_path / name: b"{}"}


def test_status_and_report_of_an_unfinished_sweep(half_done):
    assert {(s.state, s.steps) for s in statelab.status(half_done)} == {("training", 60)}
    assert statelab.report(half_done).verdicts[0]["verdict"] == "incomplete"
    with pytest.raises(InputError, match="has not finished"):
        statelab.load(half_done, "narrow")


def test_a_lease_blocks_only_while_its_holder_lives(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.2)
    file = epath.Path(tmp_path / "lock")
    file.write_text("left by a dead run")
    threads = set(threading.enumerate())
    with lock.lease(file), pytest.raises(lock.WorkdirBusy), lock.lease(file):
        pass
    assert not file.exists()
    assert set(threading.enumerate()) <= threads  # an earlier test's thread may end meanwhile


def test_a_sweep_picks_on_validation_data_and_judges_conditions_apart(tmp_path):
    sweep = {"train.lr": [1e-5, 0.02], "task.n": [2, 3], "task.slope": [0.5]}
    report = run_toy(tmp_path, sweep=sweep, seeds=[0])
    assert list(report.rows.columns[:7]) == [
        "arm",
        "seed",
        "n",
        "task.slope",
        "train.lr",
        "metric",
        "value",
    ]
    assert len(report.selection) == 2
    assert all(
        "train.lr=0.02, the best of 2 on validation data" in line for line in report.selection
    )
    assert [(v["conditions"]["n"], v["verdict"]) for v in report.verdicts] == [
        (2, "PASS"),
        (3, "PASS"),
    ]
    picked = statelab.load(tmp_path, "narrow", where={"train.lr": 1e-5, "n": 3})
    assert (picked.config.train.lr, picked(np.ones((4, 3))).shape) == (1e-5, (4,))
    with pytest.raises(InputError, match="must pick one"):
        statelab.load(tmp_path, "narrow")


def test_workdirs_are_reported_together(clean, tmp_path):
    run_toy(tmp_path / "other", {"task.n": 3})
    before = snapshot(tmp_path / "other")
    report = statelab.report(tmp_path / "other", clean)
    assert [v["conditions"] for v in report.verdicts] == [{"n": 2}, {"n": 3}]
    assert snapshot(tmp_path / "other") == before
    with pytest.raises(InputError, match="holds other results"):
        statelab.report(clean, out=tmp_path / "other")
    shutil.copytree(clean, tmp_path / "copy")
    with pytest.raises(InputError, match="is in both"):
        statelab.report(tmp_path / "copy", clean)


def test_a_workdir_opens_where_its_study_file_is_absent(tmp_path):
    file = shutil.copy(TOY, tmp_path / "mine.py")
    statelab.run(file, workdir=tmp_path / "here", seeds=[0], arms="narrow")
    want = parameters(tmp_path / "here", 0)
    file.unlink()
    np.testing.assert_array_equal(
        parameters((tmp_path / "here").rename(tmp_path / "there"), 0), want
    )


def test_a_config_file_sets_values_and_a_grid(tmp_path):
    file = tmp_path / "grid.py"
    file.write_text(
        "def configure(config):\n    config.train.steps = 7\nSWEEP = {'train.lr': [1, 2]}"
    )
    run_toy(tmp_path / "run", config=file, seeds=[0])
    assert [(s.cell, s.step) for s in statelab.status(tmp_path / "run")] == [
        ("narrow,n=2,train.lr=1.0", 7),
        ("narrow,n=2,train.lr=2.0", 7),
    ]


def test_users_text_stays_text(tmp_path, capsys):
    name = "=SUM(1)<script>[/bold]$\\x$/../../up"
    report = statelab.run(toy_study.STUDY, {"name": name}, workdir=tmp_path, arms=[name], seeds=[0])
    with (tmp_path / "results.csv").open() as file:
        assert {row["arm"] for row in csv.DictReader(file)} == {f"'{name}"}
    assert "<script>" not in report.path.read_text()
    assert name in capsys.readouterr().err
    assert len(list(tmp_path.glob("cells/*/seed-0"))) == 1
    assert statelab.load(tmp_path, name, study=toy_study.STUDY).cell.arm == name


def test_a_study_may_train_nothing(tmp_path):
    class Count(toy_study.Toy):
        def cells(self, config):
            return [statelab.Cell("plain", conditions={"n": 1})]

        def measure(self, trained):
            yield {"metric": "error", "value": trained.seed / 100}

    assert statelab.run(Count(), workdir=tmp_path).verdicts[0]["detail"] == "median error 0.0100"
    assert json.loads((tmp_path / "verdict.json").read_text())["verdicts"][0]["verdict"] == "PASS"


def test_untrained_arms_are_judged_apart_on_swept_model_keys(tmp_path):
    class Width(toy_study.Toy):
        claims = (statelab.Claim("Learns", toy_study.learns),)

        def cells(self, config):
            return [statelab.Cell("plain", conditions={"n": config.task.n})]

        def measure(self, trained):
            yield {"metric": "error", "value": 1 / trained.config.model.width}

    report = statelab.run(
        Width(), workdir=tmp_path, sweep={"model.width": [1, 8], "task.n": [2, 3]}
    )
    assert [v["verdict"] for v in report.verdicts] == ["FAIL", "PASS"] * 2
    assert not report.selection


def test_an_unfinished_sweep_picks_nothing_and_can_be_withdrawn(tmp_path, monkeypatch):
    run_toy(tmp_path, sweep={"train.lr": [1e-5]})
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 1)
        run_toy(tmp_path, sweep={"train.lr": [1e-5, 0.02]})
    report = statelab.report(tmp_path)
    assert (report.verdicts[0]["verdict"], report.selection, report.pending) == (
        "incomplete",
        [],
        3,
    )
    assert run_toy(tmp_path, sweep={"train.lr": [1e-5]}).verdicts[0]["verdict"] == "FAIL"


def test_unfinished_seeds_count_for_every_value_of_a_row_level_condition():
    rows = [{"seed": 0, "metric": "error", "value": 0, "T": T} for T in (8, 64)]
    rows = pd.DataFrame([*rows, {"seed": 1, "metric": UNFINISHED}]).assign(arm="a")
    for scope, count in [({"only": {"T": 64}}, 1), ({"per": ["T"]}, 2)]:
        verdicts = judge(statelab.Claim("Learns", toy_study.learns, **scope), rows)
        assert [v["verdict"] for v in verdicts] == ["incomplete"] * count


def test_a_stop_between_measurements_changes_nothing(clean, tmp_path):
    shutil.copytree(clean, tmp_path / "copy")
    next(tmp_path.glob("copy/cells/*/seed-2/result.json")).unlink()
    run_toy(tmp_path / "copy")
    assert (tmp_path / "copy/results.csv").read_text() == (clean / "results.csv").read_text()
