"""A stream that repeats a few pairs among distractors, while some of the pairs change."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statelab.launch.studies.gating import unit_vectors

RECALLED_ABOVE = 0.9  # the cosine of a read with its value
KINDS = ("repeat", "new_key", "new_value", "distractor")


class Episode(NamedTuple):
    keys: Array  # [T, d]
    values: Array  # [T, d]
    kinds: Array  # [T], into KINDS; a changed pair is new the first time that it is shown
    pair_keys: Array  # [2, pairs, d], before and after each pair's change
    pair_values: Array
    first: Array  # weights that hold the first pairs exactly and nothing else, so the gap is wide


@dataclasses.dataclass(frozen=True)
class Stream:
    d: int
    pairs: int
    changes: int  # evenly spaced: the even ones replace a pair, and the odd ones only its value
    length: int
    looks: int  # how many times recall is taken
    distractor_share: float

    def changed(self, steps: np.ndarray) -> np.ndarray:
        """[steps, pairs]: whether each pair has changed by each step."""
        pairs = np.arange(self.pairs)
        return (pairs < self.changes) & (
            steps[:, None] >= (pairs + 1) * self.length // (self.changes + 1)
        )

    @property
    def look_steps(self) -> np.ndarray:
        return np.arange(1, self.looks + 1) * (self.length // self.looks)

    def sample(self, key: Array, amplitude: Array) -> Episode:
        """Keys and true values have length 1, and distractors' values have length `amplitude`."""
        for_pairs, for_noise, for_order, for_coins = jax.random.split(key, 4)
        keys, values = unit_vectors(for_pairs, 2, 2, self.pairs, self.d)
        keys = keys.at[1, 1::2].set(keys[0, 1::2])
        noise_keys, noise_values = unit_vectors(for_noise, 2, self.length, self.d)
        shown = jax.random.randint(for_order, (self.length,), 0, self.pairs)
        distracts = jax.random.bernoulli(for_coins, self.distractor_share, (self.length,))
        true = jax.nn.one_hot(shown, self.pairs, dtype=bool) & ~distracts[:, None]
        news = true & self.changed(np.arange(self.length))
        version, debut = news.any(1).astype(int), (news & (news.cumsum(0) == 1)).any(1)
        return Episode(
            jnp.where(distracts[:, None], noise_keys, keys[version, shown]),
            jnp.where(distracts[:, None], amplitude * noise_values, values[version, shown]),
            jnp.where(distracts, KINDS.index("distractor"), debut * (1 + shown % 2)),
            keys,
            values,
            jnp.linalg.lstsq(keys[0], values[0])[0].T,
        )

    def recall(self, episode: Episode, seen: Array) -> dict[str, Array]:
        """Scores the weights at each look. `recall` counts old and changed pairs equally."""
        changed, pairs = self.changed(self.look_steps - 1), np.arange(self.pairs)
        current = changed.astype(int), pairs
        reads = jnp.einsum("lvk,lpk->lpv", seen, episode.pair_keys[current], precision="highest")
        along = jnp.sum(reads * episode.pair_values[current], axis=-1)
        recalled = (along > RECALLED_ABOVE * jnp.linalg.norm(reads, axis=-1)).astype(float)
        return {
            "recall": (recalled[~changed].mean() + recalled[changed].mean()) / 2,
            "recall_old": recalled[~changed].mean(),
            "recall_new_key": recalled[changed & (pairs % 2 == 0)].mean(),
            "recall_new_value": recalled[changed & (pairs % 2 == 1)].mean(),
        }
