import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest

from statelab.launch.errors import InputError


@pytest.fixture
def slurm(cluster, monkeypatch):
    monkeypatch.setattr(sys, "executable", cluster.python)
    return cluster


@pytest.mark.parametrize("in_workdir", [True, False])
def test_the_job_runs_a_snapshot_as_the_dry_run_said(slurm, in_workdir):
    workdir = Path.cwd() / ('it\'s a "$HOME" `id`' if in_workdir else slurm.awkward)
    words = ["--on=slurm", f"--workdir={workdir.name}", "--gpus=a100:4", "--sbatch=mem=8G"]
    printed = slurm.launch(*words, "--dry-run").stdout
    assert not list(Path.cwd().iterdir())

    assert "Submitted job 7" in slurm.launch(*words).stdout
    script = (slurm.root / "submitted.sh").read_text()
    assert printed.startswith(script)
    for flag in "gres=gpu:a100:4", "ntasks-per-node=4", "mem=8G", "requeue", "signal=TERM@120":
        assert f"#SBATCH --{flag}\n" in script
    (run,) = slurm.runs()
    assert {f"--workdir={workdir}", "--distributed"} <= set(run["arguments"])
    assert Path(run["code"]).is_relative_to(Path.cwd())
    assert Path(run["code"]).is_relative_to(workdir) == in_workdir
    assert run["jax"]["JAX_PLATFORMS"] == "cuda,cpu"


def test_editing_a_config_does_not_change_a_queued_job(slurm):
    for rate in 0.1, 0.2:
        Path("rate.py").write_text(f"SWEEP = {{'train.lr': [{rate}]}}")
        slurm.launch("--on=slurm", "--workdir=w", "--config=rate.py")
    first, second = ([w for w in run["arguments"] if "rate.py" in w] for run in slurm.runs())
    assert "0.1" in Path(first[0].removeprefix("--config=")).read_text()
    assert "0.2" in Path(second[0].removeprefix("--config=")).read_text()


@pytest.mark.parametrize(
    ("exits", "state", "runs"),
    [
        ([143, 143, 1, 143], "RUNNING", 5),
        ([1, 137, 1], "RUNNING", 2),
        ([2], "RUNNING", 1),
        ([143], "COMPLETING", 1),  # cancelled
    ],
)
def test_requeues(slurm, monkeypatch, exits, state, runs):
    monkeypatch.setenv("JOB_STATE", state)
    slurm.expect(exits=exits)
    slurm.launch("--on=slurm", "--restarts=1")
    assert len(slurm.runs()) == runs
    assert "--distributed" not in slurm.runs()[0]["arguments"]


def test_sbatch_sees_the_sites_configuration_but_not_an_enclosing_job(slurm, monkeypatch):
    monkeypatch.setenv("SLURM_CONF", "site.conf")
    monkeypatch.setenv("SLURM_NTASKS", "9")
    slurm.launch("--on=slurm")
    inherited = (slurm.root / "inherited").read_text()
    assert "SLURM_CONF=site.conf" in inherited and "SLURM_NTASKS" not in inherited


def test_a_refusal_by_sbatch_is_shown(slurm):
    result = slurm.launch("--on=slurm", "--partition=missing")
    assert result.exit_code == 1 and "invalid partition" in result.stderr


@pytest.mark.parametrize("setting", ["ntasks=4", "comment=a\nb", "a b=c"])
def test_settings_that_would_break_the_job_are_refused(slurm, setting):
    with pytest.raises(InputError, match=setting[:3]):
        slurm.launch("--on=slurm", f"--sbatch={setting}")


@pytest.mark.skipif(
    not os.environ.get("STATELAB_TEST_SLURM_PARTITION"),
    reason="submits a real job: set STATELAB_TEST_SLURM_PARTITION to allow it",
)
def test_a_real_slurm_job_is_stopped_requeued_and_finishes(tmp_path):
    if subprocess.run("sinfo", shell=True, capture_output=True).returncode:
        pytest.skip("no Slurm cluster answers")

    def output(*words):
        return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout

    def wait_for(condition):
        deadline = time.monotonic() + 600
        while not condition():
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.2)

    workdir = tmp_path / 'it\'s a "$HOME"'
    launch = [sys.executable, "-m", "statelab", "launch", "ncr", "--on=slurm", "--cpus=1"]
    run = ["--preset=smoke", "--arms=ncr", "--seeds=0", f"--workdir={workdir}", "train.steps=9000"]
    partition = f"--partition={os.environ['STATELAB_TEST_SLURM_PARTITION']}"
    job = re.findall(r"Submitted job (\d+)", output(*launch, *run, partition))[0]
    log = workdir / "launch" / f"{job}_0_log.out"
    try:
        wait_for(lambda: any(workdir.rglob("*tfevents*")))
        output("scancel", "--signal=TERM", job)  # as Slurm does shortly before the time limit
        wait_for(lambda: re.search("=(COMPLETED|FAILED)", output("scontrol", "show", "job", job)))
        assert "Restarts=1" in output("scontrol", "show", "job", job)
    finally:
        subprocess.run(["scancel", "--quiet", job])
    assert "stopped and saved" in log.read_text()
    assert (workdir / "results.csv").exists()
