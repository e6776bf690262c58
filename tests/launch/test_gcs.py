"""A gs:// workdir, against an emulator on loopback."""

import re

import pytest
from etils import epath

import statelab
from statelab.launch.errors import InputError, Preempted
from statelab.launch.workdir import lock
from tests.launch.helpers import finish, interrupt_after, parameters, run_toy, start_pod

pytestmark = pytest.mark.usefixtures("unoptimised")

WORKDIR = "gs://bucket/run"
SEED = "run/cells/narrow,n=2/seed-0"


@pytest.fixture
def half_done(bucket, monkeypatch):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 9)
        run_toy(WORKDIR, seeds=[0])


def steps(bucket):
    names = (re.search(r"checkpoints/(\d+)/.", name) for name in bucket.storage.objects["bucket"])
    return sorted({int(name[1]) for name in names if name})


def test_a_bucket_with_folder_placeholders_holds_a_resumable_run(half_done, bucket, clean, capsys):
    reached = steps(bucket)[-1]
    for folder in "run", "run/cells", SEED, f"{SEED}/checkpoints", f"{SEED}/checkpoints/{reached}":
        placeholder = {"name": f"{folder}/", "bucket": "bucket", "size": "0", "generation": "1"}
        bucket.storage.objects["bucket"][f"{folder}/"] = placeholder
    with pytest.raises(InputError, match="holds another config"):
        run_toy(WORKDIR, {"train.lr": 1})
    assert str(run_toy(WORKDIR, seeds=[0]).path) == f"{WORKDIR}/report.html"
    assert f"resuming seed 0 from step {reached}" in capsys.readouterr().err
    assert steps(bucket) == [reached, 60]
    assert parameters(WORKDIR, 0) == pytest.approx(parameters(clean, 0), abs=2e-5)


def test_an_upload_that_was_cut_short_is_passed_over(half_done, bucket, caplog):
    before, newest = steps(bucket)
    for name in "files.json", "state/_METADATA":
        epath.Path(f"gs://bucket/{SEED}/checkpoints/{newest}/{name}").unlink()
    run_toy(WORKDIR, seeds=[0])
    assert "is incomplete" in caplog.text and steps(bucket) == [before, 60]


def test_two_processes_save_with_few_requests_and_never_rewrite_an_object_at_once(bucket):
    rarely = "loop.SAVE_SECONDS, loop.PUBLISH_SECONDS = 1e9, 0"
    for process in start_pod(2, WORKDIR, "--seeds=0-2", setup=rarely):
        finish(process)
    saving = [r for r in bucket.requests if "seed-0/checkpoints" in r]
    assert 0 < sum(r.startswith(("POST", "PUT")) for r in saving) <= 8  # two for each file
    assert len(saving) < 40  # with looking for one to resume, and reading it back to measure it
    assert all(len(times) == 1 for name, times in bucket.writes.items() if "checkpoints" in name)
    assert len(bucket.writes[f"{SEED}/progress.json"]) > 1 and bucket.closest_writes() >= 1
    assert {seed.state for seed in statelab.status(WORKDIR)} == {"done"}
