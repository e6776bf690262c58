"""A sequential scan that works through [B, T, ...] arrays in place, a tile at a time.

`lax.scan` would want time-major copies of every input and would keep every intermediate for the
backward pass. Here a tile (some rows of the batch, one chunk of time) is sliced straight from the
inputs, so the working set stays in cache, and the backward pass recomputes each tile from the
state at its start.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import inexact_only, with_backward

Tokens = dict[str, jax.Array]


class Step(Protocol):
    """What happens in one tile. It must leave the state alone where `tokens["mask"]` is false."""

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, Any]:
        """The new state, the outputs, and a memo of whatever is too dear to compute twice."""

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        """The cotangents of `state` and `tokens`, from those of the new state and the outputs."""


def tiled_scan(
    step: Step, state: jax.Array, tokens: Tokens, rows: int, chunk: int
) -> tuple[jax.Array, jax.Array]:
    """Runs `step` over tiles of `rows` × `chunk` tokens; returns the final state and the outputs.

    `rows` must divide B.
    """
    batch, length = next(iter(tokens.values())).shape[:2]
    if length == 1:
        return step.forward(state, tokens)[:2]
    grid = _Grid(batch // rows, length, chunk)
    # Each row of a tile works through its own run of sequences, laid end to end, so a batch that
    # is split over devices stays split. Sharding types need a split and a merge to be two steps.
    states, tokens = jax.tree.map(
        lambda x: x.reshape(rows, grid.groups, *x.shape[1:]), (state, tokens)
    )
    tokens = {name: lax.collapse(x, 1, 3) for name, x in tokens.items()}
    scan = with_backward(*(functools.partial(f, step, grid) for f in (_forward, _backward)))
    states, outputs = scan((states, tokens))
    outputs = outputs.reshape(rows, grid.groups, length, *outputs.shape[2:])
    return lax.collapse(states, 0, 2), lax.collapse(outputs, 0, 2)


def zeros_beside(tokens: Tokens, dtype: Any, shape: tuple[int, ...]) -> jax.Array:
    """Zeros whose type, unlike that of `jnp.zeros`, has the tokens' mesh and `shard_map` axes."""
    return jnp.broadcast_to(jnp.zeros_like(next(iter(tokens.values())).sum(), dtype), shape)


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Addresses the tiles of [rows, groups · T, ...] arrays.

    Where chunks do not divide T, the last one is moved back to end at T, and the tokens that it
    then shares with its neighbour are masked. Nothing is padded, so nothing is copied.
    """

    groups: int
    length: int
    chunk: int

    @property
    def chunks(self) -> int:
        return -(-self.length // self.chunk)

    def read(self, tokens: Tokens, group: Any, index: Any) -> Tokens:
        tile = {name: self._slice(x, group, index) for name, x in tokens.items()}
        if self.length % self.chunk:
            shape = next(iter(tile.values())).shape[:2]
            tile["mask"] = tile.get("mask", jnp.ones(shape, bool)) & self._fresh(index, 2)
        return tile

    def read_cotangent(self, array: jax.Array, group: Any, index: Any) -> jax.Array:
        tile = self._slice(array, group, index)
        if self.length % self.chunk:
            tile = jnp.where(self._fresh(index, tile.ndim), tile, 0)
        return tile

    def write(
        self, array: jax.Array, tile: jax.Array, group: Any, index: Any, keep_shared: bool = False
    ) -> jax.Array:
        if keep_shared and self.length % self.chunk:
            tile = jnp.where(self._fresh(index, tile.ndim), tile, self._slice(array, group, index))
        return _update(array, tile, 0, group * self.length + self._start(index))

    def _start(self, index: Any) -> jax.Array:
        return jnp.minimum(index * self.chunk, self.length - self.chunk)

    def _fresh(self, index: Any, ndim: int) -> jax.Array:
        fresh = self._start(index) + jnp.arange(self.chunk) >= index * self.chunk
        return fresh.reshape(-1, *[1] * (ndim - 2))

    def _slice(self, array: jax.Array, group: Any, index: Any) -> jax.Array:
        sizes = (len(array), self.chunk, *array.shape[2:])
        return _slice(array, sizes, 0, group * self.length + self._start(index))


def _forward(step: Step, grid: _Grid, inputs: tuple[jax.Array, Tokens]) -> Any:
    states, tokens = inputs
    advance = jax.jit(step.forward, inline=True)  # Traced once, though called twice.

    def zeros(like: Any, *shape: int) -> jax.Array:
        return zeros_beside(tokens, like.dtype, shape)

    state, tile, memo = jax.eval_shape(
        lambda s, x: advance(s[:, 0], grid.read(x, 0, 0)), states, tokens
    )
    outputs = zeros(tile, len(states), grid.groups * grid.length, *tile.shape[2:])
    saved = jax.tree.map(lambda x: zeros(x, grid.groups, grid.chunks, *x.shape), (state, memo))

    def visit(group: Any, index: Any, state: jax.Array, buffers: Any) -> Any:
        outputs, saved = buffers
        after, tile, memo = advance(state, grid.read(tokens, group, index))
        saved = jax.tree.map(
            lambda every, x: _update(every, lax.expand_dims(x, (0, 1)), group, index),
            saved,
            (state, memo),
        )
        return after, (grid.write(outputs, tile, group, index, keep_shared=True), saved)

    states, (outputs, saved) = _sweep(visit, grid, states, (outputs, saved))
    return (states, outputs), saved


def _backward(
    step: Step, grid: _Grid, inputs: tuple[jax.Array, Tokens], saved: Any, cotangents: Any
) -> Any:
    _, tokens = inputs
    d_states, d_outputs = cotangents

    def visit(group: Any, count: Any, d_state: jax.Array, d_tokens: Tokens) -> Any:
        index = grid.chunks - 1 - count
        state, memo = jax.tree.map(
            lambda x: _slice(x, (1, 1, *x.shape[2:]), group, index).squeeze((0, 1)), saved
        )
        tile, d_out = grid.read(tokens, group, index), grid.read_cotangent(d_outputs, group, index)
        d_state, d_tile = step.backward(state, tile, memo, d_state, d_out)
        d_tile = {name: d_tile[name] for name in d_tokens}
        return d_state, jax.tree.map(lambda x, y: grid.write(x, y, group, index), d_tokens, d_tile)

    # Going backward, each tile simply overwrites what its successor left on the tokens they share.
    return _sweep(visit, grid, d_states, jax.tree.map(jnp.zeros_like, inexact_only(tokens, tokens)))


def _sweep(visit: Callable[..., Any], grid: _Grid, states: jax.Array, buffers: Any) -> Any:
    """Takes each group's state through all its chunks, while `visit` fills the shared buffers."""

    def one_group(group: Any, carry: Any) -> Any:
        states, buffers = carry
        state = lax.dynamic_index_in_dim(states, group, 1, keepdims=False)
        state, buffers = lax.fori_loop(
            0, grid.chunks, lambda index, x: visit(group, index, *x), (state, buffers)
        )
        return _update(states, lax.expand_dims(state, (1,)), 0, group), buffers

    return lax.fori_loop(0, grid.groups, one_group, (states, buffers))


def _corner(ndim: int, *start: Any) -> list[jax.Array]:
    return [jnp.asarray(i, jnp.int32) for i in (*start, *[0] * (ndim - len(start)))]


def _slice(array: jax.Array, sizes: tuple[int, ...], *start: Any) -> jax.Array:
    corner = _corner(array.ndim, *start)
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False)


def _update(array: jax.Array, block: jax.Array, *start: Any) -> jax.Array:
    corner = _corner(array.ndim, *start)
    return lax.dynamic_update_slice(array, block, corner, allow_negative_indices=False)
