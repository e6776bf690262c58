"""Softmax attention: global, or capped to a few first tokens and a window of recent ones."""

import math
from typing import ClassVar

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.mixers.caches import CACHES, capped, capped_by_row, places_of, tokens_held, whole
from ssm_hybrid.scan.masks import blank

ROTARY_BASE = 10_000


class Attention(Mixer):
    """Token i sees each j ≤ i, or with a `window`, those with j < `sinks` or j > i − `window`.

    A window's cache holds `sinks + window` tokens however long the stream is. A global cache grows
    with each call, unless it came from `empty`: then it keeps its shape, so that decoding compiles
    once, and outputs past its room are NaN.
    """

    heads: int = 4
    window: int | None = None
    sinks: int = 0
    rotary: bool = True
    convolution: bool = False  # whether the input goes through a short convolution first
    recency: float = 0.0  # of a query and key bias that starts head n on the nth last token

    caches: ClassVar[tuple[str, ...]] = CACHES

    def __post_init__(self) -> None:
        self.require_positive("heads", *([] if self.window is None else ["window"]))
        if self.sinks < 0 or (self.sinks and self.window is None):
            raise ValueError(f"sinks must be 0, or positive with a window; it is {self.sinks}")
        if self.recency and not self.rotary:
            raise ValueError("recency needs rotary positions, which turn its bias into a lag")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        room = length if self.window is None else self.sinks + self.window
        shape = (batch, room, self.heads, width // self.heads)
        state = {name: jnp.zeros(shape) for name in CACHES} | {"position": jnp.zeros((), jnp.int32)}
        return state | ({"tail": empty_tail(batch, width)} if self.convolution else {})

    @nn.compact
    def __call__(
        self, x: Array, state: State | None = None, **packing: Array
    ) -> tuple[Array, State]:
        batch, length, width = x.shape
        if state is None:
            state = self.empty(batch, width, 0)
            if self.window is None:
                del state["position"]
        x, places = blank(x, packing.get("mask")), places_of(tokens_held(state), length, **packing)
        if self.convolution:
            x, tail = ShortConvolution(name="short")(x, state["tail"], **packing)
            state = state | {"tail": tail}
        q, k, v = projections(x, *[(self.heads, width // self.heads)] * 3)
        if self.recency:
            bias = self.param("bias", lambda _: self.recency * _lagged(*q.shape[2:]))
            q, k = q + bias[0].astype(q.dtype), k + bias[1].astype(k.dtype)
        if self.rotary:
            q, k = (_rotate(y, places.position) for y in (q, k))
        by_row = packing or "visible" in state or jnp.ndim(state.get("position", 0))
        if self.window is None:
            read, cache = whole(q, k, v, state, places if by_row else None)
        elif by_row:
            read, cache = capped_by_row(q, k, v, state, self.sinks, places)
        else:
            read, cache = capped(q, k, v, state, self.sinks)
        return linear(read.reshape(x.shape), width, "output"), state | cache

    def last(self, x: Array, state: State | None, keep: int, **extra: Array) -> tuple[Array, State]:
        if extra:
            return super().last(x, state, keep, **extra)
        if keep < x.shape[1]:
            _, state = self(x[:, :-keep], state)  # XLA drops these queries, which nothing reads
        return self(x[:, -keep:], state)

    @nn.nowrap
    def check_width(self, width: int) -> None:
        if width % (multiple := self.heads * (2 if self.rotary else 1)):
            raise ValueError(f"{self.heads} attention heads need a width divisible by {multiple}")


def _rotate(x: Array, positions: Array) -> Array:
    half = x.shape[-1] // 2
    rates = ROTARY_BASE ** (-np.arange(half) / half)
    # In float32, position × rate would be off by 0.06 rad at a million tokens. Each digit of the
    # position gets its own rate, reduced in float64.
    places = 256 ** np.arange(4)
    digits = (positions[..., None] // places % 256).astype(jnp.float32)
    angles = jnp.sum(digits[..., None] * np.float32(places[:, None] * rates % math.tau), axis=-2)
    cos, sin = jnp.cos(angles)[..., None, :], jnp.sin(angles)[..., None, :]
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1).astype(x.dtype)


def _lagged(heads: int, size: int) -> Array:
    """A query and a key for each head that, once rotated, agree most 1, 2, … tokens apart."""
    ones = jnp.ones((heads, 1, size))
    return jnp.stack([ones, _rotate(ones, 1 + jnp.arange(heads))])[:, :, 0]
