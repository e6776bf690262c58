"""Small helpers for trees of arrays."""

from typing import Any

import jax
import numpy as np


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def as_arrays(tree: Any) -> Any:
    """Python numbers become arrays of JAX's default types, without touching a device."""
    return jax.tree.map(
        lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), tree
    )


def abstract(tree: Any) -> tuple[Any, tuple]:
    """A tree's structure and shapes, which can key a cache."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


def stacked_shapes(tree: Any, *counts: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((*counts, *x.shape), x.dtype), tree)
