import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.linalg import subspace_angles

from ssm_hybrid.memory import (
    Tracker,
    grassmann_distance,
    principal_angles,
    spectral_gap,
    top_subspace,
    wedin_bound,
)

D, R = 24, 3
angles_in_jax = jax.jit(principal_angles)


def frames(rng, count=2):
    return np.linalg.qr(rng.standard_normal((count, D, D))).Q


def with_spectrum(rng, top, first_dropped):
    u, v = frames(rng)
    return np.float32(u * np.r_[top, np.linspace(first_dropped, 0, D - R)] @ v.T)


def error(tracked, matrix):
    exact = np.linalg.svd(np.float64(matrix)).Vh[:R].T
    return np.linalg.norm(subspace_angles(np.float64(tracked.basis)[:, :R], exact))


@pytest.mark.parametrize(
    "angles", [(0, 0, 0), (1e-12, 1e-9, 1e-6), (1e-5, 0.7, np.pi / 2 - 1e-5), (np.pi / 2,) * 3]
)
def test_planted_angles_are_found_in_any_basis(angles):
    rng = np.random.default_rng(0)
    (frame,), mixing = frames(rng, 1), np.linalg.qr(rng.standard_normal((R, R))).Q
    a = frame[:, :R]
    b = (a * np.cos(angles) + frame[:, R : 2 * R] * np.sin(angles)) @ mixing
    np.testing.assert_allclose(principal_angles(a, b), angles, atol=2e-15)
    np.testing.assert_allclose(angles_in_jax(a, b), angles, atol=5e-7)
    assert grassmann_distance(b, a) == pytest.approx(np.linalg.norm(angles), abs=2e-15)


def test_random_angles_match_scipy():
    for seed in range(20):
        a, b = frames(np.random.default_rng(seed))[..., :R]
        np.testing.assert_allclose(angles_in_jax(a, b), subspace_angles(a, b)[::-1], atol=2e-6)


@pytest.mark.parametrize("angles", [principal_angles, angles_in_jax])
def test_absent_directions(angles):
    full, zero = np.eye(D, R), np.zeros((D, R))
    np.testing.assert_allclose(angles(zero, zero), 0)
    np.testing.assert_allclose(angles(zero, full), np.pi / 2)
    np.testing.assert_allclose(angles(full * [1, 1, 0], full * [1, 0, 0]), [0, 0, np.pi / 2])
    assert np.count_nonzero(top_subspace(np.ones((D, D)), R).spectrum) == 1


def test_the_distance_has_its_derivative_and_none_that_is_nan():
    def distance(angle):
        b = jnp.eye(4, 2).at[0, 0].set(jnp.cos(angle)).at[3, 0].set(jnp.sin(angle))
        return grassmann_distance(jnp.eye(4, 2), b)

    slope = jax.jit(jax.grad(distance))
    assert (slope(0.3), slope(0.0)) == pytest.approx((1, 0), abs=1e-5)


def test_wedins_bound_holds_where_size_over_gap_does_not():
    rng, ratios = np.random.default_rng(0), []
    matrix, kept = np.diag([3.0, 2, 1]), np.eye(3, 2)
    assert [spectral_gap(np.diag(matrix), rank) for rank in (2, 3)] == [1, 1]
    for _ in range(500):
        update = rng.standard_normal((3, 3)) * rng.uniform(0, 0.2)
        sine = np.sin(principal_angles(kept, top_subspace(matrix + update, 2).basis)[-1])
        ratios.append(sine / wedin_bound(np.linalg.norm(update, 2), 1))
    assert 0.5 < max(ratios) <= 1
    swapped = top_subspace(matrix + np.diag([0, -0.51, 0.51]), 2).basis
    assert np.sin(grassmann_distance(kept, swapped)) == wedin_bound(0.51, 1) == wedin_bound(0, 0)


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
def test_the_tracker_follows_a_wide_gap_at_any_scale(scale):
    rng, tracker = np.random.default_rng(1), Tracker(R)
    matrix = with_spectrum(rng, [10, 8, 6], 1)
    first = tracked = top_subspace(scale * matrix, R, tracker.spare)
    for key, value in np.float32(rng.standard_normal((200, 2, D)) / D**0.5):
        matrix += 0.5 * np.outer(value, key)
        tracked = tracker.step(tracked, scale * matrix, key)
        assert error(tracked, matrix) < 1e-3
    assert error(first, matrix) > 0.3
    exact = np.linalg.svdvals(matrix)[:R]
    np.testing.assert_allclose(tracked.spectrum[:R] / scale, exact, rtol=1e-5)


def test_the_tracker_finds_a_direction_orthogonal_to_all_it_holds():
    tracker, key = Tracker(R), np.eye(D, dtype="f")[-1]
    matrix = np.diag(np.linspace(5, 1, D, dtype="f"))
    written = matrix + 9 * np.outer(key, key)
    assert error(tracker.step(top_subspace(matrix, R, 3), written, key), written) < 1e-5


@pytest.mark.parametrize("rank", [0, 1, 2, 3])
def test_the_tracker_grows_from_empty_and_counts_directions(rank):
    rng, tracker, key = np.random.default_rng(2), Tracker(R), np.zeros(D, "f")
    matrix = with_spectrum(rng, np.array([1, 0.1, 0.01]) * (np.arange(R) < rank), 0)
    tracked = tracker.step(tracker.empty((D, D)), matrix, key)
    assert np.count_nonzero(tracked.spectrum) == rank
    basis = np.asarray(tracked.basis)
    np.testing.assert_allclose(matrix @ basis @ basis.T, matrix, atol=1e-6)
    assert np.isnan(tracker.step(tracked, matrix * np.nan, key).spectrum).all()


@pytest.mark.parametrize("rank", [0, -1, D + 1, 1.5])
def test_a_bad_rank_is_refused(rank):
    for call in (
        lambda: top_subspace(np.eye(D), rank),
        lambda: spectral_gap(np.ones(D), rank),
        lambda: Tracker(rank).empty((D, D)),
    ):
        with pytest.raises(ValueError, match="rank must be a whole number"):
            call()
