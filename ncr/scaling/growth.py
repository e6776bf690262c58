"""The growth equation dg/dr = a·g^β, with g = 1 at the first pass, and what follows from it."""

import dataclasses
import math

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Growth:
    """U = I·(1 + r/R*)^α, where r = R − 1.

    >>> law = Growth(beta=0.5, rate=2.0)
    >>> law.alpha, law.scale, round(float(law(3)), 9)
    (2.0, 1.0, 9.0)
    """

    beta: float
    rate: float = 1.0  # a
    base: float = 1.0  # I

    def __post_init__(self) -> None:
        if not (0 <= self.beta < 1 and self.rate > 0 and self.base > 0):
            raise ValueError(f"the growth equation needs 0 ≤ β < 1, a > 0 and I > 0, not {self}")

    def __call__(self, depths: ArrayLike) -> np.ndarray:
        return self.base * np.exp(self.alpha * np.log1p((np.asarray(depths) - 1) / self.scale))

    @property
    def alpha(self) -> float:
        """The exponent at great depth."""
        return 1 / (1 - self.beta)

    @property
    def scale(self) -> float:
        """R*, in added passes."""
        return self.alpha / self.rate

    def elasticity(self, depths: ArrayLike) -> np.ndarray:
        """d log U / d log r."""
        added = np.asarray(depths) - 1
        return self.alpha * added / (added + self.scale)

    def crossover(self, share: float = 0.5) -> float:
        """The depth at which the elasticity reaches this share of α."""
        if not 0 <= share < 1:
            raise ValueError(f"the elasticity reaches only shares in [0, 1) of α, not {share}")
        return 1 + share * self.scale / (1 - share)

    @property
    def superlinear_beyond(self) -> float:
        """The depth at which the elasticity passes 1."""
        return 1 + 1 / (self.rate * self.beta) if self.beta else math.inf
