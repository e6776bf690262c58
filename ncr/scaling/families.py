"""The rival families.

Each is linear in its coefficients, for U or for log U, once at most one `shape` is fixed. Its
columns are measured from the first fitted depth, which keeps the fit well conditioned wherever the
window lies; `parameters` turns the coefficients into the formula's own.
"""

import abc
from typing import Any, NamedTuple

import numpy as np

FLATTEST = -9.0  # the shape at which a bend is too slight to see


class Window(NamedTuple):
    """The first and last fitted depths."""

    first: float
    last: float

    @property
    def span(self) -> float:
        return self.last - self.first

    def share(self, depths: Any) -> Any:
        return (depths - self.first) / self.span


class Family(abc.ABC):
    name: str
    formula: str
    size: int  # the number of parameters
    in_logs = True  # the columns add up to log U, not to U
    needs_positive_depths = False
    least_depths: int

    @abc.abstractmethod
    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        """Those beside the constant. Only the last may depend on the shape."""

    def shapes(self, distinct: np.ndarray) -> tuple[float, float]:
        """The least and greatest shape for these depths."""
        return 0.0, 0.0

    @abc.abstractmethod
    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        """From the coefficients c [columns + 1, ...]."""


class Power(Family):
    name, formula, size, least_depths = "power", "I·R^alpha", 2, 3
    needs_positive_depths = True

    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        return [np.log(depths / window.first)]

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        return {"I": np.exp(c[0] - c[1] * np.log(window.first)), "alpha": c[1]}


class Logarithmic(Power):
    name, formula, in_logs = "logarithmic", "I·(1 + c·ln R)", False

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        base = c[0] - c[1] * np.log(window.first)
        return {"I": base, "c": c[1] / base}


class BrokenPower(Power):
    name, size, least_depths = "broken-power", 4, 6
    formula = "I·R^alpha, then in proportion to R^alpha_after beyond R_break"

    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        return [*super().columns(depths, window, shape), np.maximum(np.log(depths) - shape, 0)]

    def shapes(self, distinct: np.ndarray) -> tuple[float, float]:
        # Three depths on each side, so that the second slope cannot serve one outlier.
        return np.log(distinct[2]), np.log(distinct[-3])

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        after = {"alpha_after": c[1] + c[2], "R_break": np.exp(shape)}
        return super().parameters(c, window, shape) | after


class Exponential(Family):
    name, formula, size, least_depths = "exponential", "I·exp(lambda·(R − 1))", 2, 3

    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        return [window.share(depths)]

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        return {"I": np.exp(c[0] + c[1] * window.share(1)), "lambda": c[1] / window.span}


class ShiftedPower(Family):
    """The growth equation's solution. It is a power at R* = 1, and exponential as R* grows."""

    name, formula, size, least_depths = "shifted-power", "I·(1 + (R − 1)/R_star)^alpha", 3, 4

    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        return [np.log1p(np.exp(shape) * window.share(depths)) / np.log1p(np.exp(shape))]

    def shapes(self, distinct: np.ndarray) -> tuple[float, float]:
        # exp(shape) is the span over R* + r at the first depth, and R* must stay above 0.
        nearest = max(distinct[0] - 1, 0) + 1e-3 * min(1, distinct[1] - distinct[0])
        sharpest = np.log(np.ptp(distinct) / nearest)
        return FLATTEST + min(sharpest, 0), sharpest

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        (at_one,) = self.columns(np.ones(()), window, shape)
        return {
            "I": np.exp(c[0] + c[1] * at_one),
            "alpha": c[1] / np.log1p(np.exp(shape)),
            "R_star": window.span * np.exp(-shape) - (window.first - 1),
        }


class Saturating(Family):
    name, size, least_depths, in_logs = "saturating", 3, 4, False
    formula = "limit + (I − limit)·exp(−(R − 1)/tau)"

    def columns(self, depths: np.ndarray, window: Window, shape: Any) -> list[np.ndarray]:
        return [np.expm1(-np.exp(shape) * window.share(depths)) / np.expm1(-np.exp(shape))]

    def shapes(self, distinct: np.ndarray) -> tuple[float, float]:
        # At the sharpest, the curve has arrived by the second depth.
        return FLATTEST, np.log(10 * np.ptp(distinct) / (distinct[1] - distinct[0]))

    def parameters(self, c: np.ndarray, window: Window, shape: Any) -> dict[str, Any]:
        (at_one,) = self.columns(np.ones(()), window, shape)
        return {
            "I": c[0] + c[1] * at_one,
            "limit": c[0] - c[1] / np.expm1(-np.exp(shape)),
            "tau": window.span * np.exp(-shape),
        }


FAMILIES = {
    family.name: family()
    for family in (Power, ShiftedPower, Exponential, Logarithmic, Saturating, BrokenPower)
}
