"""One chunk of linear attention or the delta rule as matrix products, forward and backward.

Token j adds β_j k_j e_jᵀ to the state, where e_j is its prediction error (in linear attention,
β_j = 1 and e_j = v_j). With S the state at the chunk's start and D_ij the decay from j to i,

    e_i = v_i − Sᵀ D_i0 k_i − Σ_{j<i} (k_iᵀ D_ij k_j) β_j e_j
    o_i = Sᵀ D_i0 q_i + Σ_{j≤i} (q_iᵀ D_ij k_j) β_j e_j
    S'  = D_C0 S + Σ_j D_Cj k_j β_j e_jᵀ

The first line is a unit triangular system (Yang et al., arXiv:2406.06484).
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.algebra import Algebra, row_sums, spread
from ssm_hybrid.scan.decay import decay_within
from ssm_hybrid.scan.heads import factors_in, split_heads
from ssm_hybrid.scan.tiles import Tokens


class Terms(NamedTuple):
    """The parts of the equations that do not depend on the state; each is [B, H, rows, columns]."""

    values: jax.Array
    queries: jax.Array  # D_i0 q_i
    query_scores: jax.Array  # (q_iᵀ D_ij k_j) β_j
    write_keys: jax.Array  # D_Cj k_j β_j
    total_decay: jax.Array | None  # D_C0
    read_keys: jax.Array | None  # D_i0 k_i
    key_scores: jax.Array | None  # (k_iᵀ D_ij k_j) β_j


@dataclasses.dataclass(frozen=True)
class ChunkStep:
    """Takes a state [B, H, K, V] through one chunk of tokens: a `tiles.Step`.

    A state of shape [B, H, 0, V] stands for one that starts at zero and is not wanted afterwards.
    Every product with it is then empty, and costs nothing.
    """

    scale: float
    algebra: Algebra

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, Any]:
        dot, t = self.algebra.dot, self._terms(state, tokens)
        errors, memo = t.values, None
        if t.key_scores is not None and t.read_keys is not None:
            inverse = self.algebra.invert(t.key_scores)
            errors = dot(inverse, t.values - dot(t.read_keys, state))
            memo = inverse.mT, errors
        outputs = dot(t.queries, state) + dot(t.query_scores, errors)
        state = _decayed(state, t.total_decay) + self.algebra.dot_columns(t.write_keys, errors)
        if outputs.shape[2] == 1:
            # Reading last, when decoding, lets XLA update the state in place.
            outputs = dot(split_heads(tokens, self.scale).q, state)
        return state, outputs.swapaxes(1, 2).astype(tokens["v"].dtype), memo

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        dot, dot_rows = self.algebra.dot, self.algebra.dot_rows
        dot_columns = self.algebra.dot_columns
        t, pullback = vjp_of_inexact(lambda x: self._terms(state, x), tokens)
        d_outputs = d_outputs.swapaxes(1, 2).astype(state.dtype)

        d_values = dot_columns(t.query_scores, d_outputs) + dot(t.write_keys, d_state)
        d_start = _decayed(d_state, t.total_decay) + dot_columns(t.queries, d_outputs)
        errors, d_read_keys, d_key_scores, d_total_decay = t.values, None, None, None
        if memo is not None:
            inverse_transposed, errors = memo
            d_values = dot(inverse_transposed, d_values)
            d_predictions = -d_values
            d_start += dot_columns(t.read_keys, d_predictions)
            d_read_keys = dot_rows(d_predictions, state)
            d_key_scores = dot_rows(d_predictions, errors)
        if t.total_decay is not None:
            d_total_decay = row_sums(d_state * state)
            if t.total_decay.shape[-2] == 1:
                d_total_decay = row_sums(d_total_decay.mT)
        d_terms = Terms(
            values=d_values,
            queries=dot_rows(d_outputs, state),
            query_scores=dot_rows(d_outputs, errors),
            write_keys=dot_rows(errors, d_state),
            total_decay=d_total_decay,
            read_keys=d_read_keys,
            key_scores=d_key_scores,
        )
        return d_start, pullback(d_terms)

    def _terms(self, state: jax.Array, tokens: Tokens) -> Terms:
        q, k, v, beta, _ = heads = split_heads(tokens, self.scale)
        factors, corrects = factors_in(tokens), beta is not None
        beta_k = k if beta is None else spread(beta, k) * k
        decay = decay_within(heads, self.algebra)
        # Rows are factors. A token's query sees the state after the last of its factors.
        every, last = slice(None), slice(factors - 1, None, factors)
        causal = np.tri(k.shape[2], dtype=bool)
        terms = Terms(
            values=v,
            queries=decay.since_start(q, last),
            query_scores=decay.scores(q, last, beta_k, causal[last]),
            write_keys=decay.until_end(beta_k),
            total_decay=decay.total(),
            read_keys=decay.since_start(k, every) if corrects else None,
            key_scores=decay.scores(k, every, beta_k, ~causal.T) if corrects else None,
        )
        if state.size:
            return terms
        none_of_q, none_of_k = (jax.lax.slice_in_dim(x, 0, 0, axis=-1) for x in (q, k))
        return terms._replace(
            queries=none_of_q,
            write_keys=none_of_k,
            read_keys=none_of_k if corrects else None,
            total_decay=None,
        )


def _decayed(state: jax.Array, decay: jax.Array | None) -> jax.Array:
    return state if decay is None else decay * state
