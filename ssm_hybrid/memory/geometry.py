"""Subspaces and the angles between them. NumPy arrays stay in NumPy, and so can be float64.

A basis is [d, r] with orthonormal columns. Its last columns may be zero: those directions are
absent, as all of an empty memory's are.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ssm_hybrid.memory.orthogonal import jacobi, matmul, norm

Array = Any  # of NumPy or JAX
ABSENT_BELOW = 1000  # times the dtype's ε, as a share of the largest singular value


class Subspace(NamedTuple):
    """A matrix's leading right singular vectors [d, n] and singular values [n], largest first."""

    basis: Array
    spectrum: Array


def top_subspace(matrix: Array, rank: int, spare: int = 0) -> Subspace:
    """The top `rank + spare` directions, by a full SVD. Spares that do not exist are absent."""
    check_rank(rank, matrix.shape)
    xp, count = _namespace(matrix), rank + spare
    _, spectrum, rows = xp.linalg.svd(matrix, full_matrices=False)
    missing = (0, max(count - len(spectrum), 0))
    return without_rounding(
        xp.pad(rows[:count].T, [(0, 0), missing]), xp.pad(spectrum[:count], missing)
    )


def without_rounding(basis: Array, spectrum: Array) -> Subspace:
    """Zeroes the directions that only rounding put there."""
    xp = _namespace(basis)
    absent = spectrum <= ABSENT_BELOW * np.finfo(spectrum.dtype).eps * spectrum[0]
    return Subspace(xp.where(absent, 0, basis), xp.where(absent, 0, spectrum))


def principal_angles(a: Array, b: Array) -> Array:
    """The r angles between two bases, smallest first, accurate near both 0 and π/2.

    A direction that only one basis has is at π/2, and one that both lack is at 0.
    """
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"bases must share one shape [d, r], not {a.shape} and {b.shape}")
    check_rank(a.shape[1], (len(a), len(a)))
    xp = _namespace(a, b)
    # An absent direction gets an axis of its own, outside the space.
    a, b = (xp.vstack([x, xp.diag(xp.all(x == 0, axis=0))]).T for x in (a, b))
    product = np.matmul if xp is np else matmul
    overlap = product(b, a.T)
    sines, cosines = (
        np.linalg.svdvals(rows) if xp is np else jacobi(rows)[0]
        for rows in (b - product(overlap, a), overlap)
    )
    return xp.arctan2(sines[::-1], cosines)


def grassmann_distance(a: Array, b: Array) -> Array:
    """The Euclidean norm of the principal angles, in radians."""
    angles = principal_angles(a, b)
    return np.linalg.norm(angles) if _namespace(angles) is np else norm(angles)


def spectral_gap(spectrum: Array, rank: int) -> Array:
    """σ_r − σ_{r+1}, of singular values [..., n] that are largest first. σ_{n+1} counts as 0."""
    count = spectrum.shape[-1]
    check_rank(rank, (count, count))
    return spectrum[..., rank - 1] - (spectrum[..., rank] if rank < count else 0)


def wedin_bound(size: Array, gap: Array) -> Array:
    """The largest sine by which an update of spectral norm `size` can turn the top subspace.

    This is Davis–Kahan for singular vectors: size / (gap − size), and at most 1. The shorter
    size / gap is not a bound, because the update can narrow the gap itself.
    """
    xp, holds = _namespace(size, gap), gap > 2 * size
    return xp.where(holds, size, 1) / xp.where(holds, gap - size, 1)


def check_rank(rank: int, shape: tuple[int, ...]) -> None:
    if len(shape) != 2:
        raise ValueError(f"expected one matrix, not shape {shape}; use vmap for a batch")
    if not isinstance(rank, int | np.integer) or not 1 <= rank <= min(shape):
        raise ValueError(f"rank must be a whole number from 1 to {min(shape)}, not {rank!r}")


def _namespace(*arrays: Array) -> Any:
    return jnp if any(isinstance(array, jax.Array) for array in arrays) else np
