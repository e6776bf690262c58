"""A bank of operators, one for each relation, written by one encoder from tagged pairs."""

import einops
import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ncr.arms import Arm, Depths


class Bank(nn.Module):
    """keys, values [B, N, d], tags [B, N] and queries [B, R, Q, d] -> reads [B, R, depths, Q, d].

    The arm's encoder sees all N pairs as one set, each with its relation as a one-hot code. A
    query's relation, which is its place along R, picks the operator that the arm then reads.
    The arm must write with the encoder, as `NCR` and `FWM` do.
    """

    arm: Arm
    relations: int = 3

    def __call__(
        self, keys: Array, values: Array, tags: Array, queries: Array, depths: Depths
    ) -> Array:
        return self.read(self.write(keys, values, tags), queries, depths)

    def write(self, keys: Array, values: Array, tags: Array) -> Array:
        """The operators, [B, R, d, d]."""
        d = self.arm.d
        tokens = jnp.concatenate([keys, values, nn.one_hot(tags, self.relations)], axis=-1)
        rows = self.arm.writer(tokens, (self.relations * d, d))
        return rows.reshape(-1, self.relations, d, d)

    def read(self, operators: Array, queries: Array, depths: Depths) -> Array:
        state, asked = (einops.rearrange(x, "b r i j -> (b r) i j") for x in (operators, queries))
        reads = self.arm.read(state, asked, depths)
        return einops.rearrange(reads, "(b r) h q d -> b r h q d", r=self.relations)
