import math

import numpy as np
import pytest
from scipy import linalg

from ncr import spectral
from ncr.spectral import Probe

SHIFT = np.roll(np.eye(8), 1, axis=0)


def probe_of(inside, outside=0.0, leak=0.0):
    frame = np.linalg.qr(np.random.default_rng(0).normal(size=(10, 10)))[0]
    Z = linalg.block_diag(inside, outside * np.eye(2))
    Z[8, 0] = leak
    ideal = frame @ linalg.block_diag(SHIFT, 0, 0) @ frame.T
    return Probe.of(frame @ Z @ frame.T, ideal, 8)


def test_a_known_phase_drift():
    # SHIFT - SHIFT.T has the eigenvalues 2i·sin(θ), so this turns the fastest modes by 0.002.
    probe = probe_of(3 * SHIFT @ linalg.expm(0.001 * (SHIFT - SHIFT.T)))
    assert probe.scale == pytest.approx(3, rel=1e-5)
    assert probe.phase_residual == pytest.approx(0.002, rel=1e-5)
    assert probe.effective_rank == pytest.approx(8)
    drift = 0.002 * np.sin(2 * np.pi * np.arange(8) / 8)
    want = [np.cos(h * drift).mean() for h in (1, 500)]
    np.testing.assert_allclose(probe.predicted_cosines([1, 500]), want, atol=0.05)


@pytest.mark.parametrize("outside", [0.0, 1.0, 2.0, 2.0 + 1e-13, 2.2])
def test_the_leakage_bound_is_a_geometric_sum(outside):
    probe = probe_of(2 * SHIFT, outside, leak=0.01)
    for h in (1, 7, 61):
        want = 0.005 * sum((outside / 2) ** n for n in range(h))
        assert probe.leakage_bound(h) == pytest.approx(want)


def test_a_huge_bound_is_infinite_and_a_dead_operator_fails():
    assert probe_of(2 * SHIFT, 3.0, leak=0.01).leakage_bound(2**20) == math.inf
    dead = probe_of(SHIFT * np.nan)
    assert spectral.predicted_class(dead.phase_residual, 8, 61) == "PREDICTED-FAIL"
    assert spectral.trust_label(dead.leakage_bound(1), math.nan) == "UNTRUSTED"
    assert dead.effective_rank == 0


def test_horizons_and_labels():
    assert spectral.hold_horizon(1, 8) == pytest.approx((0.451, 1.369), abs=1e-3)
    assert spectral.hold_horizon(1, 12)[1] == pytest.approx(1.772, abs=1e-3)
    assert spectral.hold_horizon(1, 21)[1] == math.inf
    classes = [spectral.predicted_class(delta, 12, 57) for delta in (0.0079, 0.0125, 0.0312)]
    assert classes == ["PREDICTED-HOLD", "STRADDLE", "PREDICTED-FAIL"]
    labels = [spectral.trust_label(*case) for case in [(0.2, 1), (0.3, 0.005), (0.3, 0.006)]]
    assert labels == ["RULE-TRUSTED", "SHADOW-VERIFIED", "UNTRUSTED"]


def test_float64_read_is_a_matrix_power():
    rng = np.random.default_rng(1)
    Z, q = rng.normal(size=(3, 4, 4)), rng.normal(size=(3, 2, 4))
    want = np.stack([q @ np.linalg.matrix_power(Z, h).mT for h in (30, 1, 7)], axis=1)
    want /= np.linalg.norm(want, axis=-1, keepdims=True)
    np.testing.assert_allclose(spectral.float64_read(Z, q, (30, 1, 7)), want, atol=1e-12)


@pytest.mark.parametrize("seed", range(5))
def test_published_operators_give_the_stored_values(published_ncr, seed):
    (cell,) = [c for c in published_ncr["cells"] if (c["arm"], c["seed"]) == ("ncr", seed)]
    probes = [Probe.of(*pair, 8) for pair in zip(cell["Z"], cell["Z_ideal"], strict=True)]
    for name in ("phase_residual", "scale", "scale_corrected_residual", "effective_rank"):
        np.testing.assert_allclose([getattr(p, name) for p in probes], cell[name], atol=1e-7)
    stored = [[c["a"], c["r"], c["C_over_sigmin"]] for c in cell["trust_constants"]]
    np.testing.assert_allclose([p.trust_constants for p in probes], stored, atol=1e-7)
    for h, want in cell["predicted_mean_cos"].items():
        if int(h) <= 509:
            got = np.mean([p.predicted_cosines([int(h)]) for p in probes])
            assert got == pytest.approx(want, abs=1e-3)


@pytest.mark.parametrize("back", [0.0, 0.02])
def test_the_second_predictor_counts_what_leaks_and_what_returns(back):
    Z, ideal = linalg.block_diag(SHIFT, 1.02 * np.eye(2)), linalg.block_diag(SHIFT, 0, 0)
    Z[8, 0], Z[3, 8], depths = 0.01, back, [1, 61, 253]
    reads, targets = (np.array([np.linalg.matrix_power(M, h) for h in depths]) for M in (Z, ideal))
    want = (np.sum(reads * targets, axis=1) / np.linalg.norm(reads, axis=1))[:, :8].mean(axis=1)
    assert want[-1] < 0.2 and Probe.of(Z, ideal, 8).predicted_cosines(depths) == pytest.approx(1)
    got = spectral.leaky_cosines(Z[None], ideal[None], np.eye(8, 10)[None], depths)
    np.testing.assert_allclose(got, want, atol=1e-9)


def test_the_second_predictor_on_the_published_operators(published_ncr):
    """Four operators are stored for each seed. docs/results.md quotes these gaps."""
    gaps = []
    for cell in (cell for cell in published_ncr["cells"] if cell["arm"] == "ncr"):
        Z, ideal = np.array(cell["Z"]), np.array(cell["Z_ideal"])
        basis = np.linalg.svd(ideal)[0].mT[:, :8]  # the entities themselves are not stored
        depths = [61, 125, 253, 509]
        measured = [cell["measured"][str(h)]["mean_cos"] for h in depths]
        first = [cell["predicted_mean_cos"][str(h)] for h in depths]
        curves = np.array([first, spectral.leaky_cosines(Z, ideal, basis, depths)])
        gaps.append(np.abs(curves - measured).max(axis=1))
    first, second = np.transpose(gaps)
    np.testing.assert_allclose(first, [0.11, 0.14, 0.08, 0.23, 0.13], atol=0.01)
    np.testing.assert_allclose(second, [0.03, 0.10, 0.02, 0.15, 0.09], atol=0.01)
