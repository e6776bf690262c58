"""One chunk for heads too small to fill a CPU's matrix kernels.

The tokens go one by one, with the heads on the last axis so that they share each vector
instruction.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.heads import Heads, split_heads
from ssm_hybrid.scan.tiles import Tokens


@dataclasses.dataclass(frozen=True)
class TinyStep:
    """A stand-in for `ChunkStep`."""

    scale: float

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, None]:
        batch_and_heads, length = state.shape[:2], tokens["q"].shape[1]

        def heads_last(x: jax.Array) -> jax.Array:
            return lax.collapse(x, 0, 2).transpose(1, 2, 0)

        def heads_first(x: jax.Array) -> jax.Array:
            return x.transpose(2, 0, 1).reshape(*batch_and_heads, *x.shape[:2])

        rows = jax.tree.map(heads_last, split_heads(tokens, self.scale))
        by_token = jax.tree.map(lambda x: x.reshape(length, -1, *x.shape[1:]), rows)
        state, outputs = map(heads_first, lax.scan(_one_token, heads_last(state), by_token))
        return state, outputs.swapaxes(1, 2).astype(tokens["v"].dtype), None

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        _, pullback = vjp_of_inexact(lambda x: self.forward(*x)[:2], (state, tokens))
        return pullback((d_state, d_outputs))


def _one_token(state: jax.Array, token: Heads) -> tuple[jax.Array, jax.Array]:
    """`state` is [K, V, heads], and the token's arrays are [1 or n, channels, heads]."""
    if token.log_decay is not None:
        state = jnp.exp(token.log_decay[0, :, None]) * state
    for i in range(len(token.k)):
        k, write = token.k[i, :, None], token.v[i]
        if token.beta is not None:
            write = token.beta[i] * (write - (k * state).sum(0))
        state = state + k * write
    return state, (token.q[0, :, None] * state).sum(0)
