"""Three ways to find the state after each of a sequence of affine maps, along axis 1."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import with_backward
from ssm_hybrid.scan.masks import blank

# Bilinear, and also composes two gains.
Apply = Callable[[jax.Array, jax.Array], jax.Array]
# Up to this many numbers a step, XLA compiles a whole CPU loop to one kernel, if its body is short.
_NARROW = 16
_BLOCK = 16  # Steps that an accelerator takes in one kernel.


class Maps(NamedTuple):
    """s → apply(gain, s) + offset. Where `keep` is false, s counts as zero, even if it is NaN."""

    gain: jax.Array
    offset: jax.Array
    keep: jax.Array | None = None

    def scaled(self, apply: Apply, state: jax.Array) -> jax.Array:
        return apply(self.gain, blank(state, self.keep))

    def of(self, apply: Apply, state: jax.Array) -> jax.Array:
        return self.scaled(apply, state) + self.offset

    def then(self, apply: Apply, second: "Maps") -> "Maps":
        keep = None if self.keep is None or second.keep is None else self.keep & second.keep
        return Maps(second.scaled(apply, self.gain), second.of(apply, self.offset), keep)

    def at(self, t: Any) -> "Maps":
        return jax.tree.map(lambda x: _at(x, t), self)


def associative_states(apply: Apply, maps: Maps, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every state and the last, in O(log T) dependent steps."""
    maps = maps._replace(offset=maps.offset.at[:, 0].add(maps.at(0).scaled(apply, state)))
    states = lax.associative_scan(lambda a, b: a.then(apply, b), maps, axis=1).offset
    return states, lax.index_in_dim(states, -1, axis=1, keepdims=False)


def blocked_states(maps: Maps, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same for elementwise gains, in two passes over them where that takes log T."""

    def forward(inputs: Any) -> Any:
        states = _in_two_levels(*inputs)
        return (states, states[:, -1]), states

    def backward(inputs: Any, states: jax.Array, cotangents: Any) -> Any:
        (maps, start), (d_states, d_last) = inputs, cotangents
        # The cotangents obey the same recurrence backward, with each gain a step earlier.
        gain, keep = jax.tree.map(
            lambda x: jnp.concatenate([jnp.ones_like(x[:, :1]), x[:, :0:-1]], axis=1),
            (blank(maps.gain, maps.keep), maps.keep),
        )
        d_offsets = _in_two_levels(Maps(gain, d_states[:, ::-1], keep), d_last)[:, ::-1]
        d_start = blank(maps.gain[:, 0] * d_offsets[:, 0], maps.at(0).keep)
        return Maps(d_offsets * blank(_before(states, start), maps.keep), d_offsets), d_start

    return with_backward(forward, backward)((maps, state))


def _in_two_levels(maps: Maps, state: jax.Array) -> jax.Array:
    """Condense each block to one map, join those, and run the blocks again from their starts."""
    batch, length = maps.offset.shape[:2]
    size = min(_BLOCK, length)

    def by_step(x: jax.Array) -> list[jax.Array]:
        x = jnp.pad(x, [(0, 0), (0, -length % size)] + [(0, 0)] * (x.ndim - 2))
        return list(jnp.unstack(x.reshape(batch, -1, size, *x.shape[2:]), axis=2))

    steps = jax.tree.transpose(jax.tree.structure(maps), None, jax.tree.map(by_step, maps))
    blocks = functools.reduce(lambda a, b: a.then(jnp.multiply, b), steps)
    state = _before(associative_states(jnp.multiply, blocks, state)[0], state)
    states = [state := step.of(jnp.multiply, state) for step in steps]
    return lax.collapse(jnp.stack(states, axis=2), 1, 3)[:, :length]


def sequential_states(apply: Apply, maps: Maps, state: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Every state and the last, by a loop whose backward pass needs nothing but those states."""
    if maps.offset.shape[1] == 1:
        return associative_states(apply, maps, state)
    passes = (functools.partial(f, apply) for f in (_forward, _backward))
    return with_backward(*passes)((maps, state))


def _forward(apply: Apply, inputs: Any) -> Any:
    maps, start = inputs

    def step(t: jax.Array, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        state = maps.at(t).of(apply, state)
        return state, state

    states, last = _loop(step, start, maps.offset, reverse=False)
    return (states, last), states


def _backward(apply: Apply, inputs: Any, states: jax.Array, cotangents: Any) -> Any:
    (maps, start), (d_states, d_last) = inputs, cotangents
    # Wide gains get their gradient in one pass afterwards, which all the cores can share.
    narrow = start.size <= _NARROW

    def pull_back(maps: Maps, before: jax.Array, d_offset: jax.Array) -> Any:
        return jax.vjp(lambda g, s: apply(g, blank(s, maps.keep)), maps.gain, before)[1](d_offset)

    def step(t: jax.Array, d_state: jax.Array) -> Any:
        before = jnp.where(t > 0, _at(states, jnp.maximum(t - 1, 0)), start)
        d_offset = d_state + _at(d_states, t)
        d_gain, d_before = pull_back(maps.at(t), before, d_offset)
        return d_before, (d_offset, d_gain if narrow else None)

    like = d_states, maps.gain if narrow else None
    (d_offsets, d_gains), d_start = _loop(step, d_last, like, reverse=True)
    if not narrow:
        d_gains, _ = pull_back(maps, _before(states, start), d_offsets)
    return Maps(d_gains, d_offsets), d_start


def _before(states: jax.Array, start: jax.Array) -> jax.Array:
    return jnp.concatenate([start[:, None], states[:, :-1]], axis=1)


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


def _at(x: jax.Array, t: Any) -> jax.Array:
    return lax.dynamic_index_in_dim(x, t, 1, keepdims=False, allow_negative_indices=False)
