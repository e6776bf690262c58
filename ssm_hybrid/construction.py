"""A hybrid built by hand: reflections track a permutation, and an index recalls by its code.

The state is one permutation matrix. The index has a row for every binding and distractor: the
key's codeword, the address as a permutation matrix, and the value's bits.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

KEY_BITS, VALUE_BITS = 24, 8
# Codewords differ in two signs or more, and so lose 4; doubled tags differ in two rows, and lose 4.
MARGIN, TAG_WEIGHT = 4, 2


def reflections(permutations: np.ndarray) -> np.ndarray:
    """For permutations [n, d], unit vectors u [n, d − 1, d] whose I − 2uuᵀ multiply to each.

    A zero vector fills a slot that is not needed.
    """
    count, size = permutations.shape
    normals = np.zeros((count, size - 1, size))
    for normal, wanted in zip(normals, permutations, strict=True):
        so_far = list(range(size))
        for i in range(size - 1):
            if (j := so_far.index(wanted[i])) != i:
                so_far[i], so_far[j] = so_far[j], so_far[i]
                normal[i, [i, j]] = 0.5**0.5, -(0.5**0.5)
    return normals


@jax.jit
def track(state: Array, normals: Array) -> tuple[Array, Array]:
    """Apply each token's reflections, [T, d − 1, d], in the state's own precision.

    Snapping to the nearest permutation after each token keeps rounding from building up. Returns
    the last state, and the permutation after each token.
    """

    def step(state: Array, token: Array) -> tuple[Array, Array]:
        for u in token:
            state -= 2 * jnp.sum(state * u, axis=1, keepdims=True) * u
        nearest = state.argmax(axis=0)
        return jax.nn.one_hot(nearest, len(state), axis=0, dtype=state.dtype), nearest

    return lax.scan(step, state, normals.astype(state.dtype))


@jax.jit
def write(keys: Array, addresses: Array, values: Array) -> Array:
    """The index's rows, in int8, for keys below 2^24, permutations [n, d] and values below 256."""
    tags = jax.nn.one_hot(addresses, addresses.shape[1], axis=1).reshape(len(keys), -1)
    return jnp.hstack([_codewords(keys), tags, _signs(values, VALUE_BITS)], dtype=jnp.int8)


def read(state: Array, index: Sequence[Array], keys: Array) -> Array:
    """The value bound to each key at the state's address, by one softmax over all of the index."""
    tag = TAG_WEIGHT * state.ravel().astype(jnp.float32)
    queries = jnp.hstack([_codewords(keys), jnp.tile(tag, (len(keys), 1))])
    # Sharp enough that all the other rows together weigh a thousandth of the match.
    sharpness = np.log(1000 * sum(map(len, index))) / MARGIN
    totals, bits = zip(*(_attend(sharpness * queries, rows) for rows in index), strict=True)
    mean = jnp.einsum("pq,pqb->qb", jax.nn.softmax(jnp.stack(totals), axis=0), jnp.stack(bits))
    return (mean > 0) @ 2 ** jnp.arange(VALUE_BITS)


@jax.jit
def _attend(queries: Array, rows: Array) -> tuple[Array, Array]:
    patterns, bits = jnp.split(rows.astype(jnp.float32), [queries.shape[1]], axis=1)
    scores = jnp.dot(queries, patterns.T, precision="highest")
    return jax.nn.logsumexp(scores, axis=1), jax.nn.softmax(scores, axis=1) @ bits


def _codewords(keys: Array) -> Array:
    """A key's bits and their parity."""
    signs = _signs(keys, KEY_BITS)
    return jnp.column_stack([signs, signs.prod(axis=1)])


def _signs(numbers: Array, bits: int) -> Array:
    return 2 * (numbers[:, None] >> jnp.arange(bits) & 1) - 1
