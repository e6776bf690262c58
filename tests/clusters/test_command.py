import os
import subprocess
import sys
from pathlib import Path

import pytest

from statelab.launch.errors import InputError

BUCKET = "--workdir=gs://bucket/run"
TPU_VM = f"--on=tpu-vm --zone=z {BUCKET}"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--on=slurm train.stepz=3", "train.stepz"),
        ("--on=slurm --tpu=v6e-4 --spot", "does not take --spot and --tpu"),
        ("--on=slurm --gpus=many", "COUNT"),
        ("--on=tpu-vm", "needs --tpu and --zone"),
        ("--on=tpu-vm --tpu=v6e-4 --zone=z", "gs://BUCKET"),
        (f"{TPU_VM} --tpu=v5-4", "v5litepod"),
        (f"{TPU_VM} --tpu=v6e-4 --workdir=gs://bucket/a[1]", "Orbax misreads"),
        (f"{TPU_VM} --tpu=v5e-4 model.width=65536", r"12\.8 GiB; lower model\.width"),
        (f"{TPU_VM} --tpu=tpu7x-8", "use --on gke"),
        (f"{TPU_VM} --tpu=v6e-4 --zone=a,b", "a,b"),
        (f"{TPU_VM} --tpu=v6e-4 --create-flag=--metadata=a=b", "would undo"),
        ("--on=gke --tpu=v6e-4 --workdir=gs://", "gs://BUCKET"),
        (f"--on=gke {BUCKET}", "either --tpu or --gpus"),
        (f"--on=gke {BUCKET} --tpu=v6e-4 --gpus=1", "either --tpu or --gpus"),
        (f"--on=gke {BUCKET} --tpu=v6e-12", "v6e-16"),
        (f"--on=gke {BUCKET} --tpu=v6e-16 --nodes=3", "3 hosts"),
    ],
)
def test_bad_input_is_refused_before_anything_is_launched(cluster, words, message):
    for dry_run in ["--dry-run"], []:
        with pytest.raises(InputError, match=message):
            cluster.launch(*words.split(), *dry_run)
    assert not cluster.calls() and not cluster.runs() and not any(Path.cwd().iterdir())


def test_too_much_code_for_a_configmap_is_refused(cluster, tmp_path):
    (tmp_path / "table.py").write_text(f"SWEEP, TABLE = {{}}, {os.urandom(2**20).hex()!r}")
    with pytest.raises(InputError, match="1 MiB"):
        cluster.launch("--on=gke", "--gpus=1", BUCKET, f"--config={tmp_path}/table.py")


@pytest.mark.parametrize(
    ("words", "program"),
    [
        ("--on=slurm", "sbatch"),
        (f"--on=gke --gpus=1 {BUCKET}", "kubectl"),
        (f"{TPU_VM} --tpu=v4-8", "gcloud"),
    ],
)
def test_only_a_dry_run_works_without_the_clusters_program(cluster, monkeypatch, words, program):
    monkeypatch.setenv("PATH", str(cluster.root))
    assert "--preset=smoke" in cluster.launch(*words.split(), "--dry-run").stdout
    with pytest.raises(InputError, match=f"{program} is not on PATH"):
        cluster.launch(*words.split())


def test_importing_the_command_is_light():
    code = "import sys, statelab.cli.launch; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "click" in loaded and not {"jax", "pandas", "submitit", "yaml"} & set(loaded)
