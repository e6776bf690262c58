"""Exponents of error suppression, E ∝ R^−α. They measure neither capability nor β."""

from typing import NamedTuple

import numpy as np

from ncr.scaling.curve import CannotFit, Curve, Estimate

RESAMPLES = 2000


class Suppression(NamedTuple):
    endpoint: float
    endpoint_interval: tuple[float, float] | None  # it needs repeated rows at both ends
    regression: float
    standard_error: float | None  # of the regression; it needs three depths
    r_squared: float
    left_out: list[float]  # depths without any error, which has no logarithm


def suppression(curve: Curve) -> Suppression:
    """From the mean error at each depth. A row may be a rate, or one trial's 0 or 1."""
    curve.require_positive_depths()
    curve.where(curve.values < 0).require_positive_values()
    means = curve.means()
    kept = means.where(means.values > 0)
    if len(kept) < 2:
        raise CannotFit(f"too few points: it needs 2 depths with some error, and has {len(kept)}")
    x, y = np.log(kept.depths), -np.log(kept.values)
    endpoint = float((y[-1] - y[0]) / (x[-1] - x[0]))
    line, covariance = np.polyfit(x, y, 1, cov="unscaled")
    squares = np.sum((y - np.polyval(line, x)) ** 2)
    return Suppression(
        endpoint,
        _endpoint_interval(curve, endpoint),
        float(line[0]),
        float(np.sqrt(covariance[0, 0] * squares / (len(x) - 2))) if len(x) > 2 else None,
        float(1 - squares / (len(y) * y.var())) if y.var() else 1.0,
        means.depths[means.values == 0].tolist(),
    )


def _endpoint_interval(curve: Curve, endpoint: float) -> tuple[float, float] | None:
    """Resample within each depth. An end that draws no error moves inwards, as in the estimate."""
    rng, resampled = np.random.default_rng(0), {}

    def end(depths: np.ndarray) -> np.ndarray:
        found = np.full((2, RESAMPLES), np.nan)
        for depth in depths:
            if depth not in resampled:
                values, counts = np.unique(curve.values[curve.depths == depth], return_counts=True)
                shares, rows = counts / counts.sum(), counts.sum()
                draws = [rng.multinomial(rows, shares) @ values for _ in range(RESAMPLES)]
                resampled[depth] = np.array(draws) / rows
            new = np.isnan(found[0]) & (resampled[depth] > 0)
            found[0, new], found[1, new] = depth, resampled[depth][new]
            if not np.isnan(found).any():
                break
        return np.log(found)

    erring = curve.where(curve.values > 0).distinct
    if min(np.sum(curve.depths == depth) for depth in erring[[0, -1]]) < 2:
        return None
    run, rise = end(erring[::-1]) - end(erring)
    return Estimate.of(endpoint, -rise[run > 0] / run[run > 0])[1:]
