"""The short causal convolution that most recurrent layers put before their scan."""

import dataclasses
from collections.abc import Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ssm_hybrid.scan.arguments import check_dtype, check_shapes, given
from ssm_hybrid.scan.devices import evaluate
from ssm_hybrid.scan.masks import blank
from ssm_hybrid.scan.tiles import Tokens, zeros_beside


def causal_conv(
    x: ArrayLike,
    weight: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Each channel's weighted sum of its last W inputs, with no activation.

        y_t = Σ_w weight[w] · x_{t − (W − 1) + w} + bias

    Args:
        x: [B, T, D].
        weight: [W, D]. Its last row multiplies the current token.
        bias: [D].
        initial_state: the W − 1 inputs before the first, [B, W − 1, D], oldest first; or zeros.
        mask: boolean [B, T]. Where false the token does not enter the window, and `y` is zero.
        segment_ids: integer [B, T]. The window is emptied where the id changes.
        axis_name: the `shard_map` or `pmap` axis over which time is split, if any.

    Returns:
        `y` [B, T, D] in the dtype of `x`, and the last W − 1 inputs in at least float32.

    >>> y, state = causal_conv(jnp.array([[[1.0], [2.0], [3.0]]]), jnp.array([[10.0], [1.0]]))
    >>> y.ravel().tolist(), state.ravel().tolist()
    ([1.0, 12.0, 23.0], [3.0])
    """
    arrays = given(x=x, weight=weight, bias=bias, mask=mask, segment_ids=segment_ids)
    axes = {
        "x": ("B", "T", "D"),
        "weight": ("W", "D"),
        "bias": ("D",),
        "initial_state": ("B", "W − 1", "D"),
        "mask": ("B", "T"),
        "segment_ids": ("B", "T"),
        "outputs": ("B", "T", "D"),
    }
    sizes = check_shapes(arrays, axes)
    arrays |= given(initial_state=initial_state)
    shape = [sizes["B"], sizes["W"] - 1, sizes["D"]]
    if initial_state is not None and (found := list(arrays["initial_state"].shape)) != shape:
        raise ValueError(f"initial_state must have shape [B, W − 1, D] = {shape}, got {found}")
    for name in ("x", "weight", "bias", "initial_state"):
        check_dtype(arrays, name, [jnp.floating], "real floating point")
    return evaluate(_Convolution(), arrays, axes, axis_name)


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """A gain, [B, W − 1], names the old slot that each new slot takes; or none, if negative."""

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens, (batch, _, channels) = dict(arrays), arrays["x"].shape
        dtype = jnp.result_type(tokens["x"], tokens["weight"], jnp.float32)
        empty = zeros_beside(tokens, dtype, (batch, len(tokens["weight"]) - 1, channels))
        return tokens.pop("initial_state", empty).astype(dtype), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        x, taps = tokens["x"], tokens["weight"].astype(state.dtype)
        stream = jnp.concatenate([state, blank(x, tokens.get("mask")).astype(state.dtype)], axis=1)
        # Shifted products fuse into one loop; XLA's grouped convolution is far slower on a CPU.
        windows, last = _windows(stream, tokens)
        y = sum((tap * inputs for tap, inputs in zip(taps, windows, strict=True)), start=0)
        if "bias" in tokens:
            y += tokens["bias"].astype(state.dtype)
        return blank(jnp.asarray(y), tokens.get("mask")).astype(x.dtype), last

    run_from_zero = run

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        real = tokens.get("mask", jnp.ones_like(tokens["x"][..., 0], bool))
        slots = real.sum(1, keepdims=True) + jnp.arange(state.shape[1])
        return jnp.where(slots < state.shape[1], slots, -1), self.run(
            jnp.zeros_like(state), tokens
        )[1]

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        return blank(_rows(state, jnp.maximum(gain, 0)), gain >= 0)


def _windows(stream: jax.Array, tokens: Tokens) -> tuple[list[jax.Array], jax.Array]:
    """From the state followed by the tokens: what each tap sees, [B, T, D], and the new state."""
    length = tokens["x"].shape[1]
    held = stream.shape[1] - length

    def with_state(flags: jax.Array, fill: bool) -> jax.Array:
        return jnp.pad(flags, ((0, 0), (held, 0)), constant_values=fill)

    document = with_state(tokens["reset"], False).cumsum(1) if "reset" in tokens else None
    if "mask" in tokens:
        # Real tokens in order. A masked one sees the window of the last real one, and is blanked.
        real = with_state(tokens["mask"], True)
        order, count = jnp.argsort(~real, axis=1, stable=True), real.cumsum(1)[:, held:]
        ranks = [count - 1 - held + tap for tap in range(held)]
        ranks.append(count[:, -1:] - held + jnp.arange(held))
        places = [_rows(order, jnp.maximum(rank, 0)) for rank in ranks]

    def earlier(x: jax.Array) -> list[jax.Array]:
        if "mask" in tokens:
            return [_rows(x, place) for place in places]
        return [*(x[:, tap : tap + length] for tap in range(held)), x[:, length:]]

    found = earlier(stream)
    if document is not None:
        now = [*[document[:, held:]] * held, document[:, -1:]]
        found = [blank(x, a == b) for x, a, b in zip(found, earlier(document), now, strict=True)]
    # Or else a NaN in a window would reach the weights' gradient through a masked token.
    return [*(blank(x, tokens.get("mask")) for x in found[:-1]), stream[:, held:]], found[-1]


def _rows(x: jax.Array, places: jax.Array) -> jax.Array:
    """x[b, places[b, t]]."""
    if not x.size:
        return x
    return jnp.take_along_axis(x, lax.expand_dims(places, range(2, x.ndim)), 1, mode="clip")
