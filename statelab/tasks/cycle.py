"""The K-cycle task: given the pairs of one cycle, name a query's h-th successor."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from statelab.tasks.base import Model

THRESHOLDS = (0.9, 0.95, 0.99)
MAX_CORRELATION = 0.6  # from 0.62, the midpoint of two entities would count as recovering both


class Episode(NamedTuple):
    keys: Array  # [K, d], unit vectors
    values: Array  # [K, d], each key's successor
    queries: Array  # [K, d]
    targets: Array  # [depths, K, d]
    weights: Array  # [depths, K], each target's share of the loss


@struct.dataclass
class KCycle:
    """K entities in d dimensions, joined in one uniformly random cycle.

    The cosine of any two entities is `correlation`, so by default they are orthonormal.
    With `exhaustive`, every entity is asked about, and scored at every depth. Otherwise K queries
    are drawn with replacement, and the loss takes one depth for each. The loss leaves out depths
    above `loss_depth`.
    """

    K: int = struct.field(pytree_node=False, default=8)
    d: int = struct.field(pytree_node=False, default=16)
    depths: tuple[int, ...] = struct.field(pytree_node=False, default=(1, 2, 3))
    exhaustive: bool = struct.field(pytree_node=False, default=False)
    loss_depth: float = np.inf
    correlation: float = struct.field(pytree_node=False, default=0.0)

    def __post_init__(self) -> None:
        if not 2 <= self.K <= self.d:
            raise ValueError(
                f"K={self.K} must lie between 2 and d={self.d}: the entities are independent"
            )
        if not 0 <= self.correlation <= MAX_CORRELATION:
            raise ValueError(
                f"correlation must lie between 0 and {MAX_CORRELATION}, not {self.correlation}"
            )

    def sample(self, key: Array) -> Episode:
        entity_key, *rest = jax.random.split(key, 4)
        return self.episode(self.entities(entity_key), *rest)

    def entities(self, key: Array) -> Array:
        frame = _orthonormalise(jax.random.normal(key, (self.K, self.d)))
        if not self.correlation:
            return frame
        # The square root of the Gram matrix scales the mean by one factor, and the rest by another.
        own, shared = np.sqrt([1 - self.correlation, 1 + (self.K - 1) * self.correlation])
        return float(own) * frame + float(shared - own) * frame.mean(axis=0)

    def episode(
        self, entities: Array, cycle_key: Array, query_key: Array, depth_key: Array
    ) -> Episode:
        # Entities are exchangeable, so i -> i+1 listed in random order is a uniform K-cycle.
        listed = jax.random.permutation(cycle_key, self.K)
        allowed = np.array(self.depths, np.float32)[:, None] <= self.loss_depth
        if self.exhaustive:
            asked, scored = listed, jnp.broadcast_to(allowed, (len(self.depths), self.K))
        else:
            asked = jax.random.randint(query_key, (self.K,), 0, self.K)
            drawn = jax.random.categorical(depth_key, jnp.log(allowed[:, 0]), shape=(self.K,))
            scored = jax.nn.one_hot(drawn, len(self.depths), axis=0)
        hops = np.array([h % self.K for h in self.depths])[:, None]
        return Episode(
            keys=entities[listed],
            values=entities[(listed + 1) % self.K],
            queries=entities[asked],
            targets=entities[(asked + hops) % self.K],
            weights=scored / scored.sum(),
        )

    def predict(self, model: Model, batch: Episode) -> Array:
        return model(batch.keys, batch.values, batch.queries, self.depths)

    def loss(self, prediction: Array, batch: Episode) -> Array:
        return jnp.sum(batch.weights * (1 - cosine(prediction, batch.targets)), (1, 2)).mean()

    def scores(self, prediction: Array, batch: Episode) -> dict[str, Array]:
        """Each metric at each depth."""
        cos = cosine(prediction, batch.targets)
        recovered = {f"recovered_frac@{bar}": (cos > bar).mean((0, 2)) for bar in THRESHOLDS}
        return {"mean_cos": cos.mean((0, 2)), **recovered}

    @property
    def chance(self) -> dict[str, float]:
        """The scores of naming one of the episode's entities at random."""
        recovered = {f"recovered_frac@{bar}": 1 / self.K for bar in THRESHOLDS}
        return {"mean_cos": (1 + (self.K - 1) * self.correlation) / self.K, **recovered}


def cosine(reads: Array, unit_targets: Array) -> Array:
    square = jnp.sum(reads**2, axis=-1)
    return jnp.sum(reads * unit_targets, axis=-1) * jax.lax.rsqrt(jnp.maximum(square, 1e-24))


def _orthonormalise(rows: Array) -> Array:
    """Gram-Schmidt, which unlike raw QR turns Gaussian rows into a Haar-distributed frame."""

    def add(index: Array, frame: Array) -> Array:
        row = rows[index]
        for _ in range(2):  # the second pass removes the first one's rounding
            row -= jnp.sum(frame * jnp.sum(frame * row, axis=1, keepdims=True), axis=0)
        return frame.at[index].set(row / jnp.linalg.norm(row))

    return jax.lax.fori_loop(0, len(rows), add, jnp.zeros_like(rows))
