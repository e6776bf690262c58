import subprocess
import sys

import pytest

import statelab
from statelab import cli
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.studies import find_study
from tests.launch.helpers import typed


def call(monkeypatch, *words):
    monkeypatch.setattr(sys, "argv", ["statelab", *words])
    monkeypatch.setattr(cli, "_log_plainly", lambda: None)
    with pytest.raises(SystemExit) as exit_:
        cli.main()
    return exit_.value.code


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run nrc", "unknown study 'nrc'; did you mean 'ncr'?"),
        ("run absent.py", "absent.py is not a Python file"),
        ("run ncr --preset papr", "did you mean 'paper'?"),
        ("run ncr --arms ncr,fvm", "unknown arm 'fvm'; did you mean 'fwm'?"),
        ("run ncr train.step=5", "did you mean 'train.steps'?"),
        ("run ncr K=12", "did you mean 'task.K'?"),
        ("run ncr task.K", "expected key=value"),
        ("run ncr task.K=17 task.d=16", "K=17 must lie between 2 and d=16"),
        ("run ncr task.K=6", "trained residue"),
        ("run ncr task.K=8.5", "task.K must be of type int"),
        ("run ncr train.lr=nan", "train.lr must be of type float"),
        ("run ncr train.lr=1e999", "train.lr must be finite"),
        ("run ncr train.steps=0", "train.steps must be a whole number from 1"),
        ("run ncr train.optimizer=moun", "did you mean 'muon'?"),
        ("run ncr model.heads=5", "heads must divide width"),
        ("run ncr eval.extra_depths=-5", "from 1 to 16,777,216"),
        ("run ncr-cost cost.depths=5,4294967299", "not [5, 4294967299]"),
        ("run ncr --seeds=-1", "bad seeds '-1'"),
        ("run ncr --seeds 4294967296", "from 0 to 4294967295"),
        ("run ncr --seeds 4-2", "bad seeds"),
        ("run ncr --seeds 0-4000000000", "too many"),
        ("run ncr --sweep task.K=8,20 task.d=16", "K=20 must lie"),
        ("run ncr --sweep task.K=8,12 task.K=9", "given twice"),
        ("run ncr --group 0", "--group must be at least 1"),
        ("run ncr --processes 2", "--coordinator"),
        ("run ncr --workdir a\\b", "Orbax misreads"),
        ("run ncr --workdir exp[1]", "Orbax misreads"),
        ("report nowhere", "is not a statelab workdir"),
        ("status nowhere", "is not a statelab workdir"),
    ],
)
def test_bad_input_gets_one_line_and_writes_nothing(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert call(monkeypatch, *words.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not list(tmp_path.iterdir())


def test_list_names_every_study(monkeypatch, capsys):
    assert call(monkeypatch, "list") == 0
    listed = [line.split()[0] for line in capsys.readouterr().out.splitlines()[2:]]
    assert listed == [find_study(name).name for name in statelab.studies()]
    assert listed[:5] == ["ncr", "ncr-cost", "ncr-bank", "ncr-ablation", "s5"]


def test_overrides_take_the_settings_types_and_name_the_default_workdir():
    overrides = ("task.K=12", "train.lr=1", "train.steps=1e3", "train.exhaustive=false")
    plan = make_plan(typed("ncr", *overrides, "--sweep=eval.extra_depths=(9,10),11"))
    train = plan.jobs[0].config.train
    assert repr((train.lr, train.steps, train.exhaustive)) == "(1.0, 1000, False)"
    assert {job.config.eval.extra_depths for job in plan.jobs} == {(9, 10), (11,)}
    assert make_plan(typed("ncr", "--seeds=100-104")).workdir == "runs/ncr-cpu,seeds=100-104"
    assert make_plan(Request("ncr")).workdir == "runs/ncr-cpu"
    assert make_plan(typed("ncr", overrides[0])).workdir == "runs/ncr-cpu,task.K=12"


@pytest.mark.parametrize(
    ("code", "unwanted"),
    [
        ("import statelab.cli, statelab.launch.workdir.status", {"jax", "pandas"}),
        ("import ncr.power", {"flax", "optax", "chex", "einops", "scipy"}),
    ],
)
def test_light_imports_stay_light(code, unwanted):
    loaded = subprocess.check_output(
        [sys.executable, "-c", f"{code}, sys; print(*sys.modules)"], text=True
    )
    assert not unwanted & set(loaded.split())


def test_imports_set_no_flag_and_start_no_backend():
    code = """
import jax
before = dict(jax.config.values)
import statelab.launch.running, statelab.launch.studies.ncr.cost
assert before.items() <= jax.config.values.items()
jax.config.update("jax_num_cpu_devices", 3)  # refused once a backend has started
assert jax.device_count("cpu") == 3
"""
    subprocess.run([sys.executable, "-c", code], check=True)
