"""Instruments that predict, from a written operator alone, how deep it can be read.

They work in NumPy's float64. U spans the entities and V the rest of the space.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np
from scipy import optimize, special

COSINE_BAR = 0.9


@dataclasses.dataclass(frozen=True)
class Probe:
    """The blocks of an operator Z: A = UᵀZU, C = VᵀZU, D = VᵀZV, and the true cycle Π."""

    A: np.ndarray
    C: np.ndarray
    D: np.ndarray
    cycle: np.ndarray

    @classmethod
    def of(cls, Z: np.ndarray, ideal: np.ndarray, K: int) -> "Probe":
        """`ideal` takes each key to its value, and the rest of the space to zero.

        A Z that is not finite is probed as zero.
        """
        Z, ideal = np.asarray(Z, np.float64), np.asarray(ideal, np.float64)
        Z = Z if np.isfinite(Z).all() else np.zeros_like(Z)
        U, V = np.split(np.linalg.svd(ideal)[0], [K], axis=1)
        return cls(U.T @ Z @ U, V.T @ Z @ U, V.T @ Z @ V, U.T @ ideal @ U)

    @property
    def scale(self) -> float:
        """The c for which cΠ is nearest to A."""
        return float(np.vdot(self.A, self.cycle) / np.vdot(self.cycle, self.cycle))

    @property
    def scale_corrected_residual(self) -> float:
        fit = self.scale * self.cycle
        return float(np.linalg.norm(self.A - fit) / np.linalg.norm(fit)) if self.scale else math.inf

    @property
    def eigenvalues(self) -> np.ndarray:
        return np.linalg.eigvals(self.A)

    @property
    def phase_residual(self) -> float:
        """The largest distance from an eigenvalue's phase to its matched root of unity."""
        K = len(self.A)
        phases = np.exp(1j * np.angle(self.eigenvalues))
        distance = np.abs(phases[:, None] - np.exp(2j * np.pi * np.arange(K) / K))
        return float(distance[optimize.linear_sum_assignment(distance)].max())

    @property
    def effective_rank(self) -> float:
        sizes = np.linalg.svdvals(self.A)
        return float(np.exp(special.entr(sizes / sizes.sum()).sum())) if sizes.any() else 0.0

    def predicted_cosines(self, depths: Sequence[int]) -> np.ndarray:
        """The mean cosine of A^h·a to Π^h·a over a basis that Π permutes, ignoring leakage."""
        # Equal parts of each of Π's eigenvectors make a vector whose orbit is orthonormal.
        orbit = [np.linalg.eig(self.cycle).eigenvectors.sum(axis=1).real / np.sqrt(len(self.A))]
        for _ in range(len(self.A) - 1):
            orbit.append(self.cycle @ orbit[-1])
        basis = np.array(orbit)
        reads, targets = (float64_read(M, basis, depths) for M in (self.A, self.cycle))
        return np.sum(reads * targets, axis=-1).mean(axis=-1)

    @property
    def trust_constants(self) -> tuple[float, float, float]:
        """a, r and c: the spectral norms of A, D and C over A's least singular value."""
        least = np.linalg.svdvals(self.A)[-1]
        norms = (np.linalg.svdvals(M).max(initial=0) for M in (self.A, self.D, self.C))
        a, r, c = (float(norm / least) if least else math.inf for norm in norms)
        return a, r, c

    def leakage_bound(self, h: int) -> float:
        """T(h) = c·(a^h - r^h)/(a - r), which bounds the part of a read outside U."""
        a, r, c = self.trust_constants
        if c in (0, math.inf):
            return c
        # As a geometric sum, which neither cancels when a ≈ r nor subtracts two infinities.
        larger, ratio = max(a, r), max(min(a, r) / max(a, r), 1e-300)
        terms = h * special.exprel(h * math.log(ratio)) / special.exprel(math.log(ratio))
        with np.errstate(over="ignore"):
            return float(c * np.float64(larger) ** (h - 1) * terms)


def leaky_cosines(
    Z: np.ndarray, ideal: np.ndarray, entities: np.ndarray, depths: Sequence[int]
) -> np.ndarray:
    """The entities' mean cosine under the whole of Z: what leaks out of U, and what flows back.

    Z and `ideal` are [episodes, d, d], and `entities` [episodes, K, d].
    """
    reads, targets = (float64_read(M, entities, depths) for M in (np.nan_to_num(Z), ideal))
    return np.sum(reads * targets, axis=-1).mean(axis=(0, 2))


def hold_horizon(phase_residual: float, K: int) -> tuple[float, float]:
    """The depths at which the cosine meets the bar if every mode drifts, and if only one does."""
    one_mode = 1 - (1 - COSINE_BAR) * K
    angles = math.acos(COSINE_BAR), math.acos(max(one_mode, -1)) if K <= 20 else math.inf
    first, last = (angle / phase_residual if phase_residual else math.inf for angle in angles)
    return first, last


def predicted_class(phase_residual: float, K: int, h: int) -> str:
    first, last = hold_horizon(phase_residual, K)
    return "PREDICTED-HOLD" if h < first else "PREDICTED-FAIL" if h > last else "STRADDLE"


def trust_label(leakage_bound: float, shadow_gap: float) -> str:
    """`shadow_gap` is the difference in cosine between the read and its float64 shadow."""
    if leakage_bound <= 0.2:
        return "RULE-TRUSTED"
    return "SHADOW-VERIFIED" if shadow_gap <= 0.005 else "UNTRUSTED"


def float64_read(Z: np.ndarray, q: np.ndarray, depths: Sequence[int]) -> np.ndarray:
    """The direction of Z^h q: Z [..., d, d] and q [..., Q, d] -> [..., depths, Q, d].

    It shares no code with `power_read`, whose shadow it is.
    """

    def unit(x: np.ndarray, axis: int | tuple[int, int]) -> np.ndarray:
        return x / np.maximum(np.linalg.norm(x, axis=axis, keepdims=True), 1e-300)

    squares = [unit(np.asarray(Z, np.float64).mT, (-2, -1))]
    reached, x, done = {}, np.asarray(q, np.float64), 0
    for depth in sorted(map(int, depths)):
        for place in range((depth - done).bit_length()):
            if place == len(squares):
                squares.append(unit(squares[-1] @ squares[-1], (-2, -1)))
            if (depth - done) >> place & 1:
                x = x @ squares[place]
        x = unit(x, -1)
        reached[depth], done = x, depth
    return np.stack([reached[depth] for depth in depths], axis=-3)
