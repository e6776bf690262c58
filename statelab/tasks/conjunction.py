"""The conjunction: follow a run of swaps to an address, then recall the value bound to it."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from statelab.tasks.base import Model
from statelab.tasks.permutations import ORDER, SWAPS, running_products
from statelab.tasks.tokens import (
    PAD,
    QUERY,
    SEP,
    VALUES,
    correct,
    cross_entropy,
    next_token_loss,
)

FIRST_ADDRESS = QUERY + 1
FIRST_SWAP = FIRST_ADDRESS + ORDER
FIRST_VALUE = FIRST_SWAP + len(SWAPS)


class Example(NamedTuple):
    tokens: Array  # [length]
    # After each swap, the value at the product so far, or its address if nothing is bound there.
    running: Array  # [T]; PAD before the first swap of an example with fewer than T
    answer: Array


@struct.dataclass
class Conjunction:
    """N pairs (address, value), SEP, T swaps and QUERY. The swaps' product is one of the addresses.

    Each example draws N from `loads`, and T from `least_T` up, if that is not 0. PAD tokens come
    first where that leaves room, or up to `padded_to`.
    """

    T: int = struct.field(pytree_node=False, default=40)
    loads: tuple[int, ...] = struct.field(pytree_node=False, default=(16,))
    least_T: int = struct.field(pytree_node=False, default=0)
    padded_to: int = struct.field(pytree_node=False, default=0)
    next_token: bool = struct.field(pytree_node=False, default=False)  # whether that loss is added
    answer_weight: float = 4.0
    smoothing: float = 0.0  # of the labels
    # For curricula: how many of the first running answers count, and how strongly the addresses
    # on the way are bound before others, from 0 to 1.
    scored: float = np.inf
    visited: float = 0.0

    vocabulary = FIRST_VALUE + VALUES

    def __post_init__(self) -> None:
        if not self.loads or not all(1 <= load <= ORDER for load in self.loads):
            raise ValueError(f"loads must lie between 1 and {ORDER}, not {list(self.loads)}")
        if not 1 <= (self.least_T or self.T) <= self.T:
            raise ValueError(
                f"T={self.T} must be positive, and no less than least_T={self.least_T}"
            )

    def sample(self, key: Array) -> Example:
        draws, most = iter(jax.random.split(key, 6)), max(self.loads)
        N = jax.random.choice(next(draws), jnp.array(self.loads))
        T = jax.random.randint(next(draws), (), self.least_T or self.T, self.T + 1)
        swaps = jax.random.randint(next(draws), (self.T,), 0, len(SWAPS))
        active = jnp.arange(self.T) >= self.T - T
        products = running_products(jnp.where(active, jnp.asarray(SWAPS)[swaps], 0))

        rank = jax.random.uniform(next(draws), (ORDER,))
        rank += self.visited * (products[:, None] == jnp.arange(ORDER)).any(axis=0)
        addresses = jax.lax.top_k(rank.at[products[-1]].set(jnp.inf), most)[1]
        # Rolling the first N by a random amount hides the answer's place among them.
        addresses = addresses[(jnp.arange(most) + jax.random.randint(next(draws), (), 0, N)) % N]
        values = FIRST_VALUE + jax.random.randint(next(draws), (most,), 0, VALUES)
        bound = (products[:, None] == addresses) & (jnp.arange(most) < N)
        running = jnp.where(bound.any(axis=1), bound @ values, FIRST_ADDRESS + products)

        length = max(self.padded_to, 2 * most + self.T + 2)
        place = jnp.arange(length) - (length - 2 * N - T - 2)
        pairs = jnp.stack([FIRST_ADDRESS + addresses, values], axis=1).ravel()
        ending = jnp.pad(jnp.append(FIRST_SWAP + swaps, QUERY), (length - self.T - 1, 0))
        parts = [place < 0, place < 2 * N, place == 2 * N]
        tokens = jnp.select(parts, [PAD, pairs[place], SEP], ending)
        return Example(tokens, jnp.where(active, running, PAD), running[-1])

    def predict(self, model: Model, batch: Example) -> Array:
        return model(batch.tokens, keep=None if self.next_token else self.T + 1)[0]

    def loss(self, logits: Array, batch: Example) -> Array:
        labels = jnp.column_stack([batch.running, batch.answer])
        losses = cross_entropy(logits[:, -self.T - 1 :], labels, self.smoothing)
        active = batch.running != PAD
        running = losses[:, :-1].mean(axis=1, where=active & (active.cumsum(1) <= self.scored))
        loss = jnp.mean(running + self.answer_weight * losses[:, -1])
        return loss + next_token_loss(logits, batch.tokens) if self.next_token else loss

    def scores(self, logits: Array, batch: Example) -> dict[str, Array]:
        running = correct(logits[:, -self.T - 1 : -1], batch.running)
        return {
            "accuracy": correct(logits[:, -1], batch.answer).mean(),
            "running_accuracy": running.mean(axis=1, where=batch.running != PAD).mean(),
        }

    @property
    def chance(self) -> dict[str, float]:
        """Naming one of the stream's values at random, and any address at each swap."""
        return {"accuracy": float(np.mean(1 / np.array(self.loads))), "running_accuracy": 1 / ORDER}
