"""Softmax attention: global, or capped to a few first tokens and a window of recent ones."""

import math

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from einops import rearrange, repeat
from jax import Array, lax

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections
from ssm_hybrid.mixers.base import Mixer, State

CACHES = ("keys", "values")
ROTARY_BASE = 10_000
QUERY_BLOCK, MOST_BLOCKS = 128, 8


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
    recency: float = (
        0.0  # the size of a query and key bias that starts head n on the nth last token
    )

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
    def __call__(self, x: Array, state: State | None = None) -> tuple[Array, State]:
        batch, length, width = x.shape
        if state is None:
            state = self.empty(batch, width, 0)
            if self.window is None:
                del state["position"]
        start = state.get("position", state["keys"].shape[1])
        if self.convolution:
            x, tail = ShortConvolution(name="short")(x, state["tail"])
            state = state | {"tail": tail}
        q, k, v = projections(x, *[(self.heads, width // self.heads)] * 3)
        if self.recency:
            bias = self.param("bias", lambda _: self.recency * _lagged(*q.shape[2:]))
            q, k = q + bias[0], k + bias[1]
        if self.rotary:
            q, k = (_rotate(y, start + jnp.arange(length)) for y in (q, k))
        if self.window is not None:
            read, cache = _capped(q, k, v, state, self.sinks)
        else:
            read, cache = (_reserved if "position" in state else _growing)(q, k, v, state)
        return linear(read.reshape(x.shape), width, "output"), state | cache

    def last(self, x: Array, state: State | None, keep: int, **extra: Array) -> tuple[Array, State]:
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
    digits = (positions[:, None] // places % 256).astype(jnp.float32)
    angles = jnp.sum(digits[..., None] * np.float32(places[:, None] * rates % math.tau), axis=1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    a, b = x[..., :half], x[..., half:]
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)


def _lagged(heads: int, size: int) -> Array:
    """A query and a key for each head that, once rotated, agree most 1, 2, … tokens apart."""
    ones = jnp.ones((heads, 1, size))
    return jnp.stack([ones, _rotate(ones, 1 + jnp.arange(heads))])[:, :, 0]


def _growing(q: Array, k: Array, v: Array, state: State) -> tuple[Array, State]:
    start, length = state["keys"].shape[1], q.shape[1]
    k, v = (
        jnp.concatenate([state[name], new], 1) for name, new in zip(CACHES, (k, v), strict=True)
    )
    # A block of queries skips the keys after it, which is nearly half of the work.
    block, reads = max(QUERY_BLOCK, math.ceil(length / MOST_BLOCKS)), []
    for first in range(0, length, block):
        end = start + min(first + block, length)
        seen = jnp.arange(end) <= jnp.arange(start + first, end)[:, None]
        queries = q[:, first : first + block]
        reads.append(jax.nn.dot_product_attention(queries, k[:, :end], v[:, :end], mask=seen))
    return jnp.concatenate(reads, axis=1), {"keys": k, "values": v}


def _reserved(q: Array, k: Array, v: Array, state: State) -> tuple[Array, State]:
    room, positions = state["keys"].shape[1], state["position"] + jnp.arange(q.shape[1])
    k, v = (
        state[name].at[:, positions].set(new, mode="drop", indices_are_sorted=True)
        for name, new in zip(CACHES, (k, v), strict=True)
    )
    read = jax.nn.dot_product_attention(q, k, v, mask=jnp.arange(room) <= positions[:, None])
    read = jnp.where((positions < room)[:, None, None], read, jnp.nan)
    return read, {"keys": k, "values": v, "position": positions[-1] + 1}


def _capped(q: Array, k: Array, v: Array, state: State, sinks: int) -> tuple[Array, State]:
    """The cache holds the sinks, then the window's tokens from oldest to newest."""
    start, window, length = state["position"], state["keys"].shape[1] - sinks, q.shape[1]
    # Each block of queries sees the sinks, the `window` tokens before it, and its own.
    block = min(length, window)
    blocks = math.ceil(length / block)

    def in_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * block - length), (0, 0), (0, 0)])
        return rearrange(x, "b (n t) h d -> b n t h d", n=blocks)

    def visible(name: str, new: Array) -> tuple[Array, Array]:
        arrived = jnp.arange(sinks) - start
        first = jnp.take(new, arrived, axis=1, mode="clip")
        first = jnp.where((arrived < 0)[:, None, None], state[name][:, :sinks], first)
        recent = jnp.concatenate([state[name][:, sinks:], new], axis=1)
        before = rearrange(recent[:, : blocks * window], "b (n t) h d -> b n t h d", n=blocks)
        parts = repeat(first, "b t h d -> b n t h d", n=blocks), before, in_blocks(new)
        return jnp.concatenate(parts, axis=2), jnp.concatenate([first, recent[:, length:]], axis=1)

    (k, keys), (v, values) = visible("keys", k), visible("values", v)
    firsts = start + block * jnp.arange(blocks)[:, None, None]
    i, j = firsts + jnp.arange(block)[:, None], firsts + jnp.arange(-window, block)
    seen = jnp.concatenate([jnp.arange(sinks) <= i, (j <= i) & (j > i - window) & (j >= sinks)], 2)
    attend = jax.vmap(lambda q, k, v: jax.nn.dot_product_attention(q, k, v, mask=seen[:, None]))
    read = lax.collapse(attend(in_blocks(q), k, v), 1, 3)[:, :length]
    return read, {"keys": keys, "values": values, "position": start + length}
