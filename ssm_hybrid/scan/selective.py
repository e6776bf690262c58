"""Mamba-1's scan, whose gate differs for every channel and every entry of its state."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ssm_hybrid.scan.adjoint import vjp_of_inexact
from ssm_hybrid.scan.arguments import check_dtype, check_shapes, given
from ssm_hybrid.scan.devices import evaluate
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.plan import Method, affine_method, check_choices, selective_plan
from ssm_hybrid.scan.states import Maps, blocked_states
from ssm_hybrid.scan.tiles import Tokens, tiled_scan, zeros_beside


def selective_scan(
    x: ArrayLike,
    dt: ArrayLike,
    A: ArrayLike,
    B: ArrayLike,
    C: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    chunk_size: int | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The selective state-space model of Mamba-1. It never holds a state for every token.

        h_t = exp(dt_t A) h_{t-1} + dt_t x_t B_t,    y_t = h_t · C_t

    It is stable when dt · A ≤ 0. The softplus of `dt`, and the skip term, are the caller's.

    Args:
        x, dt: [B, T, D].
        A: [D, N].
        B, C: [B, T, N].
        initial_state: [B, D, N]; zero by default.
        mask: boolean [B, T]. Where false the state passes through and the output is zero.
        segment_ids: integer [B, T]. The state resets to zero where the id changes.
        method: how a chunk's tokens are joined, "sequential" or "associative".
        chunk_size: tokens whose states are held at once. It and `method` follow the backend.
        axis_name: the `shard_map` or `pmap` axis over which time is split, if any.

    Returns:
        `y` [B, T, D] in the dtype of `x`, and the final state in at least float32.

    >>> ones = jnp.ones((1, 3, 1))
    >>> selective_scan(ones, ones, jnp.zeros((1, 1)), ones, ones)[0].ravel().tolist()
    [1.0, 2.0, 3.0]
    """
    check_choices(method, chunk_size)
    arrays = given(x=x, dt=dt, A=A, B=B, C=C, initial_state=initial_state)
    for name in arrays:
        check_dtype(arrays, name, [jnp.floating], "real floating point")
    arrays |= given(mask=mask, segment_ids=segment_ids)
    axes = {
        **dict.fromkeys(["x", "dt", "outputs"], ("B", "T", "D")),
        **dict.fromkeys(["B", "C"], ("B", "T", "N")),
        **dict.fromkeys(["mask", "segment_ids"], ("B", "T")),
        "A": ("D", "N"),
        "initial_state": ("B", "D", "N"),
    }
    check_shapes(arrays, axes)
    return evaluate(_Selective(method, chunk_size), arrays, axes, axis_name)


@dataclasses.dataclass(frozen=True)
class _Selective:
    """Both the recurrence and its `tiles.Step`.

    A tile's state is [B, 2, N, D]: h, with the long axis last, and A, which rides along unchanged
    so that its gradient adds up from tile to tile.
    """

    method: Method | None
    chunk_size: int | None

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens = dict(arrays)
        dtype = jnp.result_type(*(tokens[name] for name in ("x", "dt", "A", "B", "C")), jnp.float32)
        empty = zeros_beside(tokens, dtype, (len(tokens["x"]), *tokens["A"].shape))
        return tokens.pop("initial_state", empty).astype(dtype), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        tokens = dict(tokens)
        both = jnp.stack([state, jnp.zeros_like(state) + tokens.pop("A")], axis=1).mT
        plan = selective_plan(state.shape, tokens["x"].shape[1], self.chunk_size)
        both, outputs = tiled_scan(self, both, tokens, plan.rows, plan.span)
        return outputs, both[:, 0].mT

    run_from_zero = run

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        elapsed = blank(tokens["dt"], tokens.get("mask")).sum(1, dtype=state.dtype)
        if "reset" in tokens:  # The gain is then unused, and must not carry one document's NaN.
            elapsed = blank(elapsed, ~tokens["reset"].any(1))
        return jnp.exp(elapsed[..., None] * tokens["A"]), self.run(jnp.zeros_like(state), tokens)[1]

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        return gain * state

    def forward(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array, None]:
        h, A, mask = state[:, 0], state[:, 1], tokens.get("mask")
        x, dt, B, C = (blank(tokens[name], mask).astype(h.dtype) for name in ("x", "dt", "B", "C"))
        keep = ~blank(tokens["reset"], mask, False) if "reset" in tokens else None

        def maps(A: jax.Array, x: jax.Array, dt: jax.Array, B: jax.Array, keep: Any) -> Maps:
            return Maps(jnp.exp(dt[..., None, :] * A), B[..., None] * (dt * x)[..., None, :], keep)

        def read(h: jax.Array, C: jax.Array) -> jax.Array:
            return (h * C[..., None]).sum(-2)

        def one_token(h: jax.Array, token: Any) -> tuple[jax.Array, jax.Array]:
            x, dt, B, C, keep = token
            h = maps(A, x, dt, B, keep).of(jnp.multiply, h)
            return h, read(h, C)

        if affine_method(self.method) == "sequential":
            by_time = jax.tree.map(lambda x: x.swapaxes(0, 1), (x, dt, B, C, keep))
            h, y = lax.scan(jax.checkpoint(one_token, prevent_cse=False), h, by_time)
            y = y.swapaxes(0, 1)
        else:
            every, h = blocked_states(maps(A[:, None], x, dt, B, keep), h)
            y = read(every, C)
        return jnp.stack([h, A], axis=1), blank(y, mask).astype(tokens["x"].dtype), None

    def backward(
        self, state: jax.Array, tokens: Tokens, memo: Any, d_state: jax.Array, d_outputs: jax.Array
    ) -> tuple[jax.Array, Tokens]:
        _, pullback = vjp_of_inexact(lambda x: self.forward(*x)[:2], (state, tokens))
        return pullback((d_state, d_outputs))
