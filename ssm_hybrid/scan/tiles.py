"""A sequential scan that works through [B, T, ...] arrays in place, a tile at a time.

`lax.scan` would want time-major copies of every input and would keep every intermediate for the
backward pass. Here a tile (some rows of the batch, one chunk of time) is sliced straight from the
inputs, so the working set stays in cache, and the backward pass recomputes each tile from the
state at its start.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from ssm_hybrid.scan.adjoint import inexact_only, restrict_to_inexact, with_backward

Tokens = dict[str, jax.Array]
# (state, tile, memo) -> (state, outputs, memo). The memo is whatever is too costly to recompute:
# the step is given None going forward, and its own memo going backward.
Step = Callable[[jax.Array, Tokens, Any], tuple[jax.Array, jax.Array, Any]]


def tiled_scan(
    step: Step, state: jax.Array, tokens: Tokens, rows: int, chunk: int
) -> tuple[jax.Array, jax.Array]:
    """Runs `step` over tiles of `rows` × `chunk` tokens; returns the final state and the outputs.

    `rows` must divide B. `step` must leave the state alone where `tile["mask"]` is false.
    """
    batch, length = next(iter(tokens.values())).shape[:2]
    if (rows, chunk) == (batch, length):
        return step(state, tokens, None)[:2]
    # A tile takes every (B / rows)-th row, so a batch split over devices stays split.
    inputs = jax.tree.map(lambda x: x.reshape(rows, -1, *x.shape[1:]), (state, tokens))
    grid = _Grid(batch // rows, length, chunk)
    forward = functools.partial(_forward, step, grid)
    scan = with_backward(
        lambda x: forward(x, save=False)[0], forward, functools.partial(_backward, step, grid)
    )
    return jax.tree.map(lambda x: x.reshape(batch, *x.shape[2:]), scan(inputs))


@dataclasses.dataclass(frozen=True)
class _Grid:
    """Addresses the tiles of [rows, groups, T, ...] arrays.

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
        return (
            jnp.where(self._fresh(index, tile.ndim), tile, 0) if self.length % self.chunk else tile
        )

    def write(
        self, array: jax.Array, tile: jax.Array, group: Any, index: Any, keep_shared: bool = False
    ) -> jax.Array:
        if keep_shared and self.length % self.chunk:
            tile = jnp.where(self._fresh(index, tile.ndim), tile, self._slice(array, group, index))
        return _update(array, tile[:, None], 0, group, self._start(index))

    def _start(self, index: Any) -> jax.Array:
        return jnp.minimum(index * self.chunk, self.length - self.chunk)

    def _fresh(self, index: Any, ndim: int) -> jax.Array:
        fresh = self._start(index) + jnp.arange(self.chunk) >= index * self.chunk
        return fresh.reshape(-1, *[1] * (ndim - 2))

    def _slice(self, array: jax.Array, group: Any, index: Any) -> jax.Array:
        sizes = (len(array), 1, self.chunk, *array.shape[3:])
        return _slice(array, sizes, 0, group, self._start(index))[:, 0]


def _forward(step: Step, grid: _Grid, inputs: tuple[jax.Array, Tokens], save: bool = True) -> Any:
    states, tokens = inputs

    def buffer(tile: Any, *leading: int) -> jax.Array:
        return jnp.zeros_like(states, tile.dtype, shape=(*leading, *tile.shape))

    first = jax.eval_shape(lambda s, x: step(s[:, 0], grid.read(x, 0, 0), None), states, tokens)
    outputs = jnp.zeros_like(
        states, first[1].dtype, shape=(len(states), grid.groups, grid.length, *first[1].shape[2:])
    )
    saved = jax.tree.map(
        lambda x: buffer(x, grid.groups, grid.chunks), first[::2] if save else None
    )

    def visit(group: Any, index: Any, state: jax.Array, buffers: Any) -> Any:
        outputs, saved = buffers
        after, tile, memo = step(state, grid.read(tokens, group, index), None)
        if save:
            saved = jax.tree.map(
                lambda all_, x: _update(all_, x[None, None], group, index), saved, (state, memo)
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
            lambda x: _slice(x, (1, 1, *x.shape[2:]), group, index)[0, 0], saved
        )
        moving, restricted = restrict_to_inexact(
            lambda x: step(*x, memo)[:2], (state, grid.read(tokens, group, index))
        )
        pullback = jax.vjp(restricted, moving)[1]
        ((d_state, d_tile),) = pullback((d_state, grid.read_cotangent(d_outputs, group, index)))
        d_tile = {name: d_tile[name] for name in d_tokens}
        return d_state, jax.tree.map(lambda x, y: grid.write(x, y, group, index), d_tokens, d_tile)

    return _sweep(visit, grid, d_states, jax.tree.map(jnp.zeros_like, inexact_only(tokens, tokens)))


def _sweep(visit: Callable[..., Any], grid: _Grid, states: jax.Array, buffers: Any) -> Any:
    """Takes each group's state through all its chunks, while `visit` fills the shared buffers."""

    def one_group(group: Any, carry: Any) -> Any:
        states, buffers = carry
        state = lax.dynamic_index_in_dim(states, group, 1, keepdims=False)
        state, buffers = lax.fori_loop(
            0, grid.chunks, lambda index, x: visit(group, index, *x), (state, buffers)
        )
        return _update(states, state[:, None], 0, group), buffers

    return lax.fori_loop(0, grid.groups, one_group, (states, buffers))


def _corner(ndim: int, *start: Any) -> list[jax.Array]:
    return [jnp.asarray(i, jnp.int32) for i in (*start, *[0] * (ndim - len(start)))]


def _slice(array: jax.Array, sizes: tuple[int, ...], *start: Any) -> jax.Array:
    corner = _corner(array.ndim, *start)
    return lax.dynamic_slice(array, corner, sizes, allow_negative_indices=False)


def _update(array: jax.Array, block: jax.Array, *start: Any) -> jax.Array:
    corner = _corner(array.ndim, *start)
    return lax.dynamic_update_slice(array, block, corner, allow_negative_indices=False)
