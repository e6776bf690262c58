"""MQAR against its written definition."""

import jax
import numpy as np
import pytest
from scipy import stats

from statelab.tasks.mqar import MQAR


def draw(task, count):
    return jax.device_get(
        jax.jit(jax.vmap(task.sample))(jax.random.split(jax.random.key(0), count))
    )


def test_a_reader_of_the_tokens_finds_each_answer():
    loads, batch = set(), draw(MQAR(65, 32, (1, 3, 8)), 200)
    for tokens, positions, values, asked in zip(*batch, strict=True):
        loads.add(n := asked.sum())
        bound = dict(tokens[: 2 * n].reshape(n, 2).tolist())
        assert len({*bound}) == len({*bound.values()}) == n
        assert 1 <= min(bound) <= max(bound) < 32 <= min(bound.values()) <= max(bound.values()) < 65
        at = positions[asked]
        assert sorted(tokens[at]) == sorted(bound) and (at >= 2 * n).all() and not (at % 2).any()
        assert [bound[key] for key in tokens[at]] == values[asked].tolist()
    assert loads == {1, 3, 8}


def test_slots_follow_the_power_law_and_the_rest_is_uniform():
    batch, random = draw(MQAR(32, 16, (2, 4), most=2.0), 4000), np.random.default_rng(0)
    weights = np.arange(1, 7) ** (0.01 - 1)
    want = np.array([random.choice(6, 2, False, weights / weights.sum()) for _ in range(4000)])
    for ours, theirs in zip((batch.positions[:, :2].T - 4) // 2, want.T, strict=True):
        assert stats.chi2_contingency([np.bincount(ours), np.bincount(theirs)]).pvalue > 1e-3
    assert stats.chisquare(np.bincount(batch.tokens[:, 5::2].ravel(), minlength=32)).pvalue > 1e-3
    assert not draw(MQAR(32, 16, (2,), noise=0.0), 8).tokens[:, 5::2].any()


def test_only_the_asking_positions_count():
    batch = draw(task := MQAR(32, 16, (1, 4)), 20)
    logits = 50.0 * np.eye(32)[np.where(batch.asked, batch.values, 0)]
    assert task.scores(logits, batch)["accuracy"] == 1 and task.loss(logits, batch) < 1e-6
    assert task.loss(0 * logits, batch) == pytest.approx(np.log(32))


@pytest.mark.parametrize("sizes", [(256, 63, (4,)), (256, 64, (17,)), (64, 64, (4,))])
def test_impossible_sizes_are_refused(sizes):
    with pytest.raises(ValueError, match="MQAR needs"):
        MQAR(*sizes)
