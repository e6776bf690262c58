"""Decay between the tokens of a chunk.

Every decay is the exponential of a sum over exactly the gates that it spans. The usual shortcut,
a difference of cumulative sums, loses all its digits after one very negative gate.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.scan.algebra import Algebra, sibling_blocks
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.tiles import Tokens

# Its exponential is exactly zero even in float64, but unlike -inf it can be multiplied by zero.
_FORGET = -1e4


def log_decay_of(tokens: Tokens, dtype: Any) -> jax.Array | None:
    """The gates [B, T, H, 1 or K] with masks and resets folded in, or None if nothing decays."""
    log_decay = tokens.get("log_decay")
    if "reset" in tokens:
        if log_decay is None:
            log_decay = jnp.zeros_like(tokens["v"][:, :, 0, :, :1])
        log_decay = blank(log_decay, ~tokens["reset"], -jnp.inf)
    if log_decay is None:
        return None
    return jnp.maximum(blank(log_decay, tokens.get("mask")).astype(dtype), _FORGET)


def decay_within(log_decay: jax.Array | None, factors: int, algebra: Algebra) -> "NoDecay":
    """The cheapest form for gates [B, H, C, 1 or K]."""
    if log_decay is None:
        return NoDecay(algebra)
    kind = ScalarDecay if log_decay.shape[-1] == 1 else ChannelDecay
    return kind(algebra, log_decay, np.arange(log_decay.shape[2]).repeat(factors))


class NoDecay:
    """The interface. Arrays are [B, H, rows, K], and `rows` picks which of the chunk's they are."""

    def __init__(self, algebra: Algebra) -> None:
        self.algebra = algebra

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        """Each row times the decay from the chunk's start up to and including its own token."""
        return x

    def until_end(self, x: jax.Array) -> jax.Array:
        """Each row times the decay after its own token."""
        return x

    def across(self, state: jax.Array) -> jax.Array:
        """The state times the decay of the whole chunk."""
        return state

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, causal: np.ndarray) -> jax.Array:
        """x_iᵀ D_ij k_j where `causal[i, j]`, and zero elsewhere."""
        return jnp.where(causal, self.algebra.dot(x, k.mT), 0)


class _Gated(NoDecay):
    def __init__(self, algebra: Algebra, log_decay: jax.Array, token_of_row: np.ndarray) -> None:
        super().__init__(algebra)
        self.log_decay, self.token = log_decay, token_of_row
        self.prefix = self.span(-1, self.token)

    def span(self, after: Any, upto: Any) -> jax.Array:
        """exp Σ log_decay[m] over after[i] < m ≤ upto[i], as [B, H, i, 1 or K]."""
        m = np.arange(self.log_decay.shape[2])[:, None]
        inside = ((after < m) & (m <= upto)).astype(self.log_decay.dtype)
        return jnp.exp(jnp.einsum("bhmk,mi->bhik", self.log_decay, inside, precision="highest"))

    def since_start(self, x: jax.Array, rows: slice) -> jax.Array:
        return self.algebra.scale_rows(self.prefix[:, :, rows], x)

    def until_end(self, x: jax.Array) -> jax.Array:
        return self.algebra.scale_rows(self.span(self.token, self.token[-1]), x)

    def across(self, state: jax.Array) -> jax.Array:
        total = jnp.broadcast_to(self.prefix[:, :, -1, :, None], (*state.shape[:-1], 1))
        return self.algebra.scale_rows(total, state)


class ScalarDecay(_Gated):
    """One gate a head: D_ij is a number, and multiplies the finished dot product."""

    @functools.cached_property
    def pairwise(self) -> jax.Array:
        i, j = np.meshgrid(self.token, self.token, indexing="ij")
        return self.span(j.ravel(), i.ravel()).reshape(*self.log_decay.shape[:2], *i.shape)

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, causal: np.ndarray) -> jax.Array:
        return super().scores(x, rows, k, causal) * self.pairwise[:, :, rows]


class ChannelDecay(_Gated):
    """One gate a channel: D_ij sits inside the dot product.

    Halve the chunk again and again. Tokens j < i are parted by exactly one of those cuts, and
    D_ij = (decay from j to the cut) · (decay from the cut to i). Neither factor can overflow, and
    all the cuts of one size share a matrix product.
    """

    def scores(self, x: jax.Array, rows: slice, k: jax.Array, causal: np.ndarray) -> jax.Array:
        token = self.token
        same_token = causal & (token[rows, None] == token)
        scores = (
            super().scores(x, rows, k, same_token) if same_token.any() else jnp.zeros((), x.dtype)
        )
        for size, parted in sibling_blocks(token):
            cut = token // (2 * size) * (2 * size) + size - 1
            to_cut = self.span(np.minimum(token, cut), np.maximum(token, cut))
            scores += super().scores(x * to_cut[:, :, rows], rows, k * to_cut, parted[rows])
        return jnp.broadcast_to(scores, (*x.shape[:-1], len(token)))
