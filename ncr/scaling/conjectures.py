"""Two of the paper's conjectures, as arithmetic on intervals. Nothing here is evidence for them."""

import math
from typing import NamedTuple

from ncr.scaling.curve import Estimate

STATUS = "a conjecture of the paper, untested there and here"


class Condition(NamedTuple):
    label: str  # holds, fails or undecided
    margin: Estimate  # above 0 where it holds
    status: str = STATUS


def ceiling(gamma: Estimate) -> Estimate:
    """The conjectured limit 1/(1 − γ) on α, from the correction-leverage exponent γ."""
    if not (0 <= gamma.value < 1 and gamma.low <= gamma.value <= gamma.high):
        raise ValueError(f"γ must lie in [0, 1) and within its interval, not {gamma}")
    return Estimate(*(1 / (1 - max(g, 0)) if g < 1 else math.inf for g in gamma))


def under_ceiling(alpha: Estimate, gamma: Estimate) -> Condition:
    return _exceeds(ceiling(gamma), alpha)


def co_scaling(correction: Estimate, drift: Estimate, level_drift: bool = False) -> Condition:
    """Whether correction outgrows drift: β_C > k or, if the level drifts too, β_C > max(k, 0)."""
    return _exceeds(correction, Estimate(*(max(k, 0) for k in drift)) if level_drift else drift)


def _exceeds(a: Estimate, b: Estimate) -> Condition:
    """For independent estimates, the distances to their limits add in quadrature."""
    gap = a.value - b.value
    low = gap - math.hypot(a.value - a.low, b.high - b.value)
    high = gap + math.hypot(a.high - a.value, b.value - b.low)
    label = "holds" if low > 0 else "fails" if high < 0 else "undecided"
    return Condition(label, Estimate(gap, low, high))
