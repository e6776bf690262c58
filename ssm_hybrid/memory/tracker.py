"""Follows a changing matrix's top singular subspace, with no SVD in the step."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ssm_hybrid.memory.geometry import Subspace, check_rank, top_subspace, without_rounding
from ssm_hybrid.memory.orthogonal import gram_schmidt, jacobi, matmul, peak


@dataclasses.dataclass(frozen=True)
class Tracker:
    """Subspace iteration from the last step's answer, then Rayleigh–Ritz.

    It keeps n = rank + spare directions. On a d × d matrix a step costs O(d²n), and each
    iteration shrinks the error in the top `rank` by about (σ_{n+1} / σ_rank)².
    """

    rank: int
    spare: int = 3
    iterations: int = 2

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if not isinstance(value, int | np.integer) or value < 1:
                raise ValueError(f"{name} must be a whole number of at least 1, not {value!r}")

    def empty(self, shape: tuple[int, ...]) -> Subspace:
        """The subspace of a zero matrix."""
        check_rank(self.rank, shape)
        count = self.rank + self.spare
        return Subspace(jnp.zeros((shape[1], count)), jnp.zeros(count))

    def start(self, matrix: Array) -> Subspace:
        """The subspace of any matrix, by one full SVD."""
        return top_subspace(jax.lax.stop_gradient(matrix), self.rank, self.spare)

    @functools.partial(jax.jit, static_argnums=0)
    def step(self, last: Subspace, matrix: Array, key: Array | None = None) -> Subspace:
        """The subspace of `matrix`, which is near the one that gave `last`. It has no gradient.

        Give the `key` of a write u·keyᵀ: iteration alone is slow to find a direction that is
        orthogonal to all it holds.
        """
        check_rank(self.rank, matrix.shape)
        last, matrix, key = jax.lax.stop_gradient((last, matrix, key))
        scale = peak(matrix)
        matrix /= scale
        guesses = np.random.default_rng(0).standard_normal(last.basis.shape, np.float32)
        rows = jnp.where(last.spectrum == 0, guesses, last.basis).T
        if key is not None:
            rows = jnp.vstack([rows, key / peak(key)])
        rows = jax.lax.fori_loop(
            0,
            self.iterations,
            lambda _, rows: gram_schmidt(matmul(matmul(rows, matrix.T), matrix)),
            gram_schmidt(rows),
        )
        spectrum, rotation = jacobi(matmul(rows, matrix.T))
        count = len(last.spectrum)
        return without_rounding(matmul(rotation[:count], rows).T, scale * spectrum[:count])
