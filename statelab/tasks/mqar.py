"""Multi-query associative recall, as defined by Arora et al., "Zoology", arXiv:2312.04927."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array, lax

from statelab.tasks.base import Model
from statelab.tasks.tokens import correct, cross_entropy, distinct

POWER = 0.01  # slot s is drawn with weight s^(POWER − 1), so most gaps are short


class Queries(NamedTuple):
    """Each array but `tokens` has a place for every pair of the greatest load."""

    tokens: Array  # [T]
    positions: Array  # at which each key is asked
    values: Array
    asked: Array  # whether this example has the pair


@struct.dataclass
class MQAR:
    """Pairs of key and value open the stream. Each key then comes once more, among random tokens.

    An example's number of pairs is drawn from `loads`, up to `most`.
    """

    vocabulary: int = struct.field(pytree_node=False, default=256)
    T: int = struct.field(pytree_node=False, default=64)
    loads: tuple[int, ...] = struct.field(pytree_node=False, default=(4,))
    most: float = np.inf
    noise: float = 1.0  # the share of examples whose other tokens are random, and not 0

    def __post_init__(self) -> None:
        if self.T % 2 or min(self.loads) < 1 or not 4 * max(self.loads) <= self.T < self.vocabulary:
            raise ValueError(
                "MQAR needs an even length, at least four times the pairs and below the vocabulary;"
                f" here they are {self.T}, {max(self.loads)} and {self.vocabulary}"
            )

    def sample(self, key: Array) -> Queries:
        keys, half, room = jax.random.split(key, 6), self.vocabulary // 2, max(self.loads)
        n = jnp.minimum(jax.random.choice(keys[0], np.array(self.loads)), self.most).astype(int)
        names = 1 + distinct(keys[1], room, half - 1)
        values = half + distinct(keys[2], room, self.vocabulary - half)
        slots, asked = jnp.arange(self.T // 2), jnp.arange(room) < n
        # The largest of these are a weighted draw without replacement, in its order.
        scores = jax.random.gumbel(keys[3], slots.shape) + (POWER - 1) * jnp.log1p(slots)
        positions = 2 * (
            n + lax.top_k(jnp.where(slots < self.T // 2 - n, scores, -np.inf), room)[1]
        )
        tokens = jax.random.randint(keys[4], (self.T,), 0, self.vocabulary)
        tokens *= jax.random.bernoulli(keys[5], self.noise)
        first = 2 * jnp.arange(room)
        places = jnp.where(asked, jnp.stack([first, first + 1, positions]), self.T)
        tokens = tokens.at[places].set(jnp.stack([names, values, names]), mode="drop")
        return Queries(tokens, jnp.where(asked, positions, 0), values, asked)

    def predict(self, model: Model, batch: Queries) -> Array:
        """A `Backbone`'s logits, at the asking positions alone."""
        hidden, head = model(batch.tokens, method="factors")
        asking = jnp.take_along_axis(hidden, batch.positions[..., None], axis=1)
        return (asking @ head).astype(jnp.float32)

    def loss(self, logits: Array, batch: Queries) -> Array:
        return cross_entropy(logits, batch.values).mean(axis=1, where=batch.asked).mean()

    def scores(self, logits: Array, batch: Queries) -> dict[str, Array]:
        return {"accuracy": correct(logits, batch.values).mean(axis=1, where=batch.asked).mean()}

    @property
    def chance(self) -> dict[str, float]:
        return {"accuracy": 1 / (self.vocabulary - self.vocabulary // 2)}
