import jax
import numpy as np
import pytest
from scipy import stats

from statelab.tasks.bank import CycleBank, follow
from statelab.tasks.cycle import KCycle

pytestmark = pytest.mark.usefixtures("unoptimised")


def draw(task, count):
    keys = jax.random.split(jax.random.key(0), count)
    return jax.device_get(jax.jit(jax.vmap(task.sample))(keys))


def solve(keys, values, queries, depths):
    """Follow the listed pairs one hop at a time."""
    successor = (values @ keys.T).argmax(axis=1)
    answers = []
    for h in depths:
        at = (queries @ keys.T).argmax(axis=1)
        for _ in range(h):
            at = successor[at]
        answers.append(keys[at])
    return np.stack(answers)


@pytest.mark.parametrize(("K", "d", "exhaustive"), [(8, 16, False), (7, 7, True), (12, 16, True)])
def test_targets_follow_one_cycle_over_orthonormal_entities(K, d, exhaustive):
    task = KCycle(K, d, depths=(*range(1, K + 1), 61), exhaustive=exhaustive)
    batch = draw(task, 64)
    np.testing.assert_allclose(
        batch.keys @ batch.keys.mT, np.tile(np.eye(K), (64, 1, 1)), atol=1e-6
    )
    for keys, values, queries, targets, _ in zip(*batch, strict=True):
        np.testing.assert_array_equal(targets, solve(keys, values, queries, task.depths))
        assert len(np.unique(targets[:K, 0], axis=0)) == K  # one orbit visits every entity
        assert not exhaustive or len(np.unique(queries, axis=0)) == K


def test_cycles_are_uniform_and_entities_unbiased():
    batch = draw(KCycle(4, 5), 6000)
    successors = (batch.values @ batch.keys.mT).argmax(axis=-1)
    cycles, counts = np.unique(successors, axis=0, return_counts=True)
    assert len(cycles) == 6
    assert stats.chisquare(counts).pvalue > 1e-3
    assert np.abs(batch.keys.mean(axis=(0, 1))).max() < 0.015


def test_the_published_loss_scores_each_query_at_one_depth():
    batch = draw(KCycle(), 2000)
    np.testing.assert_array_equal((batch.weights > 0).sum(axis=1), 1)
    np.testing.assert_allclose(batch.weights.sum(axis=2).mean(axis=0), 1 / 3, atol=0.02)
    assert np.mean([len(np.unique(queries, axis=0)) for queries in batch.queries]) < 6


@pytest.mark.parametrize("exhaustive", [False, True])
def test_the_loss_leaves_out_later_depths(exhaustive):
    task = KCycle(exhaustive=exhaustive, loss_depth=1.0)
    batch = draw(task, 8)
    right_at_one = batch.targets * np.array([3, -1, -1])[:, None, None]
    assert task.loss(right_at_one, batch) == pytest.approx(0, abs=1e-6)
    assert task.loss(-right_at_one, batch) == pytest.approx(2)


def test_a_guess_scores_chance_and_a_dead_model_nothing():
    task = KCycle(exhaustive=True)
    batch = draw(task, 4)
    guess = np.broadcast_to(batch.keys[:, None, :1], batch.targets.shape)
    for name, value in task.scores(guess, batch).items():
        np.testing.assert_allclose(value, task.chance[name], atol=1e-6)
    assert not task.scores(guess * np.nan, batch)["recovered_frac@0.9"].any()


def test_correlated_entities_share_one_cosine_and_chance_follows():
    task = KCycle(8, 8, depths=(1, 5), exhaustive=True, correlation=0.5)
    batch = draw(task, 4)
    np.testing.assert_allclose(batch.keys[0] @ batch.keys[0].T, (np.eye(8) + 1) / 2, atol=1e-6)
    np.testing.assert_array_equal(batch.targets[0], solve(*(x[0] for x in batch[:3]), (1, 5)))
    guess = np.broadcast_to(batch.keys[:, None, :1], batch.targets.shape)
    for name, value in task.scores(guess, batch).items():
        np.testing.assert_allclose(value, task.chance[name], atol=1e-6)
    with pytest.raises(ValueError, match="correlation must lie between"):
        KCycle(correlation=0.9)


def test_a_banks_tagged_pairs_hold_independent_cycles_over_one_set():
    task = CycleBank(KCycle(depths=(1, 5, 61)))
    batch = draw(task, 200)
    for keys, values, tags, cycles in (jax.tree.map(lambda x, i=i: x[i], batch) for i in range(3)):
        assert len(np.unique(keys, axis=0)) == 8 and np.diff(tags).min() < 0
        for tag in range(3):
            want = solve(keys[tags == tag], values[tags == tag], cycles.queries[tag], (1, 5, 61))
            np.testing.assert_array_equal(cycles.targets[tag], want)
            np.testing.assert_array_equal(follow(cycles, cycles.queries, 61)[tag], want[2])
    other = jax.tree.map(lambda x: np.roll(x, 1, axis=1), batch.cycles)
    agreed = (follow(other, batch.cycles.queries, 5) == batch.cycles.targets[:, :, 1]).all(axis=-1)
    assert agreed.mean() == pytest.approx(1 / 7, abs=0.03)

    one_wrong = batch.cycles.targets * np.array([1, -1, 1])[:, None, None, None]
    assert task.loss(one_wrong, batch) == pytest.approx(2 / 3, abs=1e-5)
    assert list(task.scores(one_wrong, batch)["recovered_frac@0.9"][:, 0]) == [1, 0, 1]
