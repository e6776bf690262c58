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

    def step(state: jax.Array, gain: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = apply(gain, state) + offset
        return state, state

    def step_back(d_state: jax.Array, gain: jax.Array, d_output: jax.Array) -> Any:
        d_state += d_output
        return jax.vjp(functools.partial(apply, gain), d_state)[1](d_state)[0], d_state

    def forward(inputs: Any) -> Any:
        gains, offsets, state = inputs
        results = _loop(step, gains, offsets, state, reverse=False)
        return results, results[0]

    def backward(inputs: Any, states: jax.Array, cotangents: Any) -> Any:
        (gains, _, state), (d_states, d_last) = inputs, cotangents
        d_offsets, d_state = _loop(step_back, gains, d_states, d_last, reverse=True)
        before = jnp.concatenate([state[:, None], states[:, :-1]], axis=1)
        (d_gains,) = jax.vjp(lambda x: apply(x, before), gains)[1](d_offsets)
        return d_gains, d_offsets, d_state

    if offsets.shape[1] == 1:
        return associative_states(apply, gains, offsets, state)
    return with_backward(forward, backward)((gains, offsets, state))


def _loop(
    step: Callable[..., Any], gains: jax.Array, offsets: jax.Array, state: jax.Array, reverse: bool
) -> tuple[jax.Array, jax.Array]:
    """`lax.scan` over axis 1, without the time-major copies that it would need."""
    length = offsets.shape[1]
    read = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    write = functools.partial(lax.dynamic_update_index_in_dim, allow_negative_indices=False)

    def visit(count: jax.Array, carry: Any) -> tuple[jax.Array, jax.Array]:
        outputs, state = carry
        t = length - 1 - count if reverse else count
        state, output = step(state, read(gains, t, 1), read(offsets, t, 1))
        return write(outputs, output, t, 1), state

    return lax.fori_loop(0, length, visit, (jnp.zeros_like(offsets), state), unroll=2)
