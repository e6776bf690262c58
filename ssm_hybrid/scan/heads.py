"""A chunk's tokens, masked and rearranged so that each head has its own matrices."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.tiles import Tokens

# Its exponential is exactly zero even in float64, but unlike -inf it can be multiplied by zero.
_FORGET = -1e4


class Heads(NamedTuple):
    """C tokens of n factors each, in at least float32. A masked token is all zeros."""

    q: jax.Array  # [B, G, C, K]
    k: jax.Array  # [B, G, C·n, K]
    v: jax.Array  # [B, H, C·n, V]
    beta: jax.Array | None  # [B, H, C·n, 1], in the delta rule
    log_decay: jax.Array | None  # [B, H, C, 1 or K], with the resets folded in
    a: jax.Array | None  # [B, G, C, K], in the DPLR rule
    b: jax.Array | None


def split_heads(tokens: Tokens) -> Heads:
    """`tokens` are as the public functions take them, with `reset` [B, C] for `segment_ids`."""

    def by_head(x: jax.Array) -> jax.Array:
        x = blank(x, tokens.get("mask")).astype(state_dtype(tokens))
        return (x if x.ndim == 4 else jax.lax.collapse(x, 1, 3)).swapaxes(1, 2)

    log_decay, a = tokens.get("log_decay"), tokens.get("a")
    if log_decay is not None and log_decay.ndim == 3:
        log_decay = log_decay[..., None]
    if "reset" in tokens:
        if log_decay is None:
            log_decay = jnp.zeros_like(tokens["q"][:, :, :1, :1])
        log_decay = blank(log_decay, ~tokens["reset"], -jnp.inf)
        a = None if a is None else blank(a, ~tokens["reset"])  # it reads before the gate acts
    if log_decay is not None:
        log_decay = jnp.maximum(for_each_head(by_head(log_decay), tokens["v"].shape[-2]), _FORGET)
    beta = tokens["beta"][..., None] if "beta" in tokens else None
    heads = Heads(tokens["q"], tokens["k"], tokens["v"], beta, None, a, tokens.get("b"))
    return jax.tree.map(by_head, heads)._replace(log_decay=log_decay)


def for_each_head(x: jax.Array, heads: int) -> jax.Array:
    """[B, G, ...] → [B, H, ...]."""
    return x if x.shape[1] == heads else jnp.repeat(x, heads // x.shape[1], axis=1)


def factors_in(tokens: Tokens) -> int:
    """n, the number of rank-one updates that each token makes."""
    return tokens["k"].shape[2] if tokens["k"].ndim == 5 else 1


def state_dtype(tokens: Tokens) -> Any:
    return jnp.promote_types(tokens["v"].dtype, jnp.float32)
