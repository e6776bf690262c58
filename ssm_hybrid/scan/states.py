"""Two ways to find the state after each of the maps s → apply(gain, s) + offset along axis 1."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import with_backward

# Bilinear, and also composes two gains.
Apply = Callable[[jax.Array, jax.Array], jax.Array]
# Up to this many numbers a step, XLA compiles a whole CPU loop to one kernel, if its body is short.
_NARROW = 16


def associative_states(
    apply: Apply, gains: jax.Array, offsets: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Every state and the last, in O(log T) dependent steps."""

    def compose(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return apply(second[0], first[0]), apply(second[0], first[1]) + second[1]

    offsets = offsets.at[:, 0].add(apply(gains[:, 0], state))
    states = lax.associative_scan(compose, (gains, offsets), axis=1)[1]
    return states, lax.index_in_dim(states, -1, axis=1, keepdims=False)


def sequential_states(
    apply: Apply, gains: jax.Array, offsets: jax.Array, state: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Every state and the last, by a loop whose backward pass needs nothing but those states."""
    if offsets.shape[1] == 1:
        return associative_states(apply, gains, offsets, state)
    passes = (functools.partial(f, apply) for f in (_forward, _backward))
    return with_backward(*passes)((gains, offsets, state))


def _forward(apply: Apply, inputs: Any) -> Any:
    gains, offsets, start = inputs

    def step(t: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = apply(_at(gains, t), state) + _at(offsets, t)
        return state, state

    states, last = _loop(step, start, offsets, reverse=False)
    return (states, last), states


def _backward(apply: Apply, inputs: Any, states: jax.Array, cotangents: Any) -> Any:
    (gains, _, start), (d_states, d_last) = inputs, cotangents
    # Wide gains get their gradient in one pass afterwards, which all the cores can share.
    narrow = start.size <= _NARROW

    def step(t: jax.Array, d_state: jax.Array) -> Any:
        before = jnp.where(t > 0, _at(states, jnp.maximum(t - 1, 0)), start)
        d_offset = d_state + _at(d_states, t)
        d_gain, d_before = jax.vjp(apply, _at(gains, t), before)[1](d_offset)
        return d_before, (d_offset, d_gain if narrow else None)

    like = d_states, gains if narrow else None
    (d_offsets, d_gains), d_start = _loop(step, d_last, like, reverse=True)
    if not narrow:
        before = jnp.concatenate([start[:, None], states[:, :-1]], axis=1)
        d_gains, _ = jax.vjp(apply, gains, before)[1](d_offsets)
    return d_gains, d_offsets, d_start


def _loop(step: Callable[..., Any], state: jax.Array, like: Any, reverse: bool) -> Any:
    """`lax.scan` over axis 1, with outputs shaped `like`, but without its time-major copies."""
    length = jax.tree.leaves(like)[0].shape[1]

    def visit(count: jax.Array, carry: Any) -> Any:
        outputs, state = carry
        t = length - 1 - count if reverse else count
        state, output = step(t, state)
        write = functools.partial(
            lax.dynamic_update_index_in_dim, index=t, axis=1, allow_negative_indices=False
        )
        return jax.tree.map(write, outputs, output), state

    empty, unroll = jax.tree.map(jnp.zeros_like, like), 1 if state.size <= _NARROW else 2
    return lax.fori_loop(0, length, visit, (empty, state), unroll=unroll)


def _at(x: jax.Array, t: jax.Array) -> jax.Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)
