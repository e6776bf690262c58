"""A forecast from an early window, as plain data to seal, and its score on later depths."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np

from ncr.scaling.curve import CannotFit, Curve, Estimate, slope
from ncr.scaling.families import FAMILIES, Window
from ncr.scaling.fitting import TINY, Fit, Model

TOLERANCE = 0.10
ZERO_WIDTH = 1e-6  # what rounding leaves of an interval on exact data


class Score(NamedTuple):
    label: str  # supported, refuted, inconclusive or not evaluable
    reason: str = ""  # why it is not evaluable
    predicted: float | None = None  # the finite-window exponent, d log U / d log R
    observed: float | None = None
    difference: Estimate | None = None
    level: float | None = None  # observed over predicted, as a geometric mean; it is not judged


@dataclasses.dataclass(frozen=True)
class Forecast:
    """All that scoring needs, so that it never goes back to the early rows."""

    family: str
    errors: str
    parameters: dict[str, list[float]]  # each with its interval
    tolerance: float
    window: list[float]
    theta: list[float] = dataclasses.field(repr=False)
    draws: list[list[float]] = dataclasses.field(repr=False)

    @classmethod
    def of(cls, early: Fit, tolerance: float = TOLERANCE) -> "Forecast":
        return cls(
            early.name,
            early.errors,
            {name: list(estimate) for name, estimate in early.intervals.items()},
            tolerance,
            [float(depth) for depth in early.model.window],
            early.theta.tolist(),
            early.draws.tolist(),
        )

    def __call__(self, depths: np.ndarray, theta: Any = None) -> np.ndarray:
        model = Model(FAMILIES[self.family], Window(*self.window))
        return model.predict(np.array(self.theta if theta is None else theta), depths)

    def score(self, later: Curve) -> Score:
        """The interval of the predicted less the observed exponent, against the tolerance.

        It carries the uncertainty of both the forecast and the later rows.
        """
        if len(later) and later.depths[0] <= self.window[1]:
            raise ValueError(f"depth {later.depths[0]:g} lies inside the fitted window")
        try:
            later.require(3, 2)
            later.require_positive_depths()
            later.require_positive_values()
        except CannotFit as refusal:
            return Score("not evaluable", f"the later window: {refusal}")
        if (expected := self(later.depths)).min() <= 0:
            return Score("not evaluable", "the forecast falls to 0, where it has no exponent")

        x, misses = np.log(later.depths), np.log(later.values) - np.log(expected)
        predicted, gap = float(slope(x, np.log(expected))), -float(slope(x, misses))
        residuals = misses - misses.mean() + gap * (x - x.mean())
        draws, differences = iter(self.draws), []
        for errors in later.resampled_errors(residuals, 2, len(self.draws), seed=1):
            forecasts = self(later.depths, [next(draws) for _ in errors])
            differences.append(
                slope(x, np.log(forecasts.clip(TINY)) - np.log(later.values) - errors)
            )
        difference = Estimate.of(gap, np.concatenate(differences))
        label = judge(difference, self.tolerance)
        reason = "the interval has no width" if label == "not evaluable" else ""
        level = float(np.exp(misses.mean()))
        return Score(label, reason, predicted, predicted - gap, difference, level)


def judge(difference: Estimate, tolerance: float = TOLERANCE) -> str:
    if not difference.high - difference.low > ZERO_WIDTH:
        return "not evaluable"
    if -tolerance < difference.low and difference.high < tolerance:
        return "supported"
    outside = difference.low > tolerance or difference.high < -tolerance
    return "refuted" if outside else "inconclusive"
