"""Scans of h_t = a_t h_{t-1} + b_t, with a_t a number or a matrix."""

import dataclasses
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ssm_hybrid.scan.arguments import check_dtype, check_shapes, given
from ssm_hybrid.scan.devices import evaluate
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.plan import Method, affine_method, check_choices
from ssm_hybrid.scan.tiles import Tokens, tiled_scan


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


def associative_states(
    apply: Callable[[jax.Array, jax.Array], jax.Array],
    gains: jax.Array,
    offsets: jax.Array,
    state: jax.Array,
) -> jax.Array:
    """The state after each of the maps s → apply(gain, s) + offset along axis 1, in log depth."""

    def compose(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return apply(second[0], first[0]), apply(second[0], first[1]) + second[1]

    offsets = offsets.at[:, 0].add(apply(gains[:, 0], state))
    return lax.associative_scan(compose, (gains, offsets), axis=1)[1]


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
        states, last = self._states(state, tokens)
        return (states[..., 0], last[..., 0]) if self.dense else (states, last)

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        identity = self._identity(state.dtype, state) + jnp.zeros_like(state)
        unforced = tokens | {"b": jnp.zeros_like(tokens["a"])}
        return self._states(identity, unforced)[1], self._states(jnp.zeros_like(state), tokens)[1]

    def _states(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        turns_complex = jnp.iscomplexobj(state) and not jnp.iscomplexobj(tokens["b"])
        dtype = state.dtype if turns_complex else tokens["b"].dtype
        if affine_method(self.method) == "associative" and tokens["b"].shape[1] > 1:
            states = associative_states(self.apply, *self._maps(tokens, state.dtype), state)
            return states.astype(dtype), states[:, -1]

        def step(state: jax.Array, token: Tokens, _: None) -> tuple[jax.Array, jax.Array, None]:
            gain, offset = self._maps(token, state.dtype)
            state = self.apply(gain[:, 0], state) + offset[:, 0]
            return state, state[:, None].astype(dtype), None

        return tiled_scan(step, state, tokens, len(state), 1)[::-1]

    def _maps(self, tokens: Tokens, dtype: Any) -> tuple[jax.Array, jax.Array]:
        gains, mask = tokens["a"].astype(dtype), tokens.get("mask")
        if "reset" in tokens:
            gains = blank(gains, ~tokens["reset"])
        gains = blank(gains, mask, self._identity(dtype, tokens["b"]))
        return gains, blank(tokens["b"].astype(dtype), mask)

    def _identity(self, dtype: Any, columns: jax.Array) -> jax.Array:
        return jnp.eye(columns.shape[-2], dtype=dtype) if self.dense else jnp.ones((), dtype)
