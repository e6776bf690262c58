"""The decay D_ij from token j to token i of a chunk.

The usual way, a difference of cumulative sums, loses all its digits after one very negative gate.
Here a decay comes from a sum over just the gates that it spans, or from sums that are exact.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.scan.algebra import Algebra, spread
from ssm_hybrid.scan.backend import on_cpu
from ssm_hybrid.scan.heads import Heads, for_each_head

# `PairwiseDecay` multiplies by a constant whose size is the cube of the chunk's.
_PAIRWISE_LIMIT = 96
_LEAST_BLOCK = 16  # The smallest product that a tensor core takes.


def decay_within(heads: Heads, algebra: Algebra) -> "NoDecay":
    """The cheapest form that suits the chunk's gates."""
    if heads.log_decay is None:
        return NoDecay(heads, algebra)
    if heads.log_decay.shape[-1] > 1:
        return HalvingDecay(heads, algebra)
    small = on_cpu() and heads.k.shape[2] <= _PAIRWISE_LIMIT
    return (PairwiseDecay if small else SplitSumDecay)(heads, algebra)


class NoDecay:
    """The interface. A chunk has a row for each factor, and `rows` says which of them `x` holds."""

    def __init__(self, heads: Heads, algebra: Algebra) -> None:
        self.algebra, self.heads = algebra, heads.v.shape[1]

    def by_head(self, x: jax.Array) -> jax.Array:
        """Arguments may have a head for each key; results have one for each value."""
        return for_each_head(x, self.heads)

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        """D_i0 x_i, where D_i0 includes the gate of token i."""
        return self.by_head(x)

    def until_end(self, x: jax.Array) -> jax.Array:
        """D_Cj x_j, where D_Cj leaves out the gate of token j."""
        return self.by_head(x)

    def total(self) -> jax.Array | None:
        """D_C0, as [B, H, 1 or K, 1]."""
        return None

    def scores(
        self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray, rough: bool = False
    ) -> jax.Array:
        """x_iᵀ D_ij k_j where `keep[i, j]`; elsewhere zero."""
        algebra = self.algebra.rough if rough else self.algebra
        return self.by_head(jnp.where(keep, algebra.dot_rows(x, k), 0))


class _Gated(NoDecay):
    def __init__(self, heads: Heads, algebra: Algebra) -> None:
        super().__init__(heads, algebra)
        assert heads.log_decay is not None
        self.log_decay, k, length = heads.log_decay, heads.k, heads.q.shape[2]
        self.token = np.arange(length).repeat(k.shape[2] // length)  # Of each row.
        self.prefix = self.span(-1, self.token)
        self.prefix_by_channel = spread(self.prefix, k)

    def span(self, start: Any, end: Any) -> jax.Array:
        """exp Σ g_m over start[i] < m ≤ end[i], as [B, H, i, 1 or K]."""
        return jnp.exp(self._sums(self.log_decay, start, end))

    @staticmethod
    def _sums(gates: jax.Array, start: Any, end: Any) -> jax.Array:
        m = np.arange(gates.shape[2])[:, None]
        inside = ((start < m) & (m <= end)).astype(gates.dtype)
        if gates.shape[-1] == 1:
            return jnp.matmul(gates[..., 0], inside, precision="highest")[..., None]
        # A copy for each head spares XLA from moving the time axis to the front and back.
        inside = jnp.broadcast_to(inside.T, (*gates.shape[:2], *inside.T.shape))
        return jnp.matmul(inside, gates, precision="highest")

    @functools.cached_property
    def split_sums(self) -> list[jax.Array]:
        """Two cumulative sums, [B, H, rows, 1 or K], that can be subtracted without loss.

        Each gate is split into a coarse part, whose sums are exact, and a tiny remainder.
        """
        limits, length = np.finfo(self.log_decay.dtype), self.log_decay.shape[2]
        floor = 1.5 * math.log(limits.tiny)  # Its exponential is zero too.
        unit = 2.0 ** math.ceil(math.log2(-floor * length * limits.eps / 2))
        gates = jnp.maximum(self.log_decay, floor)
        coarse = jax.lax.stop_gradient(unit * jnp.round(gates / unit))
        return [self._sums(x, -1, self.token) for x in (coarse, gates - coarse)]

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        return self.prefix_by_channel[:, :, rows] * self.by_head(x)

    def until_end(self, x: jax.Array) -> jax.Array:
        return spread(self.span(self.token, self.token[-1]), x) * self.by_head(x)

    def total(self) -> jax.Array:
        return self.prefix[:, :, -1, :, None]


class PairwiseDecay(_Gated):
    """For one gate a head: D_ij is a number, and multiplies the finished dot product."""

    @functools.cached_property
    def pairwise(self) -> jax.Array:
        i, j = np.meshgrid(self.token, self.token, indexing="ij")
        return self.span(j.ravel(), i.ravel())[..., 0].reshape(*self.log_decay.shape[:2], *i.shape)

    def scores(
        self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray, rough: bool = False
    ) -> jax.Array:
        return super().scores(x, rows, k, keep, rough) * self.pairwise[:, :, rows]


class SplitSumDecay(PairwiseDecay):
    """The same from cumulative sums, which a kernel can subtract as it goes."""

    @functools.cached_property
    def pairwise(self) -> jax.Array:
        between = sum(x - x.mT for x in self.split_sums)
        return jnp.exp(jnp.where(self.token[:, None] > self.token, between, 0))


class HalvingDecay(_Gated):
    """For one gate a channel, where D_ij sits inside the dot product.

    Halve the chunk again and again. Tokens j < i are first parted by one of those cuts, and
    D_ij = (decay from j to the cut) · (decay from the cut to i). Neither factor can overflow, and
    all the cuts at one depth share a matrix product.
    """

    @functools.cached_property
    def to_cuts(self) -> list[jax.Array]:
        """For each depth, the decay between every token and the middle of its block."""
        token, found = self.token, []
        for depth in range(int(token[-1]).bit_length()):
            half = np.searchsorted(token, 1 << depth)  # Rows in half a block.

            def at_cuts(x: jax.Array, half: Any = half) -> jax.Array:
                x = jnp.pad(x, [(0, 0), (0, 0), (0, -len(token) % (2 * half)), (0, 0)])
                cuts = x[:, :, half - 1 :: 2 * half]
                return jnp.repeat(cuts, 2 * half, axis=2)[:, :, : len(token)]

            side = np.where(token >> depth & 1, 1, -1)[:, None]
            side[((token >> depth | 1) << depth) > token[-1]] = 0  # No token follows the cut.
            found.append(jnp.exp(side * sum(x - at_cuts(x) for x in self.split_sums)))
        return found

    def scores(
        self, x: jax.Array, rows: slice, k: jax.Array, keep: np.ndarray, rough: bool = False
    ) -> jax.Array:
        i, j, x, k = self.token[rows, None], self.token, self.by_head(x), self.by_head(k)
        scores = jnp.zeros_like(x, shape=(*x.shape[:3], len(j)))
        if (same_token := keep & (i == j)).any():
            scores = jnp.where(same_token, self._near(x, k, 1), scores)
        for depth, to_cut in enumerate(self.to_cuts):
            products = self._near(x * to_cut[:, :, rows], k * to_cut, 2 << depth)
            scores = jnp.where(keep & ((i ^ j) >> depth == 1), products, scores)
        return scores

    def _near(self, x: jax.Array, k: jax.Array, block: int) -> jax.Array:
        """x kᵀ, but right only for tokens in the same `block`."""
        tokens = self.log_decay.shape[2]
        block = max(block, _LEAST_BLOCK)
        if on_cpu() or tokens % block:
            return self.algebra.dot_rows(x, k)
        x, k = (y.reshape(*y.shape[:2], tokens // block, -1, y.shape[3]) for y in (x, k))
        return jnp.tile(jax.lax.collapse(self.algebra.dot_rows(x, k), 2, 4), tokens // block)
