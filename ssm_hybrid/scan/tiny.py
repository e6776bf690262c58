"""One chunk for heads too small to fill a CPU's matrix kernels, or for inputs that are not finite.

The tokens go one by one, with the heads on the last axis so that they share each vector
instruction.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.heads import Heads, for_each_head, split_heads
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.tiles import Tokens


@dataclasses.dataclass(frozen=True)
class TinyStep:
    """A stand-in for `ChunkStep`."""

    scale: float
    output_dtype: Any

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, None]:
        batch_and_heads, length = state.shape[:2], tokens["q"].shape[1]

        def heads_last(x: jax.Array) -> jax.Array:
            return lax.collapse(x, 0, 2).transpose(1, 2, 0)

        def heads_first(x: jax.Array) -> jax.Array:
            return x.transpose(2, 0, 1).reshape(*batch_and_heads, *x.shape[:2])

        heads = jax.tree.map(lambda x: for_each_head(x, state.shape[1]), split_heads(tokens))
        keep = None
        if "reset" in tokens:
            keep = ~blank(tokens["reset"], tokens.get("mask"), False)
            keep = for_each_head(keep[:, None, :, None], state.shape[1])
        rows = jax.tree.map(heads_last, (heads._replace(q=self.scale * heads.q), keep))
        by_token = jax.tree.map(lambda x: x.reshape(length, -1, *x.shape[1:]), rows)
        state, outputs = map(heads_first, lax.scan(_one_token, heads_last(state), by_token))
        return (
            state,
            blank(outputs.swapaxes(1, 2), tokens.get("mask")).astype(self.output_dtype),
            None,
        )

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        _, pullback = vjp_of_inexact(lambda x: self.forward(*x)[:2], (state, tokens))
        return pullback((d_state, d_outputs))


def _one_token(state: jax.Array, inputs: tuple[Heads, Any]) -> tuple[jax.Array, jax.Array]:
    """`state` is [K, V, heads], and the token's arrays are [1 or n, channels, heads]."""
    token, keep = inputs
    before = state = state if keep is None else jnp.where(keep, state, 0)
    if token.log_decay is not None:
        state = jnp.exp(token.log_decay[0, :, None]) * state
    if token.a is not None and token.b is not None:
        state = state + token.b[0, :, None] * (token.a[0, :, None] * before).sum(0)
    for i in range(len(token.k)):
        k, write = token.k[i, :, None], token.v[i]
        if token.beta is not None:
            write = token.beta[i] * (write - (k * state).sum(0))
        state = state + k * write
    return state, (token.q[0, :, None] * state).sum(0)
