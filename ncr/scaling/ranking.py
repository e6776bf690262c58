"""All families on one curve: their order by AICc, their ties and their held-out scores."""

import dataclasses
from typing import NamedTuple

import numpy as np

from ncr.scaling.curve import CannotFit, Curve
from ncr.scaling.families import FAMILIES
from ncr.scaling.fitting import Fit, fit

TIE = 4.0  # in AICc; a family this near to the best is not ruled out
HELD_OUT_SHARE = 0.25


@dataclasses.dataclass(frozen=True)
class Ranking:
    fits: list[Fit]  # the best first
    refused: dict[str, str]  # each family that was not fitted, and why

    @property
    def best(self) -> Fit:
        return self.fits[0]

    @property
    def tied(self) -> list[str]:
        """The best family, and those that the data cannot tell from it."""
        return [found.name for found in self.fits if found.aicc - self.best.aicc < TIE]


def rank(curve: Curve, errors: str | None = None) -> Ranking:
    fits, refused = [], {}
    for family in FAMILIES:
        try:
            fits.append(fit(curve, family, errors))
        except CannotFit as reason:
            refused[family] = str(reason)
    if not fits:
        raise CannotFit(refused["exponential"])  # the family that asks least of the data
    return Ranking(sorted(fits, key=lambda found: found.aicc), refused)


class HeldOut(NamedTuple):
    rmse: float  # in the values' units
    log_score: float  # the mean log density of a value, which compares error models too


def held_out(found: Fit) -> HeldOut:
    """Refit without the deepest quarter of the depths, and score the forecast of those."""
    curve = found.curve
    later = curve.depths >= curve.distinct[-max(1, int(HELD_OUT_SHARE * len(curve.distinct)))]
    early, test = fit(curve.where(~later), found.name, found.errors), curve.where(later)
    rmse = np.sqrt(np.mean((early(test.depths) - test.values) ** 2))
    return HeldOut(float(rmse), early.log_likelihood(test) / len(test))
