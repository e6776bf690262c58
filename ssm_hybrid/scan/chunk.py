"""One chunk of linear attention or the delta rule, as matrix products.

Write u_i for what token i adds to the state along its key, and D_ij for the decay between tokens
j and i. From the state S at the start of the chunk,

    u_i = β_i (v_i − Sᵀ D_i0 k_i − Σ_{j<i} (k_iᵀ D_ij k_j) u_j)     (linear attention: u_i = v_i)
    o_i = Sᵀ D_i0 q_i + Σ_{j≤i} (q_iᵀ D_ij k_j) u_j
    S'  = D_C0 S + Σ_j D_Cj k_j u_jᵀ

The first line is a unit triangular system (Yang et al., arXiv:2406.06484).
"""

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.scan.algebra import Algebra
from ssm_hybrid.scan.decay import decay_within, log_decay_of
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.tiles import Tokens


def advance(
    state: jax.Array,
    tokens: Tokens,
    inverse: jax.Array | None = None,
    *,
    scale: float,
    algebra: Algebra,
) -> tuple[jax.Array, jax.Array, jax.Array | None]:
    """Takes `state` [B, H, K, V] through a chunk of C tokens with n factors each.

    `tokens` holds q [B, C, G, K], k [B, C, n, G, K] and v [B, C, n, H, V], and optionally beta
    [B, C, n, H], log_decay [B, C, H, 1 or K], mask and reset [B, C]. Returns the new state, the
    outputs [B, C, H, V], and the system's inverse, which a second call can be spared.
    """
    heads, (length, factors) = state.shape[1], tokens["k"].shape[1:3]

    def by_head(x: jax.Array) -> jax.Array:
        x = blank(x, tokens.get("mask")).astype(state.dtype)
        x = x.reshape(len(x), -1, *x.shape[-2:]).swapaxes(1, 2)
        return jnp.repeat(x, heads // x.shape[1], axis=1)

    q, k, v = (by_head(tokens[name]) for name in "qkv")
    log_decay = log_decay_of(tokens, state.dtype)
    decay = decay_within(None if log_decay is None else by_head(log_decay), factors, algebra)
    # Rows are factors. A token's query sees the state after the last of its factors.
    every, last = slice(None), slice(factors - 1, None, factors)
    causal = np.tri(length * factors, dtype=bool)

    writes = v
    if "beta" in tokens:
        beta = by_head(tokens["beta"][..., None])
        overlap = algebra.scale_rows(beta, decay.scores(k, every, k, ~causal.T))
        error = algebra.scale_rows(beta, v - algebra.dot(decay.since_start(k, every), state))
        if inverse is None:
            inverse = algebra.invert(overlap)
        writes = algebra.solve(overlap, inverse, error)

    outputs = algebra.dot(decay.since_start(q, last), state)
    outputs += algebra.dot(decay.scores(q, last, k, causal[last]), writes)
    state = decay.across(state) + algebra.dot(decay.until_end(k).mT, writes)
    return state, (scale * outputs).swapaxes(1, 2).astype(tokens["v"].dtype), inverse
