"""Noisy curves of known family: do the intervals cover, and does the truth win?"""

from collections.abc import Iterator

import numpy as np

from ncr.scaling.curve import Curve
from ncr.scaling.families import FAMILIES
from ncr.scaling.fitting import ERRORS
from ncr.scaling.ranking import rank

DEPTHS = np.geomspace(1, 100, 30)
NOISE = 0.03
NESTED = ("power", "exponential")  # special or limiting cases of the shifted power


def draw_truth(family: str, rng: np.random.Generator) -> tuple[dict[str, float], np.ndarray]:
    """Parameters and values, from the formulas and not from the code that fits them."""
    R, r, between = DEPTHS, DEPTHS - 1, rng.uniform
    base = between(0.5, 5)
    if family == "power":
        p = {"alpha": between(0.3, 1.5)}
        g = R ** p["alpha"]
    elif family == "shifted-power":
        p = {"alpha": between(1.2, 3), "R_star": between(4, 30)}
        g = (1 + r / p["R_star"]) ** p["alpha"]
    elif family == "exponential":
        p = {"lambda": between(0.01, 0.05)}
        g = np.exp(p["lambda"] * r)
    elif family == "logarithmic":
        p = {"c": between(0.5, 3)}
        g = 1 + p["c"] * np.log(R)
    elif family == "saturating":
        p = {"limit": base * between(3, 10), "tau": between(5, 30)}
        g = 1 + (p["limit"] / base - 1) * -np.expm1(-r / p["tau"])
    else:
        slopes = rng.permutation([between(0.2, 0.6), between(1, 1.5)])
        p = {"alpha": slopes[0], "alpha_after": slopes[1], "R_break": between(4, 25)}
        g = R ** slopes[0] * np.maximum(R / p["R_break"], 1) ** (slopes[1] - slopes[0])
    return {"I": base} | p, base * g


def calibrate(curves: int, rng: np.random.Generator) -> Iterator[dict]:
    """The families take turns, and so do the error models, which the fit is not told."""
    for index in range(curves):
        turn, place = divmod(index, len(FAMILIES))
        family, errors = list(FAMILIES)[place], ERRORS[turn % 2]
        truth, values = draw_truth(family, rng)
        noise = NOISE * rng.standard_normal(len(values))
        noisy = (
            values + noise * np.median(values) if errors == "additive" else values * np.exp(noise)
        )
        ranking = rank(Curve.of(DEPTHS, noisy))
        (found,) = (found for found in ranking.fits if found.name == family)
        where = {"family": family, "case": index}
        yield {"metric": "wins_or_ties", "value": family in ranking.tied, **where}
        if family not in NESTED:
            yield {"metric": "wins_outright", "value": ranking.tied == [family], **where}
        for name, (_, low, high) in found.intervals.items():
            covered = low <= truth[name] <= high
            yield {"metric": "covered", "value": covered, "parameter": name, **where}
