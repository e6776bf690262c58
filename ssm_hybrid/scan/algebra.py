"""Small dense linear algebra, batched over leading axes."""

import dataclasses
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_SUBSTITUTION_LIMIT = 16


def sibling_blocks(position: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Tiles the strict lower triangle with squares of side 1, 2, 4, …; yields (side, their mask)."""
    row, column = position[:, None], position
    for level in range(int(position.max()).bit_length()):
        yield 1 << level, ((row ^ column) >> level == 1) & (row > column)


@dataclasses.dataclass(frozen=True)
class Algebra:
    """Matrix operations at one matmul precision."""

    precision: lax.PrecisionLike

    def dot(self, a: jax.Array, b: jax.Array) -> jax.Array:
        return jnp.einsum("...ij,...jk->...ik", a, b, precision=self.precision)

    def scale_rows(self, weights: jax.Array, x: jax.Array) -> jax.Array:
        if weights.shape[-1] == 1:
            weights = jnp.matmul(weights, np.ones((1, x.shape[-1]), x.dtype), precision="highest")
        return weights * x

    def invert(self, lower: jax.Array) -> jax.Array:
        """(I + lower)⁻¹ for a strictly lower triangular matrix."""
        size = lower.shape[-1]
        if size <= _SUBSTITUTION_LIMIT:
            rows: list[jax.Array] = []
            for i, unit in enumerate(np.eye(size, dtype=lower.dtype)):
                row = unit + jnp.zeros_like(lower[..., 0, :])
                for j in range(i):
                    row -= lower[..., i, j : j + 1] * rows[j]
                rows.append(row)
            return jnp.stack(rows, -2)
        half = -(-size // 2)
        lower = jnp.pad(lower, [(0, 0)] * (lower.ndim - 2) + [(0, size % 2)] * 2)
        top, bottom = self.invert(jnp.stack([lower[..., :half, :half], lower[..., half:, half:]]))
        corner = -self.dot(self.dot(bottom, lower[..., half:, :half]), top)
        return jnp.block([[top, jnp.zeros_like(top)], [corner, bottom]])[..., :size, :size]

    def solve(self, lower: jax.Array, inverse: jax.Array, rhs: jax.Array) -> jax.Array:
        """(I + lower)⁻¹ rhs, with derivatives that never pass through the making of `inverse`."""
        return lax.custom_linear_solve(
            lambda x: x + self.dot(lower, x),
            rhs,
            solve=lambda _, x: self.dot(inverse, x),
            transpose_solve=lambda _, x: self.dot(inverse.mT, x),
        )
