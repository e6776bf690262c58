"""Bindings to recall from a stream too long to hold, drawn a stretch at a time."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from statelab.tasks.permutations import ORDER
from statelab.tasks.tokens import VALUES

KEY_BITS = 24


class Records(NamedTuple):
    keys: Array
    addresses: Array  # elements of S5
    values: Array


@dataclasses.dataclass(frozen=True)
class LongStream:
    """Some keys are bound at all 120 addresses; then instructions and distractors alternate.

    A query names a key, and asks for its value at the product of all the instructions. Each record
    and each instruction is one token.
    """

    keys: int = 8

    def __post_init__(self) -> None:
        if not 1 <= self.keys <= 1024:
            raise ValueError(f"the planted keys must number between 1 and 1024, not {self.keys}")

    @functools.partial(jax.jit, static_argnums=0)
    def plant(self, key: Array) -> Records:
        """Sorted by key, then address. Planted keys all have an even number of set bits."""
        names_key, values_key = jax.random.split(key)
        # A stretch of the key space for each keeps them distinct.
        stretch = 2 ** (KEY_BITS - 1) // self.keys
        halves = stretch * jnp.arange(self.keys) + jax.random.randint(
            names_key, (self.keys,), 0, stretch
        )
        names = 2 * halves + jnp.bitwise_count(halves) % 2
        values = jax.random.randint(values_key, (self.keys * ORDER,), 0, VALUES)
        return Records(jnp.repeat(names, ORDER), jnp.tile(jnp.arange(ORDER), self.keys), values)

    @functools.partial(jax.jit, static_argnums=(0, 3))
    def noise(self, key: Array, planted: Records, pairs: int) -> tuple[Array, Records]:
        """Instructions, and as many distractors, whose keys are one bit from a planted key."""
        ranges = jnp.array([[ORDER], [len(planted.keys)], [KEY_BITS], [ORDER], [VALUES]])
        instructions, like, bit, addresses, values = jax.random.randint(key, (5, pairs), 0, ranges)
        return instructions, Records(planted.keys[like] ^ (1 << bit), addresses, values)
