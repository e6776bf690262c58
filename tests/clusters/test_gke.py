import json
import shlex

import pytest
import yaml

GKE = ["--on=gke", "--workdir=gs://bucket/run"]


def job_of(manifest):
    return yaml.safe_load(manifest)["spec"]["replicatedJobs"][0]["template"]["spec"]


def test_every_pod_runs_the_shipped_code_as_the_dry_run_said(cluster):
    workdir = f"--workdir=gs://bucket/{cluster.awkward}"
    words = [*GKE, "--gpus=nvidia-l4:2", "--nodes=2", "--namespace=lab", workdir]
    printed = cluster.launch(*words, "--dry-run").stdout
    assert not cluster.calls()

    assert cluster.launch(*words).exit_code == 0
    manifest = (cluster.root / "manifest.yaml").read_text()
    assert printed.endswith("".join(f"# {shlex.join(c)}\n" for c in cluster.calls()) + manifest)
    name = yaml.safe_load(printed)["metadata"]["name"]
    for host in 0, 1:
        (run,) = cluster.runs(host)
        assert workdir in run["arguments"]
        assert run["code"].startswith(f"{cluster.root}/host{host}/")
        assert run["jax"]["JAX_COORDINATOR_ADDRESS"].startswith(f"{name}-run-0-0.{name}:")
        assert (run["jax"]["JAX_PROCESS_ID"], run["jax"]["JAX_NUM_PROCESSES"]) == (str(host), "2")


def test_a_real_run_finishes_from_the_shipment_with_the_users_config(cluster, tmp_path):
    (tmp_path / "rates.py").write_text("SLOW = 1.25e-4\n")
    config = tmp_path / "my config.py"
    config.write_text("import rates\ndef configure(config):\n    config.train.lr = rates.SLOW\n")
    cluster.expect(really_run=True)
    cluster.launch(*GKE, "--tpu=v6e-4", f"--config={config}")
    assert (cluster.root / "host0/exit").read_text() == "0"
    workdir = cluster.root / "bucket/run"
    assert "0.000125" in json.dumps(json.loads((workdir / "config.json").read_text()))
    assert (workdir / "report.html").exists()


@pytest.mark.parametrize(
    ("words", "label", "topology", "pods", "chips"),
    [
        (["--tpu=v6e-1"], "tpu-v6e-slice", "1x1", 1, 1),
        (["--tpu=v6e-8"], "tpu-v6e-slice", "2x4", 1, 8),
        (["--tpu=v6e-8", "--nodes=2"], "tpu-v6e-slice", "2x4", 2, 4),
        (["--tpu=v5litepod-32"], "tpu-v5-lite-podslice", "4x8", 8, 4),
        (["--tpu=v5e-32"], "tpu-v5-lite-podslice", "4x8", 8, 4),
        (["--tpu=v4-16"], "tpu-v4-podslice", "2x2x2", 2, 4),
        (["--tpu=tpu7x-8"], "tpu7x", "2x2x1", 1, 4),
    ],
)
def test_a_slice_gets_one_pod_for_each_host(cluster, words, label, topology, pods, chips):
    job = job_of(cluster.launch(*GKE, *words, "--spot", "--selector=a=b", "--dry-run").stdout)
    pod = job["template"]["spec"]
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": label,
        "cloud.google.com/gke-tpu-topology": topology,
        "cloud.google.com/gke-spot": "true",
        "a": "b",
    }
    assert job["parallelism"] == job["completions"] == pods
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert ("--distributed" in pod["containers"][0]["args"]) == (pods > 1)


def test_several_tpu7x_hosts_select_their_placement_policy(cluster):
    label = "cloud.google.com/placement-policy-name"
    for words, policy in ([], "tpu7x-16-2x2x2-placement-policy"), ([f"--selector={label}=a"], "a"):
        job = job_of(cluster.launch(*GKE, "--tpu=tpu7x-16", *words, "--dry-run").stdout)
        assert job["template"]["spec"]["nodeSelector"][label] == policy


@pytest.mark.parametrize(
    ("run_exits", "uv_fails", "actions"),
    [(143, "", ["Ignore"]), (2, "", ["FailJob"]), (1, "", []), (0, "yes", [])],
)
def test_only_bad_input_ends_the_jobset(cluster, monkeypatch, run_exits, uv_fails, actions):
    monkeypatch.setenv("UV_FAILS", uv_fails)
    cluster.expect(exits=[run_exits])
    cluster.launch(*GKE, "--tpu=v6e-4")
    code = int((cluster.root / "host0/exit").read_text())
    rules = job_of((cluster.root / "manifest.yaml").read_text())["podFailurePolicy"]["rules"]
    matched = [r["action"] for r in rules if code in r.get("onExitCodes", {}).get("values", [])]
    assert code and matched == actions


def test_a_long_study_name_leaves_room_for_pod_names(cluster, tmp_path):
    study = tmp_path / f"My Study_{'x' * 80}.py"
    study.write_text("from statelab.launch.studies.ncr import STUDY\n")
    printed = cluster.launch(*GKE, "--tpu=v6e-256", "--dry-run", study=study).stdout
    pod = f"{yaml.safe_load(printed)['metadata']['name']}-run-0-63-abcde"
    assert len(pod) <= 63 and pod.startswith("statelab-my-study-x")


def test_the_same_launch_twice_says_how_to_remove_the_first(cluster):
    cluster.launch(*GKE, "--tpu=v6e-4")
    again = cluster.launch(*GKE, "--tpu=v6e-4")
    assert again.exit_code == 1 and "kubectl delete jobset,configmap statelab-ncr-" in again.stderr
    assert len(cluster.runs()) == 1


def test_a_refused_jobset_leaves_nothing_behind(cluster):
    cluster.expect(no_jobset_controller=True)
    assert cluster.launch(*GKE, "--tpu=v6e-4").exit_code == 1
    assert cluster.calls() and not list(cluster.root.glob("statelab-*"))


def test_a_line_break_in_an_option_stays_in_its_comment(cluster):
    words = "--on=gke", "--tpu=v6e-8", "--workdir=gs://bucket/run", "--dry-run"
    shown = cluster.launch(*words, "--namespace=a\nkind: Other").stdout
    assert "\nkind: Other" not in shown and yaml.safe_load(shown)["kind"] == "JobSet"
