"""Estimators of the coupling β in dU/dR ∝ U^β. They apply to a capability, never to an error."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from ncr.scaling.curve import CannotFit, Curve, Estimate, slope
from ncr.scaling.fitting import Fit, fit
from ncr.scaling.growth import Growth

NEARLY_EXPONENTIAL = 0.995  # the direct fit cannot pass β = 1, so faster growth ends up above this


def direct(curve: Curve) -> float:
    """The default: fit the growth equation's solution, and invert α = 1/(1 − β)."""
    return float(_beta(fit(curve, "shifted-power").parameters["alpha"]))


def interval(shifted: Fit) -> Estimate:
    """β from a fit of the shifted power."""
    alphas = shifted.model.parameters(shifted.draws)["alpha"]
    return Estimate.of(float(_beta(shifted.parameters["alpha"])), _beta(alphas))


def growth(shifted: Fit) -> Growth | None:
    """The growth law of a fitted shifted power, if it lies in the equation's domain."""
    base, alpha, scale = shifted.parameters.values()
    beta = float(_beta(alpha))
    inside = 0 <= beta < NEARLY_EXPONENTIAL and base > 0 and scale > 0
    return Growth(beta, alpha / scale, base) if inside else None


def _beta(alpha: float | np.ndarray) -> np.ndarray:
    """A curve that does not rise has β = −∞, the limit as α falls to 0."""
    with np.errstate(divide="ignore"):
        return 1 - 1 / np.maximum(alpha, 0.0)


def linearisation(curve: Curve) -> float:
    """The β from −3 to 3 that makes U^(1−β) most nearly linear in depth."""
    curve.require(3, 3)
    curve.require_positive_values()
    logs = np.log(curve.values)
    if np.ptp(logs) == 0:
        raise CannotFit("the values do not change")

    def unexplained(beta: float) -> float:
        # Dividing by the largest power keeps every term in range, and leaves R² as it is.
        centred = logs - (logs.max() if beta < 1 else logs.min())
        straightened = centred * special.exprel((1 - beta) * centred)
        return 1 - np.corrcoef(curve.depths, straightened)[0, 1] ** 2

    nearest = min(np.linspace(-2.9, 2.9, 59), key=unexplained)
    bounds = nearest - 0.1, nearest + 0.1
    return float(optimize.minimize_scalar(unexplained, bounds=bounds, options={"xatol": 1e-9}).x)


def derivative(curve: Curve) -> float:
    """The slope of log ΔU/ΔR on log U at the midpoints, over the steps that rise.

    Noise swamps the differences and is itself proportional to U, which drags this towards 1.
    """
    means = curve.means()
    means.require_positive_values()
    gains = np.diff(means.values) / np.diff(means.depths)
    levels, rising = (means.values[1:] + means.values[:-1]) / 2, gains > 0
    if len(np.unique(levels[rising])) < 2:
        raise CannotFit("it needs two steps that rise")
    return float(slope(np.log(levels[rising]), np.log(gains[rising])))


ESTIMATORS = {"direct": direct, "linearisation": linearisation, "derivative": derivative}


class Local(NamedTuple):
    first: float
    last: float
    beta: float  # NaN where the estimator cannot take the window


def local(
    curve: Curve, estimator: Callable[[Curve], float] = direct, reach: float = 0.15, count: int = 5
) -> list[Local]:
    """β around `count` evenly placed depths, within ± `reach` of the distinct depths."""
    depths = curve.distinct
    if (side := int(reach * len(depths))) < 3:
        raise CannotFit(f"too few points: a window needs 7 depths, and has {2 * side + 1}")
    windows = []
    for centre in np.unique(np.linspace(0, len(depths) - 1, count).round().astype(int)):
        first, last = depths[max(centre - side, 0) : centre + side + 1][[0, -1]].tolist()
        part = curve.where((first <= curve.depths) & (curve.depths <= last))
        try:
            # Counted from its own start, a window need not extrapolate back to depth 1.
            beta = estimator(Curve(part.depths - first + 1, part.values, part.seeds))
        except CannotFit:
            beta = np.nan
        windows.append(Local(first, last, beta))
    return windows
