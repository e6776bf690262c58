"""The distribution of ρ over many models, against the paper's nulls (Appendix D)."""

import collections
import math
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from ssm_hybrid.access.structure import Access

LOW, HIGH = Fraction(1, 12), Fraction(1, 4)
RESAMPLES = 10_000


def census(models: Sequence[Access]) -> dict[str, Any] | None:
    """Statistics of the models with 0 < ρ < 1, or None if there are none.

    Enrichment is the share in the band over a null's. Its 95% intervals resample models, or whole
    architectures, since the sizes of one family are no independent designs.
    """
    hybrids = [model for model in models if 0 < model.rho < 1]
    if not hybrids:
        return None
    rho = sorted(model.rho for model in hybrids)
    inside = [LOW <= model.rho <= HIGH for model in hybrids]
    share, values = sum(inside) / len(inside), np.array(rho, float)
    intervals = {
        "interval": _bootstrap(inside, range(len(inside))),
        "interval_by_architecture": _bootstrap(inside, [model.architecture for model in hybrids]),
    }

    def over(expected: float) -> dict[str, Any]:
        """A null that puts nothing in the band gives no ratio."""
        return {"value": share / expected if expected else None} | {
            name: [end / expected for end in ends] if ends and expected else None
            for name, ends in intervals.items()
        }

    return {
        "models": len(models),
        "hybrids": len(hybrids),
        "rho": {
            "mean": float(values.mean()),
            "median": float(np.median(values)),
            "sd": float(values.std()),
            "min": float(rho[0]),
            "max": float(rho[-1]),
            "counts": {str(value): count for value, count in collections.Counter(rho).items()},
        },
        "in_band": {"count": sum(inside)} | over(1),
        "enrichment": {
            null: {"expected": expected} | over(expected)
            for null, expected in null_shares(rho[0], rho[-1]).items()
        },
    }


def null_shares(least: Fraction, most: Fraction) -> dict[str, float]:
    """The share that each null puts in the band. The last spans the observed range."""
    shares = {"uniform": float(HIGH - LOW)}
    for limit in (12, 32):
        menu = {Fraction(p, q) for q in range(2, limit + 1) for p in range(1, q)}
        shares[f"denominators to {limit}"] = sum(LOW <= x <= HIGH for x in menu) / len(menu)
    overlap = math.log(min(most, HIGH) / max(least, LOW))
    return shares | {"log-uniform": overlap / math.log(most / least) if overlap > 0 else 0.0}


def _bootstrap(inside: Sequence[bool], groups: Sequence[Hashable]) -> list[float] | None:
    """The percentile interval of the share, resampling groups; None if there is only one."""
    sizes = collections.Counter(groups)
    if len(sizes) < 2:
        return None
    hits = collections.Counter(group for group, hit in zip(groups, inside, strict=True) if hit)
    # Groups with equal counts are interchangeable, so a resample is how many of each kind it draws.
    kinds, counts = np.unique([(hits[g], sizes[g]) for g in sizes], axis=0, return_counts=True)
    draws = np.random.default_rng(0).multinomial(len(sizes), counts / len(sizes), RESAMPLES)
    drawn_hits, drawn_models = (draws @ kinds).T
    return np.quantile(drawn_hits / drawn_models, [0.025, 0.975]).tolist()
