"""The recurrences written token by token: slow, but short enough to check by eye.

Each function has the arguments of its fast twin, less those that only affect speed or placement.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ssm_hybrid.scan.masks import blank, document_starts

_einsum = functools.partial(jnp.einsum, precision="highest")
Result = tuple[Array, Array]


def linear_scan(a: Array, b: Array, **options: Any) -> Result:
    """h_t = a_t · h_{t-1} + b_t."""
    return _affine(jnp.multiply, a, b, **options)


def matrix_scan(A: Array, b: Array, **options: Any) -> Result:
    """h_t = A_t h_{t-1} + b_t."""
    return _affine(functools.partial(_einsum, "...ij,...j->...i"), A, b, **options)


def linear_attention(q: Array, k: Array, v: Array, **options: Any) -> Result:
    """Decay, add k vᵀ, read."""
    return delta_product(q, k[:, :, None], v[:, :, None], None, **options)


def delta_rule(q: Array, k: Array, v: Array, beta: Array, **options: Any) -> Result:
    """Decay, move the value stored under k a fraction β of the way to v, read."""
    return delta_product(q, k[:, :, None], v[:, :, None], beta[:, :, None], **options)


def delta_product(
    q: Array,
    k: Array,
    v: Array,
    beta: Array | None,
    *,
    log_decay: Array | None = None,
    scale: Array | float | None = None,
    **options: Any,
) -> Result:
    """Decay, take n delta-rule steps (or with no `beta`, plain additions), read."""
    batch, _, factors, heads, value_size = v.shape
    key_size, dtype = k.shape[-1], jnp.promote_types(v.dtype, jnp.float32)
    scale = key_size**-0.5 if scale is None else scale
    q, k = (jnp.repeat(x, heads // x.shape[-2], axis=-2) for x in (q, k))

    def step(state: Array, q: Array, k: Array, v: Array, beta: Any, log_decay: Any) -> Result:
        if log_decay is not None:
            state = jnp.exp(log_decay).reshape(batch, heads, -1, 1) * state
        for i in range(factors):
            write = v[:, i]
            if beta is not None:
                write = beta[:, i, :, None] * (write - _einsum("bhk,bhkv->bhv", k[:, i], state))
            state = state + _einsum("bhk,bhv->bhkv", k[:, i], write)
        return state, _einsum("bhk,bhkv->bhv", scale * q, state)

    empty = jnp.zeros_like(v, dtype, (batch, heads, key_size, value_size))
    outputs, state = _walk(step, (q, k, v, beta, log_decay), empty, **options)
    return outputs.astype(v.dtype), state


def dplr_rule(
    q: Array,
    k: Array,
    v: Array,
    a: Array,
    b: Array,
    *,
    log_decay: Array | None = None,
    scale: Array | float | None = None,
    **options: Any,
) -> Result:
    """Decay, add b (aᵀ S) from the undecayed state, add k vᵀ, read."""
    (batch, _, heads, value_size), key_size = v.shape, k.shape[-1]
    scale = key_size**-0.5 if scale is None else scale
    q, k, a, b = (jnp.repeat(x, heads // x.shape[-2], axis=-2) for x in (q, k, a, b))

    def step(old: Array, q: Array, k: Array, v: Array, a: Array, b: Array, g: Any) -> Result:
        state = old if g is None else jnp.exp(g).reshape(batch, heads, -1, 1) * old
        state += _einsum("bhk,bhj,bhjv->bhkv", b, a, old) + _einsum("bhk,bhv->bhkv", k, v)
        return state, _einsum("bhk,bhkv->bhv", scale * q, state)

    dtype = jnp.promote_types(v.dtype, jnp.float32)
    empty = jnp.zeros_like(v, dtype, (batch, heads, key_size, value_size))
    outputs, state = _walk(step, (q, k, v, a, b, log_decay), empty, **options)
    return outputs.astype(v.dtype), state


def selective_scan(x: Array, dt: Array, A: Array, B: Array, C: Array, **options: Any) -> Result:
    """h = exp(dt A) h + dt x B, then y = h · C."""

    def step(h: Array, x: Array, dt: Array, B: Array, C: Array) -> Result:
        h = jnp.exp(dt[..., None] * A) * h + _einsum("bd,bn->bdn", dt * x, B)
        return h, _einsum("bdn,bn->bd", h, C)

    empty = jnp.zeros_like(x, jnp.result_type(x, dt, A, B, C, jnp.float32), (len(x), *A.shape))
    y, state = _walk(step, (x, dt, B, C), empty, **options)
    return y.astype(x.dtype), state


def causal_conv(x: Array, weight: Array, *, bias: Array | None = None, **options: Any) -> Result:
    """Append the token to the window, weight it, and drop the oldest."""

    def step(held: Array, x: Array) -> Result:
        window = jnp.concatenate([held, x[:, None]], axis=1)
        return window[:, 1:], (window * weight).sum(1) + (0 if bias is None else bias)

    shape = len(x), len(weight) - 1, x.shape[-1]
    empty = jnp.zeros_like(x, jnp.result_type(x, weight, jnp.float32), shape)
    y, state = _walk(step, (x,), empty, **options)
    return y.astype(x.dtype), state


def _affine(apply: Callable[[Array, Array], Array], a: Array, b: Array, **options: Any) -> Result:
    def step(state: Array, a: Array, b: Array) -> Result:
        state = apply(a, state) + b
        return state, state

    empty = jnp.zeros_like(b[:, 0], jnp.result_type(a, b, jnp.float32))
    h, last = _walk(step, (a, b), empty, outputs_are_states=True, **options)
    return h if jnp.iscomplexobj(h) else h.astype(b.dtype), last


def _walk(
    step: Callable[..., Result],
    tokens: tuple[Array | None, ...],
    empty: Array,
    *,
    initial_state: Array | None = None,
    mask: Array | None = None,
    segment_ids: Array | None = None,
    outputs_are_states: bool = False,
) -> Result:
    """Applies `step` to each real token, emptying the state where a document starts."""
    tokens = jax.tree.map(lambda x: blank(x, mask).astype(empty.dtype), tokens)
    continues = None if segment_ids is None else ~document_starts(segment_ids, mask)

    def visit(before: Array, inputs: Any) -> Result:
        token, real, continues = inputs
        after, output = step(blank(before, continues), *token)
        after = blank(after, real, before)
        return after, after if outputs_are_states else blank(output, real)

    state = empty if initial_state is None else empty + initial_state.astype(empty.dtype)
    inputs = jax.tree.map(lambda x: x.swapaxes(0, 1), (tokens, mask, continues))
    state, outputs = lax.scan(visit, state, inputs)
    return outputs.swapaxes(0, 1), state
