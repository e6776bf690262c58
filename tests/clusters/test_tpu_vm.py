import shlex
import shutil
import subprocess

import pytest

from statelab.launch.clusters import tpu_supervisor
from statelab.launch.errors import InputError

pytestmark = pytest.mark.skipif(not shutil.which("flock"), reason="TPU hosts run Linux")

TPU = ["--on=tpu-vm", "--tpu=v6e-16", "--zone=us-east5-b", "--workdir=gs://bucket/run"]


def verbs(cluster):
    return " ".join(call[4] for call in cluster.calls() if call[4] not in ("list", "describe"))


def abandon(cluster):
    """Leave a TPU behind, as a launcher does that is killed while it waits."""
    printed = shlex.split(cluster.launch(*TPU, "--dry-run").stdout, comments=True)
    starts = [index for index, word in enumerate(printed) if word == "gcloud"]
    subprocess.run(printed[starts[1] : starts[2]], check=True)


def test_every_host_runs_the_shipped_code_as_the_dry_run_said(cluster):
    words = [*TPU, "--spot", "--project=p", f"--workdir=gs://bucket/{cluster.awkward}"]
    printed = cluster.launch(*words, "--dry-run").stdout
    assert not cluster.calls()

    assert cluster.launch(*words).exit_code == 0
    distinct = dict.fromkeys(map(shlex.join, cluster.calls()))
    assert all(f"\n{command}\n" in printed for command in distinct)
    assert verbs(cluster) == "create scp ssh delete"
    for host in 0, 1:
        (run,) = cluster.runs(host)
        assert f"--workdir=gs://bucket/{cluster.awkward}" in run["arguments"]
        assert run["arguments"][-1] == "--distributed"
        assert run["code"].startswith(f"{cluster.root}/host{host}/")
    assert "training" in (cluster.root / "ssh.log").read_text()
    assert "training" in (cluster.root / "uploaded.log").read_text()


def test_a_preempted_tpu_is_replaced_without_using_up_restarts(cluster):
    cluster.expect(gcloud={"ssh": ["preempt"]}, exits=[143, 143])
    assert cluster.launch(*TPU, "--restarts=0").exit_code == 0
    assert verbs(cluster) == "create scp ssh delete create scp ssh delete"
    assert len(cluster.runs()) == 3


@pytest.mark.parametrize(
    ("scenario", "calls"),
    [
        ({"ssh": ["PREEMPTED"]}, "create scp ssh delete create scp ssh delete"),
        ({"scp": ["STOPPING"]}, "create scp delete create scp ssh delete"),
        ({"scp": ["REPAIRING"] * 20 + ["READY"]}, "create" + " scp" * 21 + " ssh delete"),
        (
            {"ssh": ["drop"], "scp": [None] + ["fail"] * 20},
            "create scp ssh" + " scp" * 21 + " ssh delete",
        ),
        (
            {"ssh": ["preempt"], "create": [None, "fail", "fail"], "delete": ["fail"]},
            "create scp ssh delete delete create create create scp ssh delete",
        ),
        (
            {"ssh": ["preempt"], "list": [None] * 5 + ["refuse"]},
            "create scp ssh delete create delete create scp ssh delete",
        ),
    ],
)
def test_the_sweep_outlives_lost_nodes_and_failed_replacements(cluster, scenario, calls):
    cluster.expect(gcloud=scenario)
    assert cluster.launch(*TPU).exit_code == 0
    assert verbs(cluster) == calls


@pytest.mark.parametrize("failing", [{"scp": ["fail"] * 3}, {"ssh": ["fail"] * 3}])
def test_a_tpu_that_may_be_training_is_spared_when_only_ssh_fails(cluster, monkeypatch, failing):
    monkeypatch.setattr(tpu_supervisor, "_LATER_POLLS", 3)
    abandon(cluster)
    cluster.expect(gcloud=failing)
    assert "may still be training" in cluster.launch(*TPU).stderr and "delete" not in verbs(cluster)


@pytest.mark.parametrize("state", ["PREEMPTED", "REPAIRING"])
def test_hosts_that_crash_as_their_slice_is_lost_are_replaced(cluster, state):
    cluster.expect(gcloud={"describe": [state], "ssh": [None, "vanish"]}, exits=[1])
    assert "kept failing" not in cluster.launch(*TPU, "--restarts=0").stderr
    assert verbs(cluster) == "create scp ssh delete create scp ssh"


def test_replacing_ends_at_its_limit(cluster, monkeypatch):
    monkeypatch.setattr(tpu_supervisor, "REPLACEMENTS", 3)
    cluster.expect(gcloud={"ssh": ["preempt"], "create": [None] + ["fail"] * 3})
    assert "could not replace" in cluster.launch(*TPU).stderr


def test_a_lost_connection_does_not_start_a_second_run(cluster):
    cluster.expect(gcloud={"ssh": ["drop"], "list": [None, "fail"]}, seconds=1.5)
    assert cluster.launch(*TPU).exit_code == 0
    assert verbs(cluster) == "create scp ssh scp ssh delete"
    assert len(cluster.runs(0)) == len(cluster.runs(1)) == 1


@pytest.mark.parametrize(
    ("scenario", "message", "runs"),
    [
        ({"exits": [1, 1, 1]}, "kept failing", 2),
        ({"gcloud": {"scp": ["fail"] * 15}}, "over ssh", 0),
        ({"gcloud": {"list": [None, "refuse"]}}, "request failed", 0),
        ({"gcloud": {"ssh": ["vanish"]}}, "was deleted", 0),
        ({"gcloud": {"create": ["fail"]}}, "could not create", 0),
        ({"gcloud": {"list": ["fail"]}}, "nothing was created", 0),
    ],
)
def test_a_failure_is_named_and_leaves_no_tpu(cluster, scenario, message, runs):
    cluster.expect(**scenario)
    result = cluster.launch(*TPU, "--restarts=1")
    assert result.exit_code == 1 and message in result.stderr
    assert len(cluster.runs()) == runs
    assert not (cluster.root / "resource.json").exists()


def test_bad_input_is_not_retried(cluster):
    cluster.expect(exits=[2])
    with pytest.raises(InputError, match="refused its input"):
        cluster.launch(*TPU)
    assert len(cluster.runs()) == 1 and verbs(cluster).endswith("delete")


def test_ctrl_c_deletes_the_tpu(cluster, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    abandon(cluster)
    monkeypatch.setattr(tpu_supervisor.Supervisor, "see_through", interrupt)
    assert cluster.launch(*TPU).exit_code == 1
    assert verbs(cluster) == "create delete"


def test_a_tpu_that_cannot_be_deleted_is_reported(cluster):
    cluster.expect(gcloud={"delete": ["fail"]})
    result = cluster.launch(*TPU)
    assert result.exit_code == 1 and "may still be billed" in result.stderr


def test_only_the_same_launch_takes_over_a_tpu(cluster):
    abandon(cluster)
    with pytest.raises(InputError, match="other code or options"):
        cluster.launch(*TPU, "--seeds=0-4")
    assert cluster.launch(*TPU).exit_code == 0
    assert verbs(cluster) == "create scp ssh delete"


def test_an_abandoned_tpu_deletes_itself_after_thirty_idle_minutes_in_a_row(cluster):
    abandon(cluster)
    (flag,) = [word for word in cluster.calls()[0] if word.startswith("--metadata=")]
    assert "," not in flag
    clock = """
        sleep() { [ -e "$FAKE_CLUSTER/resource.json" ] && ((++minute < 99)) ||
            { echo $minute >deleted-at; exit; }; }
        pgrep() { ((minute > 20 && minute <= 60)); }
    """
    subprocess.run(["bash", "-c", clock + flag.split("=", 2)[2] + "\nwait"], check=True)
    assert (cluster.root.with_name("home") / "deleted-at").read_text() == "90\n"
    assert verbs(cluster) == "create delete"
