"""Many chunks at once, as an accelerator wants them. Only the state goes chunk by chunk.

Where a batch has too few heads to fill the device, each sequence is cut into pieces that run side
by side. Each piece is first condensed to an affine map of its state, and those are joined by an
associative scan.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.chunk import ChunkStep
from ssm_hybrid.scan.states import Maps, associative_states
from ssm_hybrid.scan.terms import Terms
from ssm_hybrid.scan.tiles import Tokens

Sweep = Callable[[jax.Array], tuple[jax.Array, Any]]
# Neighbouring chunks then share the kernels that slice their terms and stack their states.
_UNROLL = 4


@dataclasses.dataclass(frozen=True)
class ManyChunks:
    """A `tiles.Step`. Within it, arrays are [chunks of a piece, B · pieces, ...]."""

    step: ChunkStep
    pieces: int
    chunk: int

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, Any]:
        step, (batch, length) = self.step, tokens["q"].shape[:2]
        t = self._terms(state, tokens)
        inverse = jax.vmap(step.inverse)(t)

        def visit(state: jax.Array, chunk: Any) -> Any:
            after, errors = step.advance(state, *chunk)
            return after, (step.algebra.stored(state), errors)

        def sweep(t: Terms, state: jax.Array) -> Any:
            return lax.scan(visit, state, (t, inverse), unroll=_UNROLL)

        gains = _gains(sweep, state, t) if self.pieces > 1 else None
        last, (states, errors) = self._through_pieces(functools.partial(sweep, t), gains, state)
        outputs = jax.vmap(step.read, out_axes=1)(states, t, errors)
        outputs = lax.collapse(outputs.reshape(batch, self.pieces, *outputs.shape[1:]), 1, 4)
        return last, outputs[:, :length], (states, errors, inverse, gains)

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        step, (states, errors, inverse, gains) = self.step, memo
        # Without the barrier, XLA would keep the forward pass's terms, and not make them again.
        tokens, d_outputs, states = lax.optimization_barrier((tokens, d_outputs, states))
        t, pullback = vjp_of_inexact(functools.partial(self._terms, state), tokens)
        d_outputs = jax.vmap(step.by_head, (1, 0))(self._cut(d_outputs), t)
        unread = step.algebra.stored(jax.vmap(step.unread)(t, d_outputs))

        def visit(d_state: jax.Array, chunk: Any) -> Any:
            t, unread, inverse = chunk
            transposed = None if inverse is None else inverse.mT
            d_start, d_values = step.retreat(d_state, t, unread, transposed)
            return d_start, (step.algebra.stored(d_state), d_values)

        def sweep(d_state: jax.Array) -> Any:
            return lax.scan(visit, d_state, (t, unread, inverse), reverse=True, unroll=_UNROLL)

        if gains is not None and gains.shape[-1] > 1:
            gains = gains.mT
        d_start, (d_states, d_values) = self._through_pieces(sweep, gains, d_state, reverse=True)
        d_terms = jax.vmap(step.gradients)(states, t, errors, d_states, d_values, d_outputs)
        return d_start, pullback(d_terms)

    def _cut(self, x: jax.Array) -> jax.Array:
        """[B, T, ...] → [B · pieces, chunks, chunk, ...]. Tokens of zeros leave the state alone."""
        batch, length, *rest = x.shape
        sizes = self.pieces, math.ceil(length / (self.pieces * self.chunk)), self.chunk
        x = jnp.pad(x, [(0, 0), (0, math.prod(sizes) - length)] + [(0, 0)] * len(rest))
        return lax.collapse(x.reshape(batch, *sizes, *rest), 0, 2)

    def _terms(self, state: jax.Array, tokens: Tokens) -> Terms:
        of_chunk = functools.partial(self.step.terms, state)
        return jax.vmap(of_chunk, 1)(jax.tree.map(self._cut, tokens))

    def _through_pieces(
        self, sweep: Sweep, gains: jax.Array | None, state: jax.Array, reverse: bool = False
    ) -> tuple[jax.Array, Any]:
        """`sweep` takes each piece's state through its chunks. This finds those states first."""
        if gains is None:
            return sweep(state)

        def in_order(x: jax.Array) -> jax.Array:
            return jnp.flip(x, 1) if reverse else x

        offsets, _ = sweep(jnp.zeros_like(state, shape=(len(gains), *state.shape[1:])))
        maps = Maps(*(in_order(x.reshape(len(state), -1, *x.shape[1:])) for x in (gains, offsets)))
        ends, last = associative_states(self.step.algebra.apply, maps, state)
        starts = in_order(jnp.concatenate([state[:, None], ends[:, :-1]], axis=1))
        return last, sweep(lax.collapse(starts, 0, 2))[1]


def _gains(sweep: Callable[..., Any], state: jax.Array, t: Terms) -> jax.Array:
    """What each piece multiplies its state by: [K, K], or a diagonal [K, 1]."""
    rows, (_, heads, size, _) = t.values.shape[1], state.shape
    ones = jnp.ones_like(state, shape=(rows, heads, size, 1))
    if t.read_keys is None:
        return ones if t.total_decay is None else ones * t.total_decay.prod(0)
    unforced = t._replace(values=jnp.zeros_like(t.read_keys), direct_state=None)
    return sweep(unforced, ones * jnp.eye(size, dtype=state.dtype))[0]
