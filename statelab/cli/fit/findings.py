"""What is found in one curve, as plain data for JSON and for the terminal."""

from collections.abc import Callable
from typing import Any

from ncr.scaling import composition, conjectures, coupling
from ncr.scaling.curve import CannotFit, Curve, Estimate
from ncr.scaling.fitting import Fit
from ncr.scaling.ranking import Ranking, held_out
from ncr.scaling.suppression import suppression


def find(
    curve: Curve, ranking: Ranking | None, observable: str, gamma: Estimate | None
) -> dict[str, Any]:
    """A part that cannot be computed is None, and `not_computed` says why."""
    reasons: dict[str, str] = {}

    def attempt(what: str, compute: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return compute(*arguments)
        except CannotFit as reason:
            reasons[what] = str(reason)
            return None

    found: dict[str, Any] = {"rows": len(curve), "depths": len(curve.distinct)}
    found |= {"seeds": len(set(curve.seeds)), "observable": observable}
    if ranking:
        reasons |= ranking.refused
        attempt("multiplicative errors", curve.require_positive_values)
        found |= {"best": ranking.best.name, "tied": ranking.tied}
        found["ranking"] = [
            {
                "family": fit.name,
                "formula": fit.model.family.formula,
                "errors": fit.errors,
                "sigma": fit.sigma,
                "aicc": fit.aicc,
                "delta_aicc": fit.aicc - ranking.best.aicc,
                "held_out": attempt(f"held-out score of {fit.name}", held_out, fit),
                "parameters": fit.intervals,
            }
            for fit in ranking.fits
        ]
        found["composition"] = attempt("composition law", _composition, ranking.best)
    if observable == "error":
        found["suppression"] = attempt("error suppression", suppression, curve)
    elif ranking and "shifted-power" not in ranking.refused:
        (shifted,) = (fit for fit in ranking.fits if fit.name == "shifted-power")
        found["coupling"] = _coupling(shifted, gamma) | {
            "linearisation": attempt("β by linearisation", coupling.linearisation, curve),
            "derivative": attempt("β by derivative", coupling.derivative, curve),
            "local": attempt("local β", coupling.local, curve),
        }
    return found | {"not_computed": reasons}


def _composition(best: Fit) -> dict[str, Any]:
    defects = composition.defects(best.curve, composition.noise_of(best))
    return {"consistent_with": composition.obeyed(defects), "defects": defects}


def _coupling(shifted: Fit, gamma: Estimate | None) -> dict[str, Any]:
    found: dict[str, Any] = {"beta": coupling.interval(shifted), "growth": None}
    if law := coupling.growth(shifted):
        found["growth"] = {
            "alpha": law.alpha,
            "a": law.rate,
            "R_star": law.scale,
            "half_elasticity_at": law.crossover(),
            "superlinear_beyond": law.superlinear_beyond,
        }
    if gamma:
        condition = conjectures.under_ceiling(shifted.intervals["alpha"], gamma)
        found["ceiling"] = {"limit": conjectures.ceiling(gamma), **condition._asdict()}
    return found
