"""Alignment, probes and the hand-built hybrid."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.stats import ortho_group

from ssm_hybrid import construction
from ssm_hybrid.alignment import linear_cka, mutual_knn
from ssm_hybrid.probes import linear_probe

PERMUTATIONS = np.array(list(itertools.permutations(range(5))))


def test_alignment_matches_its_definitions(monkeypatch):
    monkeypatch.setattr("ssm_hybrid.alignment.BLOCK", 16)
    random = np.random.default_rng(0)
    x = random.normal(size=(60, 6))
    y = np.hstack([x[:, :3], random.normal(size=(60, 4))])
    nearest = [np.argsort(cdist(z, z, "cosine"))[:, 1:6] for z in (x, y)]
    shared = [len(set(a) & set(b)) / 5 for a, b in zip(*nearest, strict=True)]
    assert mutual_knn(x, y, k=5) == pytest.approx(np.mean(shared))

    centring = np.eye(60) - 1 / 60
    K, L = (centring @ z @ z.T @ centring for z in (x, y))
    assert linear_cka(x, y) == pytest.approx(np.sum(K * L) / np.linalg.norm(K) / np.linalg.norm(L))

    turned = 3 * x @ ortho_group.rvs(6, random_state=1)
    assert (mutual_knn(x, turned), linear_cka(x, turned)) == pytest.approx((1, 1))
    assert np.isnan([mutual_knn(x * np.nan, y), linear_cka(0 * x + 0.1, y)]).all()
    assert np.isnan(mutual_knn(0 * x, 0 * y))


def test_a_probe_finds_what_is_linear_and_is_scored_on_other_rows():
    random = np.random.default_rng(0)
    labels = random.integers(0, 4, 200)
    noise = random.normal(size=(200, 400))  # wide enough to fit any labels
    assert linear_probe(jax.random.key(0), noise, labels, 4) < 0.45
    assert linear_probe(jax.random.key(0), noise + np.eye(4, 400)[labels] * 60, labels, 4) > 0.9


def test_reflections_multiply_to_each_permutation():
    for normals, wanted in zip(construction.reflections(PERMUTATIONS), PERMUTATIONS, strict=True):
        product = np.linalg.multi_dot([np.eye(5) - 2 * np.outer(u, u) for u in normals])
        np.testing.assert_allclose(product, np.eye(5)[:, wanted], atol=1e-12)


def test_the_snap_keeps_inexact_reflections_on_track():
    random = np.random.default_rng(0)
    tokens = random.integers(0, 120, 500)
    want = list(itertools.accumulate(PERMUTATIONS[tokens], lambda a, b: a[b]))
    normals = construction.reflections(PERMUTATIONS)[tokens] + random.normal(0, 0.02, (500, 4, 5))
    np.testing.assert_array_equal(construction.track(jnp.eye(5), normals)[1], want)
    unsnapped = functools.reduce(
        lambda P, u: P - 2 * np.outer(P @ u, u), np.vstack(normals), np.eye(5)
    )
    assert not np.array_equal(unsnapped.argmax(axis=0), want[-1])


def test_one_match_outweighs_many_near_misses():
    swapped, count = np.array([1, 0, 2, 3, 4]), 20_000
    match = construction.write(np.array([6]), swapped[None], np.array([0b10110001]))
    wrong = np.full(count, 0b01001110)
    near_key = construction.write(np.full(count, 7), np.tile(swapped, (count, 1)), wrong)
    near_address = construction.write(np.full(count, 6), np.tile(np.arange(5), (count, 1)), wrong)
    answers = construction.read(
        np.eye(5)[:, swapped], [near_key, match, near_address], np.array([6, 7])
    )
    assert list(answers) == [0b10110001, 0b01001110]
