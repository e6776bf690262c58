"""Random keys, which depend on (seed, purpose, step) and never on where a seed runs."""

import zlib

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def derive_key(seed: Array | int, purpose: str, step: Array | int = 0) -> Array:
    root = jax.random.key(jnp.asarray(seed, jnp.uint32), impl="threefry2x32")
    return jax.random.fold_in(key_for(root, purpose), step)


def key_for(key: Array, purpose: str) -> Array:
    return jax.random.fold_in(key, np.uint32(zlib.crc32(purpose.encode())))
