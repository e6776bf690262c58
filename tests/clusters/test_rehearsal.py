"""What a launch finds out, and brings along, before any hardware is paid for."""

import json
import random
import re
from pathlib import Path

import fsspec
import pytest

import statelab
from statelab.data.source import Source
from statelab.launch.clusters import rehearsal
from statelab.launch.errors import InputError
from statelab.launch.workdir import lock
from tests.launch.helpers import TOY, run_toy

pytestmark = pytest.mark.usefixtures("unoptimised")

GKE = ["--on=gke", "--workdir=gs://bucket/run", "--tpu=v5e-4"]
TEXT = {"study": "text", "arm": "attention"}
MINE = {"study": "project/mine.py", "arm": "narrow"}


def write(name, text):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)
    return Path(name).resolve()


def noise(size, seed=0):
    return random.Random(seed).randbytes(size // 2).hex()


def study_with(code):
    write(MINE["study"], f"{Path(TOY).read_text()}\nfrom pathlib import Path\n{code}\n")


def on_host(cluster, key):
    """The files that the first host's value of a setting names."""
    (word,) = [word for word in cluster.runs()[0]["arguments"] if f"{key}=" in word]
    return [cluster.root / "host0/user" / name for name in word.rpartition("=")[2].split(",")]


@pytest.mark.parametrize(
    ("words", "devices", "mesh"),
    [
        ("--on=gke --tpu=v5e-32", 32, "2 × 16"),
        ("--on=tpu-vm --zone=z --tpu=v4-32", 16, "2 × 8"),
        ("--on=slurm --gpus=h100:5", 5, "5 × 1"),
    ],
)
def test_a_dry_run_shows_each_cells_size_on_the_named_hardware(cluster, words, devices, mesh):
    paper = ["--preset=paper", "--seeds=0-4", "--workdir=gs://bucket/run", "--dry-run"]
    printed = cluster.launch(*words.split(), *paper, arm="ncr,fwm").stdout
    assert f": {devices} devices." in printed and "# fwm,K=8 " in printed
    assert re.search(rf"# ncr,K=8 +5 +170,896 +{mesh} +1 +1 +[\d.]+ MiB\n", printed)


def test_a_dry_run_foresees_groups_and_slices(cluster):
    words = ["--on=slurm", "--gpus=t4:1", "--seeds=0-2", "train.batch=16777216", "model.width=512"]
    printed = cluster.launch(*words, "--dry-run", study=TOY, arm="narrow").stdout
    groups, slices, gib = re.search(r"1 × 1 +(\d+) +(\d+) +([\d.]+) GiB", printed).groups()
    assert int(groups) == 3 and int(slices) > 1 and 4.8 < float(gib) <= 9.6


@pytest.mark.parametrize("workdir", ["gs://bucket/run", "here"])
def test_another_runs_workdir_is_refused(cluster, monkeypatch, workdir):
    monkeypatch.setattr(lock, "BEAT_SECONDS", 0.1)
    run_toy(workdir, seeds=[0], preset="smoke")
    words = [*(GKE if ":" in workdir else ["--on=slurm"]), f"--workdir={workdir}", "--dry-run"]
    assert "not checked" not in cluster.launch(*words, study=TOY, arm="narrow").stdout
    with pytest.raises(InputError, match=r"train\.lr is 0\.02 there"):
        cluster.launch(*words, "train.lr=1", study=TOY, arm="narrow")


def test_a_bucket_that_does_not_answer_is_noted(cluster, bucket, monkeypatch):
    monkeypatch.setattr(rehearsal, "BUCKET_SECONDS", 0.01)
    bucket.delay = 0.5
    assert "gs://bucket/run was not checked" in cluster.launch(*GKE, "--dry-run").stdout


def test_a_hosts_own_standard_library_is_no_conflict(cluster, bucket):
    cluster.expect(really_run=True)
    cluster.launch(*GKE, **TEXT)
    manifest = json.loads((cluster.root / "bucket/run/config.json").read_text())
    manifest["cells"][0]["definition"]["task.source.digest"] = "another build's"
    started = {"config.json": json.dumps(manifest).encode(), "cells/attention/seed-0/a": b""}
    fsspec.filesystem("gs").pipe({f"bucket/run/{name}": data for name, data in started.items()})
    assert "not checked" not in cluster.launch(*GKE, "--dry-run", **TEXT).stdout


def test_a_real_run_trains_on_the_text_that_a_setting_names(cluster):
    file = write("corpus.txt", noise(4000))
    cluster.expect(really_run=True)
    cluster.launch(*GKE, "task.path=corpus.txt", "--include=corpus.txt", **TEXT)
    assert [s.state for s in statelab.status(cluster.root / "bucket/run")] == ["done"]
    recorded = (cluster.root / "bucket/run/config.json").read_text()
    assert Source(str(file)).opened().digest in recorded


def test_data_from_anywhere_reaches_the_host_without_hidden_files(cluster, tmp_path):
    files = [write(name, noise(4000, name)) for name in ("a/x.txt", "../b/x.txt", "../c/d/y.txt")]
    write("../c/.env", "a secret")
    write("config.py", f"SWEEP = {{'task.path': ['a/x.txt', '../b/x.txt', '{tmp_path}/c']}}")
    cluster.launch(*GKE, "--config=config.py", **TEXT)
    first, second, folder = on_host(cluster, "task.path")
    assert [p.read_text() for p in (first, second, folder / "d/y.txt")] == [
        file.read_text() for file in files
    ]
    assert first == cluster.root / "host0/user/a/x.txt" and not (folder / ".env").exists()


def test_large_data_goes_through_the_bucket_once(cluster, bucket):
    file, words = write("big.txt", noise(2**22)), [*GKE, "task.path=~/big.txt"]
    assert (
        "launch/data gets 1 files (4.0 MiB)" in cluster.launch(*words, "--dry-run", **TEXT).stdout
    )
    assert not bucket.writes
    for _ in range(2):
        cluster.launch(*words, **TEXT)
    assert on_host(cluster, "task.path")[0].read_text() == file.read_text()
    assert [len(times) for times in bucket.writes.values()] == [1]


def test_a_studys_extras_are_installed(cluster, monkeypatch):
    monkeypatch.setattr(Source, "opened", lambda source: source)
    printed = cluster.launch(*GKE, "task.tfds=gs://bucket/set", "--dry-run", **TEXT).stdout
    assert "# tensorflow-datasets" in printed and "task.tfds=gs://bucket/set\n" in printed


@pytest.mark.parametrize(
    ("code", "missing", "remedy"),
    [
        ("open(Path(__file__).with_name('t.csv'))", "t.csv", "--include=project/t.csv"),
        ("open('project/t.csv')", "t.csv", None),
        ("open(Path.home() / 'project/t.csv')", "t.csv", None),
        ("def later():\n    from tools import late", "late.py", "--include=project/tools"),
        ("import pytest", "module pytest", "--pip=pytest"),
        ("def later():\n    import einshape.src", "module einshape", "--pip=other-name>=1"),
    ],
)
def test_what_a_study_would_miss_is_named(cluster, code, missing, remedy):
    for name in "t.csv", "tools/late.py":
        write(f"project/{name}", "")
    study_with(code)
    with pytest.raises(InputError, match=f"{missing} would be missing"):
        cluster.launch(*GKE, "--dry-run", **MINE)
    if remedy:
        assert cluster.launch(*GKE, "--dry-run", remedy, **MINE).exit_code == 0


def test_libraries_neighbours_and_optional_imports_are_no_obstacle(cluster):
    write("project/nets.py", "import absl.logging, matplotlib.pyplot, mimetypes; mimetypes.init()")
    study_with("import nets\ntry:\n    import einshape\nexcept ImportError:\n    pass")
    assert "user/nets.py" in cluster.launch(*GKE, "--dry-run", **MINE).stdout


def test_a_setting_that_names_an_included_file_follows_it(cluster):
    table = write("../tables/t.csv", "1,2")
    study_with("")
    words = [*GKE, f"name={table}"]
    with pytest.raises(InputError, match="would be missing"):
        cluster.launch(*words, study=MINE["study"], arm="wide")
    cluster.launch(*words, f"--include={table}", study=MINE["study"], arm="wide")
    assert on_host(cluster, "name")[0].read_text() == "1,2"


def test_a_corpus_of_python_is_data(cluster):
    write("src/app.py", f"import django\n{noise(4000)}")
    cluster.launch(*GKE, "task.path=src", "--include=src", **TEXT)
    assert (on_host(cluster, "task.path")[0] / "app.py").exists()


def test_a_path_beside_the_study_is_no_conflict_on_the_second_launch(cluster):
    table = write("project/t.csv", "")
    study_with(
        "usual = STUDY.config\n"
        "table = str(Path(__file__).with_name('t.csv'))\n"
        "STUDY.config = lambda preset: ConfigDict({**usual(preset), 'table': table})"
    )
    statelab.run(MINE["study"], preset="smoke", arms="narrow", seeds=0, workdir="w")
    words = ["--on=slurm", "--workdir=w", f"--include={table}", "--dry-run"]
    assert cluster.launch(*words, **MINE).exit_code == 0


def test_slurm_keeps_shared_data_in_place_and_needs_what_lies_beside_the_study(cluster):
    write("corpus.txt", noise(4000))
    printed = cluster.launch("--on=slurm", "task.path=corpus.txt", "--dry-run", **TEXT).stdout
    assert "task.path=corpus.txt" in printed and "user/corpus.txt" not in printed
    write("project/t.csv", "")
    study_with("open(Path(__file__).with_name('t.csv'))")
    with pytest.raises(InputError, match=r"t\.csv would be missing"):
        cluster.launch("--on=slurm", "--dry-run", **MINE)
