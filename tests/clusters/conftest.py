import json
import os
import sys
from pathlib import Path

import pytest
import submitit  # noqa: F401  (imported under CliRunner, its logging setup closes pytest's stderr)
from click.testing import CliRunner

from statelab.cli.launch import launch
from statelab.launch.clusters import tpu_supervisor
from statelab.launch.studies import find_study

FAKES = Path(__file__).with_name("fakes")


class FakeCluster:
    """Launches against the programs in fakes/, and reads what they recorded."""

    awkward = "a  b 'c' \"d\" $HOME $$ $(JAX_PLATFORMS) `id` %j; \n#é"
    python = str(FAKES / "python")

    def __init__(self, root):
        self.root = root
        self.expect()

    def expect(self, **scenario):
        (self.root / "scenario.json").write_text(json.dumps(scenario))

    def launch(self, *words, study="ncr", arm="ncr"):
        words = [study, "--preset=smoke", f"--arms={arm}", "--seeds=0", *words]
        return CliRunner().invoke(launch, list(map(str, words)), catch_exceptions=False)

    def calls(self):
        return self._records("calls")

    def runs(self, host=0):
        return self._records(f"host{host}.runs")

    def _records(self, name):
        file = self.root / name
        return [json.loads(line) for line in file.read_text().splitlines()] if file.exists() else []


@pytest.fixture
def cluster(tmp_path, monkeypatch, bucket):
    find_study("ncr")  # what it imports must not settle in the test's home
    for name in "cluster", "home":
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "home")
    monkeypatch.setenv("FAKE_CLUSTER", str(tmp_path / "cluster"))
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("XDG_STATE_HOME", raising=False)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setenv("PATH", f"{FAKES}:{Path(sys.executable).parent}:{os.environ['PATH']}")
    monkeypatch.setattr(sys, "path", sys.path.copy())
    monkeypatch.setattr(tpu_supervisor, "POLL_SECONDS", 0)
    return FakeCluster(tmp_path / "cluster")
