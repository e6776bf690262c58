"""The decay D_ij from token j to token i of a chunk.

Every decay is the exponential of a sum over exactly the gates that it spans. The usual shortcut,
a difference of cumulative sums, loses all its digits after one very negative gate.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.scan.algebra import Algebra, spread
from ssm_hybrid.scan.heads import Heads

# `PairwiseDecay` multiplies by a constant whose size is the cube of the chunk's.
_PAIRWISE_LIMIT = 128


def decay_within(heads: Heads, algebra: Algebra) -> "NoDecay":
    """The cheapest form that suits the chunk's gates."""
    if heads.log_decay is None:
        return NoDecay(algebra)
    pairwise = heads.log_decay.shape[-1] == 1 and heads.k.shape[2] <= _PAIRWISE_LIMIT
    return (PairwiseDecay if pairwise else HalvingDecay)(algebra, heads.log_decay, heads.k)


class NoDecay:
    """The interface. A chunk has a row for each factor, and `rows` says which of them `x` holds."""

    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        """D_i0 x_i, where D_i0 includes the gate of token i."""
        return x

    def until_end(self, x: jax.Array) -> jax.Array:
        """D_Cj x_j, where D_Cj leaves out the gate of token j."""
        return x

    def total(self) -> jax.Array | None:
        """D_C0, as [B, H, 1 or K, 1]."""
        return None

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray) -> jax.Array:
        """x_iᵀ D_ij k_j where `keep[i, j]`; elsewhere zero."""
        return jnp.where(keep, self.algebra.dot_rows(x, k), 0)


class _Gated(NoDecay):
    def __init__(self, algebra: Algebra, log_decay: jax.Array, k: jax.Array) -> None:
        super().__init__(algebra)
        length = log_decay.shape[2]
        self.log_decay = log_decay
        self.token = np.arange(length).repeat(k.shape[2] // length)  # Of each row.
        self.prefix = self.span(-1, self.token)
        self.prefix_by_channel = spread(self.prefix, k)

    def span(self, start: Any, end: Any) -> jax.Array:
        """exp Σ g_m over start[i] < m ≤ end[i], as [B, H, i, 1 or K]."""
        m = np.arange(self.log_decay.shape[2])[:, None]
        inside = ((start < m) & (m <= end)).astype(self.log_decay.dtype)
        if self.log_decay.shape[-1] == 1:
            sums = jnp.matmul(self.log_decay[..., 0], inside, precision="highest")[..., None]
        else:
            # A copy for each head spares XLA from moving the time axis to the front and back.
            inside = jnp.broadcast_to(inside.T, (*self.log_decay.shape[:2], *inside.T.shape))
            sums = jnp.matmul(inside, self.log_decay, precision="highest")
        return jnp.exp(sums)

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        return self.prefix_by_channel[:, :, rows] * x

    def until_end(self, x: jax.Array) -> jax.Array:
        return spread(self.span(self.token, self.token[-1]), x) * x

    def total(self) -> jax.Array:
        return self.prefix[:, :, -1, :, None]


class PairwiseDecay(_Gated):
    """For one gate a head: D_ij is a number, and multiplies the finished dot product."""

    @functools.cached_property
    def pairwise(self) -> jax.Array:
        i, j = np.meshgrid(self.token, self.token, indexing="ij")
        return self.span(j.ravel(), i.ravel())[..., 0].reshape(*self.log_decay.shape[:2], *i.shape)

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray) -> jax.Array:
        return super().scores(x, rows, k, keep) * self.pairwise[:, :, rows]


class HalvingDecay(_Gated):
    """For one gate a channel, where D_ij sits inside the dot product.

    Halve the chunk again and again. Tokens j < i are first parted by one of those cuts, and
    D_ij = (decay from j to the cut) · (decay from the cut to i). Neither factor can overflow, and
    all the cuts at one depth share a matrix product.
    """

    @functools.cached_property
    def to_cuts(self) -> list[jax.Array]:
        """For each depth, the decay between every token and the middle of its block."""
        token, depths = self.token, range(int(self.token[-1]).bit_length())
        cuts = (((token >> depth | 1) << depth) - 1 for depth in depths)
        return [self.span(np.minimum(token, cut), np.maximum(token, cut)) for cut in cuts]

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray) -> jax.Array:
        i, j = self.token[rows, None], self.token
        scores = super().scores(x, rows, k, keep & (i == j))
        for depth, to_cut in enumerate(self.to_cuts):
            parted = keep & ((i ^ j) >> depth == 1)
            scores += super().scores(x * to_cut[:, :, rows], rows, k * to_cut, parted)
        return scores
