"""Attention over each kind of cache: one that grows, one with room reserved, and a window."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from einops import rearrange, repeat
from jax import Array, lax

from ssm_hybrid.mixers.base import State
from ssm_hybrid.scan.masks import document_starts

CACHES = ("keys", "values")
QUERY_BLOCK, MOST_GROUPS = 128, 8
LONGEST_BLOCK = 256
KEPT_LENGTH = 1024  # beyond it, a gradient recomputes the scores, so that memory grows linearly


class Places(NamedTuple):
    """Where tokens stand, [B or 1, T]. Document 0 is the one that the state continues."""

    document: Array
    position: Array  # among the document's real tokens; −1 for padding, or an empty slot


Sees = Callable[[Places, Places], Array]


def places_of(
    start: Array, length: int, mask: Array | None = None, segment_ids: Array | None = None
) -> Places:
    """For tokens that follow `start`, [B or 1], real ones."""
    if mask is None and segment_ids is None:
        return Places(jnp.zeros((1, length), int), start[:, None] + jnp.arange(length))
    real = jnp.ones((1, length), bool) if mask is None else mask
    starts = jnp.zeros_like(real) if segment_ids is None else document_starts(segment_ids, mask)
    before = start[:, None] + real.cumsum(1) - real
    position = before - lax.cummax(jnp.where(starts, before, 0), axis=1)
    return Places(*jnp.broadcast_arrays(starts.cumsum(1), jnp.where(real, position, -1)))


def tokens_held(state: State) -> Array:
    """The real tokens so far in each row's document, [B or 1]."""
    if "visible" in state:
        return state["visible"].sum(1)
    return jnp.atleast_1d(state.get("position", state["keys"].shape[1]))


def whole(q: Array, k: Array, v: Array, state: State, places: Places | None) -> tuple[Array, State]:
    """Every token takes a slot. Once rows differ, `visible` marks the slots that count."""
    batch, length, reserved = len(q), q.shape[1], "position" in state
    start = state.get("position", state["keys"].shape[1])
    slots = start + jnp.arange(length)

    def stored(held: Array, new: Array) -> Array:
        if reserved:
            return (
                held.astype(new.dtype).at[:, slots].set(new, mode="drop", indices_are_sorted=True)
            )
        return jnp.concatenate([held.astype(new.dtype), new], axis=1)

    k, v = stored(state["keys"], k), stored(state["values"], v)
    room, after = k.shape[1], {"keys": k, "values": v}
    # Slots are in order, so they serve as positions.
    queries = Places(jnp.zeros((1, length), int), slots[None])
    keys = Places(jnp.zeros((1, room), int), jnp.arange(room)[None])
    if places is not None:
        held = (batch, state["keys"].shape[1])
        visible = state.get("visible", jnp.broadcast_to(jnp.arange(held[1]) < start, held))
        documents = jnp.broadcast_to(
            jnp.where(places.position < 0, -1, places.document), q.shape[:2]
        )
        queries = queries._replace(document=documents)
        keys = keys._replace(document=stored(jnp.where(visible, 0, -1), documents))
        after["visible"] = keys.document == places.document[:, -1:]
    read = _attend(q, k, v, queries, keys, _earlier, None if reserved else room - length)
    if reserved:
        read = jnp.where((slots < room)[:, None, None], read, jnp.nan)
        after["position"] = slots[-1] + 1
    return read, after


def capped(q: Array, k: Array, v: Array, state: State, sinks: int) -> tuple[Array, State]:
    """The cache holds the sinks, then the window's tokens from oldest to newest."""
    start, window, length = state["position"], state["keys"].shape[1] - sinks, q.shape[1]
    # Each block of queries sees the sinks, the `window` tokens before it, and its own.
    block = min(length, window)
    blocks = math.ceil(length / block)

    def in_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * block - length), (0, 0), (0, 0)])
        return rearrange(x, "b (n t) h d -> b n t h d", n=blocks)

    def visible(name: str, new: Array) -> tuple[Array, Array]:
        held = state[name].astype(new.dtype)
        arrived = jnp.arange(sinks) - start
        first = jnp.take(new, arrived, axis=1, mode="clip")
        first = jnp.where((arrived < 0)[:, None, None], held[:, :sinks], first)
        recent = jnp.concatenate([held[:, sinks:], new], axis=1)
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


def capped_by_row(
    q: Array, k: Array, v: Array, state: State, sinks: int, places: Places
) -> tuple[Array, State]:
    """The same where rows differ, as after padding. Then `position` is [B]."""
    batch, room = state["keys"].shape[:2]
    window, start = room - sinks, jnp.broadcast_to(tokens_held(state), batch)

    def in_slots(count: Array) -> Array:
        first, recent = jnp.arange(sinks), count[:, None] + jnp.arange(-window, 0)
        parts = jnp.where(first < count[:, None], first, -1), jnp.where(recent < sinks, -1, recent)
        return jnp.concatenate(parts, axis=1)

    def sees(i: Places, j: Places) -> Array:
        near = (j.position < sinks) | (j.position > i.position - window)
        return _earlier(i, j) & (j.position >= 0) & near

    places = jax.tree.map(lambda x: jnp.broadcast_to(x, q.shape[:2]), places)
    held = Places(jnp.zeros((batch, room), int), in_slots(start))
    keys = jax.tree.map(lambda *parts: jnp.concatenate(parts, axis=1), held, places)
    k, v = (
        jnp.concatenate([state[name].astype(new.dtype), new], axis=1)
        for name, new in zip(CACHES, (k, v), strict=True)
    )
    last = jnp.where(keys.document == places.document[:, -1:], keys.position, -1)
    count = last.max(axis=1) + 1
    source = (last[:, None] == in_slots(count)[..., None]).argmax(axis=2)[..., None, None]
    after = {
        name: jnp.take_along_axis(x, source, 1) for name, x in zip(CACHES, (k, v), strict=True)
    }
    return _attend(q, k, v, places, keys, sees, room), after | {"position": count}


def _earlier(i: Places, j: Places) -> Array:
    return (j.document == i.document) & (j.position <= i.position)


def _attend(
    q: Array, k: Array, v: Array, queries: Places, keys: Places, sees: Sees, offset: int | None
) -> Array:
    """A group of queries skips the keys after its own, if those are known to be at `offset`."""

    def block(k: Array, v: Array, keys: Places, given: tuple[Array, Places]) -> Array:
        q, queries = given
        seen = sees(Places(*(x[:, :, None] for x in queries)), Places(*(x[:, None] for x in keys)))
        return jax.nn.dot_product_attention(q, k, v, mask=seen[:, None])

    length, reads = q.shape[1], []
    group = length if offset is None else max(QUERY_BLOCK, math.ceil(length / MOST_GROUPS))
    for first in range(0, length, group):
        end = None if offset is None else offset + first + group
        attend = functools.partial(block, *_between((k, v, keys), 0, end))
        given = _between((q, queries), first, first + group)
        reads.append(attend(given) if length <= KEPT_LENGTH else _in_blocks(attend, given))
    return jnp.concatenate(reads, axis=1)


def _between[T](tree: T, first: int, end: int | None) -> T:
    return jax.tree.map(lambda x: x[:, first:end], tree)


def _in_blocks(attend: Callable[..., Array], given: tuple[Array, Places]) -> Array:
    length = given[0].shape[1]
    if (blocks := math.ceil(length / LONGEST_BLOCK)) == 1:
        return jax.checkpoint(attend)(given)

    def cut(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % blocks), *[(0, 0)] * (x.ndim - 2)])
        return rearrange(x, "b (n t) ... -> n b t ...", n=blocks)

    reads = lax.map(jax.checkpoint(attend), jax.tree.map(cut, given))
    return rearrange(reads, "n b t ... -> b (n t) ...")[:, :length]
