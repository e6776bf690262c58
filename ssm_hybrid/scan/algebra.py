"""Small dense linear algebra, batched over leading axes, in the forms that XLA runs fastest."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from ssm_hybrid.scan.backend import on_cpu

# Above this size, matrix products beat the scalar work of substitution.
_SUBSTITUTION_LIMIT = 16


def row_sums(x: jax.Array) -> jax.Array:
    """[..., n] → [..., 1]. On a CPU, a product with ones is far faster than a short reduction."""
    if not on_cpu():
        return x.sum(-1, keepdims=True)
    return jnp.matmul(x, np.ones((x.shape[-1], 1), x.dtype), precision="highest")


def spread(weights: jax.Array, like: jax.Array) -> jax.Array:
    """Broadcasts [..., 1] to the width of `like`, in such a way that its gradient is `row_sums`."""
    if weights.shape[-1] > 1 or not on_cpu():
        return weights
    return jnp.matmul(weights, np.ones((1, like.shape[-1]), like.dtype), precision="highest")


@dataclasses.dataclass(frozen=True)
class Algebra:
    """Matrix operations at one matmul precision, or on bfloat16 operands with float32 sums."""

    precision: lax.PrecisionLike
    rounds: bool = False
    rounds_results: bool = False

    @property
    def exact(self) -> "Algebra":
        return Algebra(self.precision)

    @property
    def rough(self) -> "Algebra":
        """For a result that is soon rounded anyway, and that the state does not depend on."""
        return dataclasses.replace(self, rounds_results=self.rounds)

    def stored(self, x: Any) -> Any:
        """Arrays that are only ever multiplied, in the dtype that they are multiplied in."""
        return jax.tree.map(lambda x: x.astype(jnp.bfloat16), x) if self.rounds else x

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """a b."""
        return self._product("...ij,...jk->...ik", a, b)

    def dot_rows(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """a bᵀ."""
        if self.rounds:
            return self._product("...ij,...kj->...ik", a, b)
        return _dot_rows(self.precision, a, b)

    def dot_columns(self, a: jax.Array, b: jax.Array) -> jax.Array:
        """aᵀ b."""
        if _transposing_pays(a):
            return self.dot(_transposed(a), b)
        return self._product("...ji,...jk->...ik", a, b)

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        """A gain [K, K], or a diagonal one [K, 1], times a state. Neither is rounded."""
        return gain * state if gain.shape[-1] == 1 else self.exact.dot(gain, state)

    def _product(self, indices: str, a: jax.Array, b: jax.Array) -> jax.Array:
        if self.rounds_results:
            return jnp.einsum(indices, *self.stored((a, b)), precision="default").astype(
                jnp.float32
            )
        if self.rounds:
            return _rounded_product(indices, *self.stored((a, b)))
        return jnp.einsum(indices, a, b, precision=self.precision)

    def invert(self, lower: jax.Array) -> jax.Array:
        """(I + lower)⁻¹ for a strictly lower triangular matrix, by 2×2 blocks.

        Series such as (I − L)(I + L²)(I + L⁴)… are shorter, but explode when keys repeat.
        """
        size = lower.shape[-1]
        if size <= _SUBSTITUTION_LIMIT:
            return _forward_substitution(lower)
        half = -(-size // 2)
        lower = _pad(lower, rows=size % 2, columns=size % 2)
        top, bottom = self.invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        dot = self.exact.dot
        corner = -dot(dot(bottom, lower[..., half:, :half]), top)
        return jnp.block([[_pad(top, rows=0, columns=half)], [corner, bottom]])[..., :size, :size]


@jax.jit
def _forward_substitution(lower: jax.Array) -> jax.Array:
    """Unrolled, it runs across the whole batch at once on any backend, and needs no LAPACK."""
    rows: list[jax.Array] = []
    for i in range(lower.shape[-1]):
        row = -lower[..., i, :]
        for j in range(1, i):
            row -= lower[..., i, j : j + 1] * rows[j]
        rows.append(row)
    return jnp.stack(rows, -2) + np.eye(len(rows), dtype=lower.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _rounded_product(indices: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(indices, a, b, precision="default", preferred_element_type=jnp.float32)


@_rounded_product.defjvp
def _rounded_product_jvp(indices: str, primals: Any, tangents: Any) -> Any:
    """The tangent is rounded, so that a gradient's products get bfloat16 operands too."""
    (a, b), (da, db) = primals, tangents
    product = functools.partial(jnp.einsum, indices, precision="default")
    change = product(da, b) + product(a, db)
    return _rounded_product(indices, a, b), change.astype(jnp.float32)


def _pad(x: jax.Array, rows: int, columns: int) -> jax.Array:
    return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, rows), (0, columns)])


def _transposing_pays(a: jax.Array) -> bool:
    """XLA's CPU kernel for aᵀ b is slow to start, so a small `a` is better transposed first."""
    rows, columns = a.shape[-2:]
    return on_cpu() and rows > 1 and rows * columns <= 2048


def _transposed(a: jax.Array) -> jax.Array:
    """The barriers stop XLA from folding the transpose back into its neighbours."""
    return lax.optimization_barrier(lax.optimization_barrier(a).mT)


def _plain_dot_rows(precision: lax.PrecisionLike, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum("...ij,...kj->...ik", a, b, precision=precision)


_dot_rows = jax.custom_jvp(_plain_dot_rows, nondiff_argnums=(0,))


@_dot_rows.defjvp
def _dot_rows_jvp(precision: lax.PrecisionLike, primals: Any, tangents: Any) -> Any:
    """The product rule, written so that the gradient of `b` comes out as `dot_columns` would."""
    (a, b), (da, db) = primals, tangents
    dot = functools.partial(_plain_dot_rows, precision)
    out = dot(a, b)
    return out, dot(da, b) + (_transposed(dot(db, a)) if _transposing_pays(out) else dot(a, db))
