"""How alike two representations of the same samples are. Each is [samples, features]."""

import numpy as np
from numpy.typing import ArrayLike

BLOCK = 256  # samples whose similarities to all the others are held at once


def mutual_knn(x: ArrayLike, y: ArrayLike, k: int = 10) -> float:
    """The share of a sample's k nearest others, by cosine, that both agree on.

    Chance is k / (samples − 1). It is NaN if either is constant, where ties would decide.
    """
    x, y = _paired(x, y)
    if not 1 <= k < len(x):
        raise ValueError(f"k must lie between 1 and {len(x) - 1}, the other samples; it is {k}")
    if not (_varies(x) and _varies(y)):
        return np.nan
    return shared_share(neighbours(x, k), neighbours(y, k))


def neighbours(x: np.ndarray, k: int) -> np.ndarray:
    """The indices of each sample's k nearest others, in no order."""
    x = x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-30)

    def of_block(first: int) -> np.ndarray:
        similarity = x[first : first + BLOCK] @ x.T
        np.fill_diagonal(similarity[:, first:], -np.inf)
        return np.argpartition(similarity, -k, axis=1)[:, -k:].copy()

    return np.concatenate([of_block(first) for first in range(0, len(x), BLOCK)])


def shared_share(first: np.ndarray, second: np.ndarray) -> float:
    """`mutual_knn` from two results of `neighbours`, which many comparisons can reuse."""
    return float((first[:, :, None] == second[:, None]).any(axis=2).mean())


def linear_cka(x: ArrayLike, y: ArrayLike) -> float:
    """‖XᵀY‖² / (‖XᵀX‖ ‖YᵀY‖) with centred columns, or NaN if either is constant."""
    x, y = _paired(x, y)
    if not (_varies(x) and _varies(y)):
        return np.nan
    x, y = x - x.mean(axis=0), y - y.mean(axis=0)
    return float(np.linalg.norm(x.T @ y) ** 2 / np.linalg.norm(x.T @ x) / np.linalg.norm(y.T @ y))


def _varies(x: np.ndarray) -> bool:
    return bool(np.isfinite(x).all() and np.ptp(x, axis=0).any())


def _paired(x: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
    if x.ndim != 2 or y.ndim != 2 or len(x) != len(y):
        raise ValueError(f"both must be [samples, features] alike, not {x.shape} and {y.shape}")
    return x, y
