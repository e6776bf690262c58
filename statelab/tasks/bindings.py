"""Recall one of N planted bindings after a stream of look-alike distractors."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from statelab.tasks.base import Model
from statelab.tasks.tokens import (
    PAD,
    QUERY,
    SEP,
    VALUES,
    correct,
    cross_entropy,
    distinct,
    next_token_loss,
)

CLUSTERS, PLANTED_CLUSTERS, IDS = 64, 48, 8
FIRST_CLUSTER = QUERY + 1
FIRST_ID = FIRST_CLUSTER + CLUSTERS
FIRST_VALUE = FIRST_ID + IDS


class Stream(NamedTuple):
    tokens: Array  # [length + 3 (queries - 1)]
    answers: Array  # [queries]


@struct.dataclass
class Bindings:
    """N triples (cluster, id, value), SEP, valueless (cluster, id) pairs, QUERY and a planted key.

    That fills `length` tokens, with one PAD in front if the count is odd. More `queries` follow
    the first. Each example draws its N from those of `loads` between `least` and `most`.
    """

    length: int = struct.field(pytree_node=False, default=512)
    loads: tuple[int, ...] = struct.field(pytree_node=False, default=(2, 4, 8, 16, 32, 64, 128))
    queries: int = struct.field(pytree_node=False, default=1)
    collisions: int = struct.field(pytree_node=False, default=0)  # more values bound to each key
    next_token: bool = struct.field(pytree_node=False, default=True)  # whether that loss is added
    least: int = 1
    most: int = PLANTED_CLUSTERS * IDS
    high_overlap: float = 1.0  # the share of examples whose distractors use planted clusters
    late: float = 0.0  # the share whose bindings come after the distractors
    block: int = 1  # neighbouring keys that share a value

    vocabulary = FIRST_VALUE + VALUES

    def __post_init__(self) -> None:
        if not 0 <= self.collisions < VALUES:
            raise ValueError(f"collisions must lie between 0 and 255, not {self.collisions}")
        most = self.capacity(self.length, self.collisions)
        if not self.loads or not all(1 <= load <= most for load in self.loads):
            raise ValueError(
                f"a stream of {self.length} tokens with {self.collisions} collisions takes loads "
                f"from 1 to {most}, not {list(self.loads)}"
            )
        if self.queries < 1:
            raise ValueError(f"queries must be at least 1, not {self.queries}")

    @staticmethod
    def capacity(length: int, collisions: int) -> int:
        return min((length - 4) // (3 * (collisions + 1)), PLANTED_CLUSTERS * IDS)

    def at_load(self, N: int) -> "Bindings":
        """A copy that always draws this one of its `loads`, and shares its compilation."""
        return dataclasses.replace(self, least=N, most=N)

    def sample(self, key: Array) -> Stream:
        draws = iter(jax.random.split(key, 9))
        most, copies = max(self.loads), self.collisions + 1
        loads = jnp.array(self.loads)
        allowed = (self.least <= loads) & (loads <= self.most)
        N = jax.random.choice(next(draws), loads, p=allowed)
        clusters, ids = jnp.divmod(distinct(next(draws), most, PLANTED_CLUSTERS * IDS), IDS)
        if self.collisions:
            values = distinct(next(draws), copies, VALUES, (most,))
        else:
            values = jax.random.randint(next(draws), (most, 1), 0, VALUES)
        values = FIRST_VALUE + values[jnp.arange(most) // self.block].ravel()
        owner = jnp.arange(most * copies) // copies
        triples = jnp.stack([FIRST_CLUSTER + clusters[owner], FIRST_ID + ids[owner], values], 1)

        asked = triples[jax.random.randint(next(draws), (self.queries,), 0, N * copies)]
        questions = jnp.insert(asked[:, :2], 0, QUERY, axis=1).ravel()
        if self.collisions:
            places = jnp.where(owner < N, jax.random.uniform(next(draws), owner.shape), 2)
            triples = triples[jnp.argsort(places)]
        high = jax.random.bernoulli(next(draws), self.high_overlap)
        distractors = self._distractors(next(draws), clusters, ids, N, high)
        late = jax.random.bernoulli(next(draws), self.late)
        body = self._lay_out(triples.ravel(), 3 * N * copies, distractors, late)
        return Stream(jnp.concatenate([body, questions]), asked[:, 2])

    def _distractors(self, key: Array, clusters: Array, ids: Array, N: Array, high: Array) -> Array:
        """A planted key's cluster with another id, or else a cluster that is never planted."""
        ranges = jnp.array([N, IDS - 1, CLUSTERS - PLANTED_CLUSTERS, IDS])
        like, offset, spare, any_id = jax.random.randint(key, (self.length // 2, 4), 0, ranges).T
        cluster = jnp.where(high, clusters[like], PLANTED_CLUSTERS + spare)
        id_ = jnp.where(high, (ids[like] + 1 + offset) % IDS, any_id)
        return jnp.stack([FIRST_CLUSTER + cluster, FIRST_ID + id_], axis=1).ravel()

    def _lay_out(self, bindings: Array, bound: Array, distractors: Array, late: Array) -> Array:
        spare = self.length - 4 - bound
        place = jnp.arange(self.length - 3) - spare % 2
        separator = jnp.where(late, spare - spare % 2, bound)
        within = jnp.where(place > separator, place - separator - 1, place)
        tokens = jnp.where((place > separator) == late, bindings[within], distractors[within])
        return jnp.select([place < 0, place == separator], [PAD, SEP], tokens)

    def predict(self, model: Model, batch: Stream) -> Array:
        return model(batch.tokens, keep=None if self.next_token else 3 * self.queries - 2)[0]

    def loss(self, logits: Array, batch: Stream) -> Array:
        loss = cross_entropy(self._at_queries(logits), batch.answers).mean()
        return loss + next_token_loss(logits, batch.tokens) if self.next_token else loss

    def scores(self, logits: Array, batch: Stream) -> dict[str, Array]:
        logits = self._at_queries(logits)
        return {
            "error": 1 - correct(logits, batch.answers).mean(),
            "log_loss": cross_entropy(logits, batch.answers).mean() / np.log(2),
        }

    def _at_queries(self, logits: Array) -> Array:
        return logits[:, 2 - 3 * self.queries :: 3]

    @property
    def chance(self) -> dict[str, float]:
        return {"error": 1 - 1 / VALUES, "log_loss": float(np.log2(VALUES))}
