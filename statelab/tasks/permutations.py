"""The group S5, with its 120 permutations numbered in lexicographic order."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

PERMUTATIONS = np.array(list(itertools.permutations(range(5))))
ORDER = len(PERMUTATIONS)
_CODES = 5 ** np.arange(4, -1, -1)
# PRODUCT[a, b] is a∘b, which takes i to a[b[i]].
PRODUCT = np.searchsorted(PERMUTATIONS @ _CODES, PERMUTATIONS[:, PERMUTATIONS] @ _CODES)
SWAPS = np.flatnonzero((np.arange(5) != PERMUTATIONS).sum(axis=1) == 2)


@jax.jit
def running_products(elements: Array, start: Array | int = 0) -> Array:
    """state ← state∘element, by default from the identity."""

    def step(state: Array, element: Array) -> tuple[Array, Array]:
        state = jnp.asarray(PRODUCT)[state, element]
        return state, state

    return lax.scan(step, jnp.full_like(elements[0], start), elements)[1]
