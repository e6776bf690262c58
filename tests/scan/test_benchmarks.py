"""The benchmark runs, and refuses to time a peer that computes something else."""

import pytest

from benchmarks.scans import peers, problems, suites


@pytest.fixture(autouse=True)
def without_optional_peers(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda name: None)
    monkeypatch.setattr(problems, "peak_flops_per_ms", lambda: 1e8)


@pytest.mark.parametrize(
    ("suite", "shape"), [(suites.delta, (1, 2, 1, 2)), (suites.diagonal, (1, 2, 2))]
)
def test_missing_peers_are_reported(suite, shape, capsys, monkeypatch):
    monkeypatch.setattr("jax.clear_caches", lambda: None)
    suite([shape], rounds=1)
    row = capsys.readouterr().out.splitlines()[2]
    assert "| absent |" in row and row.endswith("× |")


def test_a_wrong_peer_is_refused(monkeypatch):
    monkeypatch.setattr(peers, "plain_associative_scan", lambda a, b: a * b)
    with pytest.raises(RuntimeError, match=r"associative_scan.*computes something else"):
        suites.diagonal([(1, 2, 2)], rounds=1)
