"""Masks and packed documents."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike


def blank(x: jax.Array, keep: jax.Array | None, fill: ArrayLike = 0) -> jax.Array:
    """`x` [B, T, ...] with `fill` wherever `keep` [B, T] is false, even if `x` is NaN there."""
    if keep is None:
        return x
    return jnp.where(keep.reshape(*keep.shape, *[1] * (x.ndim - keep.ndim)), x, fill)


def document_starts(segment_ids: jax.Array, mask: jax.Array | None) -> jax.Array:
    """True [B, T] at each real token whose id differs from that of the real token before it."""
    if mask is None:
        return jnp.pad(segment_ids[:, 1:] != segment_ids[:, :-1], ((0, 0), (1, 0)))
    latest = lax.cummax(jnp.where(mask, jnp.arange(mask.shape[1]), -1), axis=1)
    previous = jnp.pad(latest[:, :-1], ((0, 0), (1, 0)), constant_values=-1)
    previous_ids = jnp.take_along_axis(segment_ids, jnp.maximum(previous, 0), axis=1)
    return mask & (previous >= 0) & (segment_ids != previous_ids)
