"""Values against depth, and the bootstrap that every interval shares."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

LEVEL = 0.95
RESAMPLES = 1000
LARGEST = 1e100  # of a magnitude or its reciprocal, so that sums of squares stay in range
_NUMBERS_AT_ONCE = 2_000_000


class CannotFit(ValueError):
    """The points are too few, or hold something that the method cannot take."""


class Estimate(NamedTuple):
    """A value and its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, value: float, draws: np.ndarray) -> "Estimate":
        # Order statistics, since interpolating beside an infinite draw gives NaN.
        low, high = np.quantile(draws, [(1 - LEVEL) / 2, (1 + LEVEL) / 2], method="nearest")
        return cls(float(value), float(low), float(high))

    def __str__(self) -> str:
        return f"{self.value:.4g} [{self.low:.4g}, {self.high:.4g}]"


@dataclasses.dataclass(frozen=True)
class Curve:
    """Rows in order of depth. Depths may repeat, and rows of one seed may be correlated."""

    depths: np.ndarray
    values: np.ndarray
    seeds: np.ndarray

    @classmethod
    def of(cls, depths: ArrayLike, values: ArrayLike, seeds: ArrayLike | None = None) -> "Curve":
        x, y = np.asarray(depths, float), np.asarray(values, float)
        labels = np.zeros(x.shape, int) if seeds is None else np.asarray(seeds)
        if x.ndim != 1 or not x.shape == y.shape == labels.shape:
            raise CannotFit("depths, values and seeds must be sequences of one length")
        for name, numbers in (("depth", x), ("value", y)):
            usable = (numbers == 0) | ((abs(numbers) <= LARGEST) & (abs(numbers) >= 1 / LARGEST))
            if not usable.all():
                raise CannotFit(
                    f"the {name} {numbers[~usable][0]:g} is neither 0 "
                    f"nor of a size from {1 / LARGEST:g} to {LARGEST:g}"
                )
        order = np.lexsort((labels, y, x))
        return cls(x[order], y[order], labels[order])

    def __len__(self) -> int:
        return len(self.depths)

    def where(self, chosen: np.ndarray) -> "Curve":
        return Curve(self.depths[chosen], self.values[chosen], self.seeds[chosen])

    @property
    def distinct(self) -> np.ndarray:
        return np.unique(self.depths)

    def means(self) -> "Curve":
        """One row for each depth."""
        depths, first, counts = np.unique(self.depths, return_index=True, return_counts=True)
        means = np.add.reduceat(self.values, first) / counts
        return Curve(depths, means, np.zeros(len(depths), int))

    def require(self, rows: int, depths: int) -> None:
        if len(self) < rows or len(self.distinct) < depths:
            raise CannotFit(
                f"too few points: it needs {rows} rows at {depths} depths, "
                f"and has {len(self)} at {len(self.distinct)}"
            )

    def require_positive_depths(self) -> None:
        if (bad := self.distinct[self.distinct <= 0]).size:
            raise CannotFit(f"it needs depths above 0, and has depth {listed(bad)}")

    def require_positive_values(self) -> None:
        if len(bad := self.where(self.values <= 0)):
            raise CannotFit(
                f"it needs values above 0, and has {listed(np.unique(bad.values))} "
                f"at depth {listed(bad.distinct)}"
            )

    def resampled_errors(
        self, residuals: np.ndarray, fitted: int, count: int, seed: int
    ) -> Iterator[np.ndarray]:
        """`count` new sets of errors, as blocks [sets, rows], after a fit of `fitted` parameters.

        Rows are resampled one by one or, given several seeds, each seed's residuals are rescaled
        as a whole (a wild cluster bootstrap). The noise level is itself redrawn for each set,
        which turns normal intervals into Student's and keeps small samples honest.
        """
        rng, rows = np.random.default_rng(seed), len(self)
        labels, cluster = np.unique(self.seeds, return_inverse=True)
        clustered = 1 < len(labels) < rows
        units, freedom = (len(labels), len(labels) - 1) if clustered else (rows, rows - fitted)
        block = max(1, _NUMBERS_AT_ONCE // rows)
        for done in range(0, count, block):
            sets = min(block, count - done)
            if clustered:
                errors = rng.standard_normal((sets, units))[:, cluster] * residuals
            else:
                errors = rng.choice(residuals - residuals.mean(), (sets, rows))
            yield errors * np.sqrt(units / rng.chisquare(freedom, (sets, 1)))


def listed(numbers: ArrayLike, most: int = 6) -> str:
    items = np.ravel(numbers)
    more = f" and {len(items) - most} more" if len(items) > most else ""
    return ", ".join(f"{number:g}" for number in items[:most]) + more


def slope(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The least-squares slope of y [..., rows] on x [rows]."""
    centred = x - x.mean()
    return y @ centred / (centred @ centred)
