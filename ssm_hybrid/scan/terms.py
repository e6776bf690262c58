"""The parts of a chunk's equations that do not depend on the state.

Row j adds w_j e_jᵀ to the state. With S the chunk's first state and D_ij the decay from j to i,

    e_i = u_i − Sᵀ D_i0 r_i − Σ_{j<i} (r_iᵀ D_ij w_j) e_j
    o_i = Sᵀ D_i0 q_i + Σ_{j≤i} (q_iᵀ D_ij w_j) e_j
    S'  = D_C0 S + Σ_j D_Cj w_j e_jᵀ

The first line is a unit triangular system (Yang et al., arXiv:2406.06484).

| Rule             | w   | r                           | u                                   |
| linear attention | k   | none                        | v                                   |
| delta            | β k | k                           | v                                   |
| DPLR             | b   | −a, before its token's gate | what a reads of this chunk's k vᵀ   |

In the DPLR rule, k vᵀ also goes straight to the outputs and the state.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.scan.algebra import Algebra, spread
from ssm_hybrid.scan.backend import on_cpu
from ssm_hybrid.scan.decay import NoDecay, decay_within
from ssm_hybrid.scan.heads import Heads

_EVERY = slice(None)


class Terms(NamedTuple):
    """Each is [B, H, rows, columns]."""

    values: jax.Array  # u_i
    queries: jax.Array  # D_i0 q_i
    query_scores: jax.Array  # q_iᵀ D_ij w_j
    write_keys: jax.Array  # D_Cj w_j
    total_decay: jax.Array | None  # D_C0
    read_keys: jax.Array | None = None  # D_i0 r_i
    key_scores: jax.Array | None = None  # r_iᵀ D_ij w_j
    direct_outputs: jax.Array | None = None
    direct_state: jax.Array | None = None


def terms_of(heads: Heads, scale: float, algebra: Algebra) -> Terms:
    decay = decay_within(heads, algebra)
    t = (_delta_terms if heads.a is None else _dplr_terms)(heads, scale, decay)
    # Scores stay in float32: the system would amplify their rounding, or that of their gradients.
    keys = {name: getattr(t, name) for name in ("values", "queries", "write_keys", "read_keys")}
    return t._replace(**algebra.stored(keys))


def _delta_terms(heads: Heads, scale: float, decay: NoDecay) -> Terms:
    q, k, v, beta, *_ = heads
    # Rows are factors. A token's query sees the state after the last of its factors.
    factors, causal = k.shape[2] // q.shape[2], np.tri(k.shape[2], dtype=bool)
    last = slice(factors - 1, None, factors)
    w = k if beta is None else spread(beta, k) * decay.by_head(k)
    weights: jax.Array | float = 1.0
    if on_cpu() and not decay.algebra.rounds and k.shape == w.shape:
        # Weighting the rows before their products is the fastest there.
        q, columns, scale = scale * q, w, 1.0
    else:
        # Weighting the products leaves keys unrounded, and lets the heads that have them share.
        columns, weights = k, 1.0 if beta is None else beta.mT
    terms = Terms(
        values=v,
        queries=scale * decay.since_start(q, last),
        query_scores=decay.scores(q, last, columns, causal[last], rough=True) * (scale * weights),
        write_keys=decay.until_end(w),
        total_decay=decay.total(),
    )
    if beta is None:
        return terms
    key_scores = decay.scores(k, _EVERY, columns, ~causal.T) * weights
    return terms._replace(read_keys=decay.since_start(k, _EVERY), key_scores=key_scores)


def _dplr_terms(heads: Heads, scale: float, decay: NoDecay) -> Terms:
    q, k, v, _, _, a, b = heads
    assert a is not None and b is not None
    dot, causal = decay.algebra.dot, np.tri(k.shape[2], dtype=bool)
    # A token's `a` reads the state that the token before it left, as that token's query does.
    early = jnp.roll(a, -1, axis=2)

    def on_time(rows: jax.Array, first: jax.Array) -> jax.Array:
        return jnp.concatenate([first[:, :, :1], rows[:, :, :-1]], axis=2)

    def a_scores(keys: jax.Array) -> jax.Array:
        scores = decay.scores(early, _EVERY, keys, causal)
        return on_time(scores, jnp.zeros_like(scores))

    return Terms(
        values=dot(a_scores(k), v),
        queries=scale * decay.since_start(q, _EVERY),
        query_scores=scale * decay.scores(q, _EVERY, b, causal),
        write_keys=decay.until_end(b),
        total_decay=decay.total(),
        read_keys=-on_time(decay.since_start(early, _EVERY), decay.by_head(a)),
        key_scores=-a_scores(b),
        direct_outputs=dot(scale * decay.scores(q, _EVERY, k, causal), v),
        direct_state=decay.algebra.dot_columns(decay.until_end(k), v),
    )
