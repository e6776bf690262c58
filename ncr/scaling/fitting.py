"""One family's maximum-likelihood fit, under additive or multiplicative errors."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import optimize

from ncr.scaling.curve import RESAMPLES, CannotFit, Curve, Estimate
from ncr.scaling.families import FAMILIES, Family, Window

ERRORS = ("multiplicative", "additive")
RESOLUTION = 1e-9  # relative errors below this are rounding, and do not rank exact fits
TINY = 1e-300
_STARTS = 48


@dataclasses.dataclass(frozen=True)
class Model:
    """A family on a window. `theta` [..., n] holds its coefficients, and last its shape."""

    family: Family
    window: Window

    def design(self, depths: np.ndarray, shape: Any) -> list[np.ndarray]:
        return [np.ones_like(depths), *self.family.columns(depths, self.window, shape)]

    def linear(self, theta: np.ndarray, depths: np.ndarray) -> np.ndarray:
        columns = self.design(depths, theta[..., -1:])
        return sum(theta[..., i, None] * column for i, column in enumerate(columns))  # type: ignore[return-value]

    def predict(self, theta: np.ndarray, depths: np.ndarray) -> np.ndarray:
        linear = self.linear(theta, depths)
        return np.exp(np.clip(linear, -690, 300)) if self.family.in_logs else linear

    def parameters(self, theta: np.ndarray) -> dict[str, Any]:
        with np.errstate(all="ignore"):  # I lies at depth 1, which may be far outside the window
            return self.family.parameters(theta.T[:-1], self.window, theta.T[-1])


@dataclasses.dataclass(frozen=True)
class Fit:
    model: Model
    errors: str
    curve: Curve = dataclasses.field(repr=False)
    theta: np.ndarray = dataclasses.field(repr=False)

    @property
    def name(self) -> str:
        return self.model.family.name

    def __call__(self, depths: Any) -> np.ndarray:
        return self.model.predict(self.theta, np.asarray(depths, float))

    @property
    def parameters(self) -> dict[str, float]:
        return {name: float(value) for name, value in self.model.parameters(self.theta).items()}

    @functools.cached_property
    def intervals(self) -> dict[str, Estimate]:
        draws = self.model.parameters(self.draws)
        return {name: Estimate.of(value, draws[name]) for name, value in self.parameters.items()}

    def residuals(self, curve: Curve) -> np.ndarray:
        """In logarithms, if the errors are multiplicative."""
        predicted = self(curve.depths)
        if self.errors == "additive":
            return curve.values - predicted
        return np.log(curve.values) - np.log(np.maximum(predicted, TINY))

    @functools.cached_property
    def sigma(self) -> float:
        unit = abs(self.curve.values).max() if self.errors == "additive" else 1
        return max(float(np.sqrt(np.mean(self.residuals(self.curve) ** 2))), RESOLUTION * unit)

    def log_likelihood(self, curve: Curve) -> float:
        """The density is that of U under both error models: hence the Jacobian of log U."""
        jacobian = 0 if self.errors == "additive" else np.log(curve.values).sum()
        with np.errstate(over="ignore"):
            squares = np.sum((self.residuals(curve) / self.sigma) ** 2)
        return float(-(squares + len(curve) * np.log(2 * np.pi * self.sigma**2)) / 2 - jacobian)

    @functools.cached_property
    def aicc(self) -> float:
        n, k = len(self.curve), self.model.family.size + 1
        return -2 * self.log_likelihood(self.curve) + 2 * k * n / (n - k - 1)

    @functools.cached_property
    def draws(self) -> np.ndarray:
        """Bootstrap values of `theta`.

        Each resample searches all shapes afresh, and takes one Gauss-Newton step in the
        coefficients. That step is exact when errors and columns are on the same scale.
        """
        depths, family = self.curve.depths, self.model.family
        weights = self._weights(self(depths))
        blocks = self.curve.resampled_errors(self.residuals(self.curve), family.size, RESAMPLES, 0)
        first, shapes = next(blocks), _shapes(family, self.curve)
        if len(shapes) > 1:
            reach = np.quantile(abs(first @ np.linalg.pinv(self._jacobian())[-1]), 0.95)
            near = self.theta[-1] + reach * np.linspace(-2.5, 2.5, 101)
            shapes = np.union1d(shapes, near.clip(shapes[0], shapes[-1]))
        solve = _solver(self.model, depths, weights, shapes)
        fitted = weights * self.model.linear(self.theta, depths)
        return np.concatenate([solve(fitted + e) for e in itertools.chain([first], blocks)])

    def _weights(self, values: np.ndarray) -> np.ndarray:
        """The slope of the errors' scale against the columns' scale, at these values."""
        in_logs = self.model.family.in_logs
        if in_logs == (self.errors == "multiplicative"):
            return np.ones_like(values)
        return np.maximum(values, 0) if in_logs else 1 / np.maximum(values, 1e-150)

    def _jacobian(self) -> np.ndarray:
        depths, shape, step = self.curve.depths, self.theta[-1], 1e-6
        *fixed, last = self.model.design(depths, shape + np.array([[-step], [0], [step]]))
        below, at, above = np.broadcast_to(last, (3, len(depths)))
        columns = [*fixed, at, self.theta[-2] * (above - below) / (2 * step)]
        return (self._weights(self(depths)) * np.array(columns)).T


def fit(curve: Curve, family: str, errors: str | None = None) -> Fit:
    """The family's fit under one error model or, by default, under the likelier."""
    chosen = FAMILIES[family]
    curve.require(chosen.size + 3, chosen.least_depths)  # fewer rows have no AICc
    if chosen.needs_positive_depths:
        curve.require_positive_depths()
    positive = curve.values > 0
    mostly_positive = positive.sum() >= len(curve) / 2 or curve.means().values.min() > 0
    if errors == "multiplicative" or (chosen.in_logs and not mostly_positive):
        curve.require_positive_values()
    if np.ptp(curve.values) == 0:
        raise CannotFit(f"every value is {curve.values[0]:g}, so there is no curve to fit")
    models = [errors] if errors else ERRORS if positive.all() else ["additive"]
    return min((_fit(curve, chosen, model) for model in models), key=lambda found: found.aicc)


def _fit(curve: Curve, family: Family, errors: str) -> Fit:
    if errors not in ERRORS:
        raise ValueError(f"errors must be {' or '.join(ERRORS)}, not {errors!r}")
    model, shapes = Model(family, Window(*curve.depths[[0, -1]])), _shapes(family, curve)
    at = functools.partial(Fit, model, errors, curve)

    # The start is the best of all shapes, with the fit linearised about the data.
    near = curve if curve.values.min() > 0 else curve.means()
    weights = at(shapes)._weights(near.values)
    target = np.log(np.maximum(near.values, TINY)) if family.in_logs else near.values
    inside = (shapes[1:] + shapes[:-1]) / 2 if len(shapes) > 1 else shapes
    (start,) = _solver(model, near.depths, weights, inside)((weights * target)[None])
    if errors == "multiplicative" and (lowest := model.predict(start, curve.depths).min()) <= 0:
        start[0] += curve.values.min() - lowest

    # MINPACK takes no bounds, so it moves an angle whose sine spans the shapes.
    middle, radius = (shapes[-1] + shapes[0]) / 2, (shapes[-1] - shapes[0]) / 2
    start[-1] = np.arcsin((start[-1] - middle) / (radius or 1))

    def bounded(free: np.ndarray) -> Fit:
        return at(np.append(free[:-1], middle + radius * np.sin(free[-1])))

    def jacobian(free: np.ndarray) -> np.ndarray:
        return -bounded(free)._jacobian() * np.append(
            np.ones(len(free) - 1), radius * np.cos(free[-1])
        )

    free, *_ = optimize.leastsq(
        lambda free: bounded(free).residuals(curve),
        start,
        Dfun=jacobian,
        xtol=1e-12,
        maxfev=200,
        full_output=True,  # which also keeps it from warning when a hopeless family stalls
    )
    return bounded(free)


def _shapes(family: Family, curve: Curve) -> np.ndarray:
    least, greatest = family.shapes(curve.distinct)
    return np.linspace(least, greatest, _STARTS if greatest > least else 1)


def _solver(
    model: Model, depths: np.ndarray, weights: np.ndarray, shapes: np.ndarray
) -> Callable[[np.ndarray], np.ndarray]:
    """Least squares of weighted targets [sets, rows] over all shapes at once; it gives `theta`."""
    *constant, varying = model.design(depths, shapes[:, None])
    fixed, last = weights * np.array(constant), weights * np.atleast_2d(varying)
    inverse = np.linalg.pinv(fixed)
    overlap = last @ inverse
    last -= overlap @ fixed
    lengths = np.maximum(np.linalg.norm(last, axis=1), 1e-150)
    last /= lengths[:, None]

    def solve(targets: np.ndarray) -> np.ndarray:
        projections = targets @ last.T
        best = abs(projections).argmax(axis=1)
        gain = projections[np.arange(len(best)), best] / lengths[best]
        others = targets @ inverse - gain[:, None] * overlap[best]
        return np.column_stack([others, gain, shapes[best]])

    return solve
