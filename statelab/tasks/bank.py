"""The operator bank: several cycles over one set of entities, their pairs tagged by relation."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from statelab.tasks.base import Model
from statelab.tasks.cycle import Episode, KCycle


class Relations(NamedTuple):
    keys: Array  # [R·K, d], in random order
    values: Array  # [R·K, d]
    tags: Array  # [R·K], each pair's relation
    cycles: Episode  # each relation's queries and targets, along a leading axis of R


@struct.dataclass
class CycleBank:
    """Each of the `relations` is an independent draw of `cycle` over the same entities."""

    cycle: KCycle = KCycle()
    relations: int = struct.field(pytree_node=False, default=3)

    def __post_init__(self) -> None:
        if not 2 <= self.relations <= 64:
            raise ValueError(f"a bank takes 2 to 64 relations, not {self.relations}")

    def sample(self, key: Array) -> Relations:
        entity_key, order_key, cycles_key = jax.random.split(key, 3)
        entities, K = self.cycle.entities(entity_key), self.cycle.K

        def relation(keys: Array) -> Episode:
            return self.cycle.episode(jax.random.permutation(keys[0], entities), *keys[1:])

        cycles = jax.vmap(relation)(jax.random.split(cycles_key, (self.relations, 4)))
        order = jax.random.permutation(order_key, self.relations * K)
        keys, values = (lax.collapse(x, 0, 2)[order] for x in (cycles.keys, cycles.values))
        return Relations(keys, values, order // K, cycles)

    def predict(self, model: Model, batch: Relations) -> Array:
        return model(batch.keys, batch.values, batch.tags, batch.cycles.queries, self.cycle.depths)

    def loss(self, reads: Array, batch: Relations) -> Array:
        return jax.vmap(self.cycle.loss, in_axes=1)(reads, batch.cycles).mean()

    def scores(self, reads: Array, batch: Relations) -> dict[str, Array]:
        """Each metric for each relation and depth."""
        return jax.vmap(self.cycle.scores, in_axes=1)(reads, batch.cycles)

    @property
    def chance(self) -> dict[str, float]:
        return self.cycle.chance


def follow(cycles: Episode, starts: Array, hops: int) -> Array:
    """The entities that lie `hops` further along each cycle than the `starts`, [..., Q, d]."""
    for _ in range(hops % cycles.keys.shape[-2]):
        nearest = jnp.argmax(starts @ cycles.keys.mT, axis=-1)
        starts = jnp.take_along_axis(cycles.values, nearest[..., None], axis=-2)
    return starts
