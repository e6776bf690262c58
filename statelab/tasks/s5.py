"""The S5 word problem: after each permutation, name the product of all so far."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from statelab.tasks.base import Model
from statelab.tasks.permutations import ORDER, SWAPS, running_products
from statelab.tasks.tokens import correct, cross_entropy

STREAMS = ("swap", "general")


class Word(NamedTuple):
    tokens: Array  # [T]
    products: Array  # [T]


@struct.dataclass
class S5:
    """`T` tokens, each one of the 10 swaps or, in the `general` stream, of all 120 permutations.

    For curricula, the loss covers only the first `scored` positions, and a general token is a swap
    instead with probability `swap_share`.
    """

    T: int = struct.field(pytree_node=False, default=40)
    stream: str = struct.field(pytree_node=False, default="swap")
    smoothing: float = 0.0  # of the labels
    scored: float = np.inf
    swap_share: float = 0.0

    vocabulary = ORDER

    def __post_init__(self) -> None:
        if self.stream not in STREAMS:
            raise ValueError(f"the stream must be one of {', '.join(STREAMS)}, not {self.stream!r}")
        if self.T < 1:
            raise ValueError(f"T must be at least 1, not {self.T}")

    def sample(self, key: Array) -> Word:
        swap_key, general_key, choice_key = jax.random.split(key, 3)
        tokens = jax.random.choice(swap_key, np.int32(SWAPS), (self.T,))
        if self.stream == "general":
            general = jax.random.randint(general_key, (self.T,), 0, ORDER)
            easy = jax.random.bernoulli(choice_key, self.swap_share, (self.T,))
            tokens = jnp.where(easy, tokens, general)
        return Word(tokens, running_products(tokens))

    def predict(self, model: Model, batch: Word) -> Array:
        return model(batch.tokens)[0]

    def loss(self, logits: Array, batch: Word) -> Array:
        losses = cross_entropy(logits, batch.products, self.smoothing)
        return losses.mean(where=jnp.arange(self.T) < self.scored)

    def scores(self, logits: Array, batch: Word) -> dict[str, Array]:
        """The accuracy at each position."""
        return {"accuracy": correct(logits, batch.products).mean(axis=0)}

    @property
    def chance(self) -> dict[str, float]:
        """The position gives away the parity of a product of swaps."""
        return {"accuracy": (2 if self.stream == "swap" else 1) / ORDER}
