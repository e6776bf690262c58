"""Scans of h_t = a_t h_{t-1} + b_t, with a_t a number or a matrix."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ssm_hybrid.scan.arguments import check_dtype, check_shapes, given, usual_promotion
from ssm_hybrid.scan.devices import evaluate
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.plan import Method, affine_method, check_choices
from ssm_hybrid.scan.states import Maps, associative_states, blocked_states, sequential_states
from ssm_hybrid.scan.tiles import Tokens


def linear_scan(
    a: ArrayLike,
    b: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The elementwise recurrence h_t = a_t · h_{t-1} + b_t, real or complex. Stable if |a| ≤ 1.

    Args:
        a, b: [B, T, ...], of one shape.
        initial_state: h_0, [B, ...]; zero by default.
        mask: boolean [B, T]. Where false the state passes through, and `h` repeats it.
        segment_ids: integer [B, T]. The state resets to zero where the id changes.
        method: "sequential" or "associative"; by default whichever suits the backend.
        axis_name: the `shard_map` or `pmap` axis over which time is split, if any.

    Returns:
        Every h_t, [B, T, ...], in the dtype of `b` (made complex if `a` is), and the last one,
        [B, ...], in at least 32 bits.

    >>> h, last = linear_scan(jnp.full((1, 3), 0.5), jnp.ones((1, 3)))
    >>> h.tolist(), last.tolist()
    ([[1.0, 1.5, 1.75]], [1.75])
    """
    arrays = given(a=a, b=b, initial_state=initial_state, mask=mask, segment_ids=segment_ids)
    return _scan(_Affine(False, method, None), arrays, axis_name)


def matrix_scan(
    A: ArrayLike,
    b: ArrayLike,
    *,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    precision: lax.PrecisionLike = "highest",
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """The recurrence h_t = A_t h_{t-1} + b_t, real or complex. Stable if every ‖A_t‖₂ ≤ 1.

    `A` is [B, T, ..., d, d], `b` is [B, T, ..., d], and `precision` is that of the matrix
    products. The other arguments and the results are as in `linear_scan`.

    >>> swap = jnp.broadcast_to(jnp.array([[0.0, 1.0], [1.0, 0.0]]), (1, 3, 2, 2))
    >>> matrix_scan(swap, jnp.zeros((1, 3, 2)), initial_state=jnp.array([[1.0, 2.0]]))[0].tolist()
    [[[2.0, 1.0], [1.0, 2.0], [2.0, 1.0]]]
    """
    arrays = given(A=A, b=b, initial_state=initial_state, mask=mask, segment_ids=segment_ids)
    return _scan(_Affine(True, method, precision), arrays, axis_name)


@usual_promotion()
def _scan(
    recurrence: "_Affine", arrays: Tokens, axis_name: Hashable | None
) -> tuple[jax.Array, jax.Array]:
    check_choices(recurrence.method)
    gain, vector = ("A", ("d",)) if recurrence.dense else ("a", ())
    channels = (*(f"D{i}" for i in range(1, arrays["b"].ndim - len(vector) - 1)), *vector)
    axes = {
        "b": ("B", "T", *channels),
        gain: ("B", "T", *channels, *vector),
        "initial_state": ("B", *channels),
        "mask": ("B", "T"),
        "segment_ids": ("B", "T"),
        "outputs": ("B", "T", *channels),
    }
    check_shapes({"b": arrays["b"]} | arrays, axes)
    for name in (gain, "b"):
        check_dtype(arrays, name, [jnp.inexact], "real or complex floating point")
    state_dtype = jnp.result_type(arrays[gain], arrays["b"], jnp.float32)
    if jnp.issubdtype(state_dtype, jnp.complexfloating):
        check_dtype(arrays, "initial_state", [jnp.inexact], "real or complex floating point")
    else:
        check_dtype(
            arrays, "initial_state", [jnp.floating], f"real floating point, like {gain} and b"
        )
    return evaluate(recurrence, arrays, axes, axis_name)


@dataclasses.dataclass(frozen=True)
class _Affine:
    """Dense states are held as columns [..., d, 1], so that `apply` also composes two gains."""

    dense: bool
    method: Method | None
    precision: lax.PrecisionLike

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        return jnp.matmul(gain, state, precision=self.precision) if self.dense else gain * state

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens = dict(arrays)
        state = tokens.pop("initial_state", jnp.zeros_like(arrays["b"][:, 0]))
        if self.dense:
            state, tokens["a"], tokens["b"] = (
                state[..., None],
                tokens.pop("A"),
                tokens["b"][..., None],
            )
        return state.astype(jnp.result_type(tokens["a"], tokens["b"], jnp.float32)), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        states, last = self._states(self._maps(tokens, state.dtype), state)
        if jnp.iscomplexobj(states) == jnp.iscomplexobj(tokens["b"]):
            states = states.astype(tokens["b"].dtype)
        return (states[..., 0], last[..., 0]) if self.dense else (states, last)

    run_from_zero = run

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        maps, zero = self._maps(tokens, state.dtype), jnp.zeros_like(state)
        unforced = maps._replace(offset=jnp.zeros_like(maps.gain))
        return self._states(unforced, self._identity(maps.gain) + zero)[1], self._states(
            maps, zero
        )[1]

    def _states(self, maps: Maps, state: jax.Array) -> tuple[jax.Array, jax.Array]:
        if affine_method(self.method) == "sequential":
            return sequential_states(self.apply, maps, state)
        return (
            associative_states(self.apply, maps, state)
            if self.dense
            else blocked_states(maps, state)
        )

    def _maps(self, tokens: Tokens, dtype: Any) -> Maps:
        gains, offsets, mask = (
            tokens["a"].astype(dtype),
            tokens["b"].astype(dtype),
            tokens.get("mask"),
        )
        keep = ~tokens["reset"] if "reset" in tokens else None
        return Maps(blank(gains, mask, self._identity(gains)), blank(offsets, mask), keep)

    def _identity(self, gains: jax.Array) -> jax.Array:
        return (
            jnp.eye(gains.shape[-1], dtype=gains.dtype) if self.dense else jnp.ones((), gains.dtype)
        )
