"""Which composition law a curve obeys, checked on the points themselves.

With g the value and R the depth, each relative to the first point, and r the added depth:

    multiplicative   g(R₁R₂) = g(R₁)·g(R₂)           a power
    additive         g(r₁ + r₂) = g(r₁)·g(r₂)        an exponential
    logarithmic      g(R₁R₂) = g(R₁) + g(R₂) − 1
    bounded          the gains die out
"""

import numpy as np

from ncr.scaling.curve import Curve
from ncr.scaling.fitting import Fit

HOLDS_BELOW = 3.0
SLACK = 0.002  # of the curve's whole change, allowed beside the noise
_PLATEAU = 0.25  # of the window, in log depth
_STEPS = 16


def defects(curve: Curve, noise: float | np.ndarray = 0.0) -> dict[str, float]:
    """Each law's root-mean-square violation, in units of what noise and slack allow.

    `noise` is the relative standard error of the mean at each distinct depth.
    """
    means = curve.means()
    means.require(4, 4)
    means.require_positive_depths()
    means.require_positive_values()
    log_depths, logs = np.log(means.depths), np.log(means.values)
    return {
        "multiplicative": _cauchy(log_depths, logs, noise),
        "additive": _cauchy(means.depths, logs, noise),
        "logarithmic": _cauchy(log_depths, means.values, noise * means.values),
        "bounded": _defect(log_depths, logs, noise, np.array([[1.0], [1 - _PLATEAU]]), [1, -1]),
    }


def noise_of(found: Fit) -> np.ndarray:
    """The `noise` that a fit leaves unexplained."""
    counts = np.unique(found.curve.depths, return_counts=True)[1]
    level = 1 if found.errors == "multiplicative" else abs(found.curve.means().values)
    with np.errstate(divide="ignore"):  # `defects` refuses a mean of 0
        return found.sigma / np.sqrt(counts) / level


def obeyed(defect_of: dict[str, float]) -> list[str]:
    """The laws that the curve does not rule out, the closest first."""
    return sorted(
        (law for law, d in defect_of.items() if d < HOLDS_BELOW), key=defect_of.__getitem__
    )


def _cauchy(x: np.ndarray, y: np.ndarray, noise: float | np.ndarray) -> float:
    """The defect of y(a + b) − y(a) − y(b) + y(0), over a grid of pairs."""
    a, b = np.array([(i, j) for i in range(1, _STEPS) for j in range(i, _STEPS - i + 1)]).T / _STEPS
    return _defect(x, y, noise, np.array([a + b, a, b, 0 * a]), [1, -1, -1, 1])


def _defect(
    x: np.ndarray, y: np.ndarray, noise: float | np.ndarray, shares: np.ndarray, signs: list[int]
) -> float:
    """How far a signed sum of y, at `shares` [terms, cases] of the window, is from 0."""
    places = x[0] + shares * np.ptp(x)
    allowed = np.hypot(np.broadcast_to(noise, y.shape), SLACK * np.ptp(y) or 1)
    violation = signs @ np.interp(places, x, y)
    return float(
        np.sqrt(np.mean(violation**2 / np.sum(np.interp(places, x, allowed) ** 2, axis=0)))
    )
