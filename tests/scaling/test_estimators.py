from pathlib import Path

import numpy as np
import pytest
from scipy import integrate

from ncr.scaling import composition, conjectures, coupling
from ncr.scaling.curve import Curve, Estimate
from ncr.scaling.fitting import fit
from ncr.scaling.forecast import Forecast, judge
from ncr.scaling.growth import Growth
from ncr.scaling.ranking import rank
from ncr.scaling.suppression import suppression

R = np.arange(1.0, 81)


def noise(seed, size=0.03):
    return np.random.default_rng(seed).lognormal(0, size, len(R))


@pytest.mark.parametrize("beta", [0, 0.3, 0.9])
def test_growth_solves_its_equation(beta):
    law = Growth(beta, rate=0.4, base=3)
    solved = integrate.odeint(lambda g, _: 0.4 * g**beta, 1, R - 1, rtol=1e-10, atol=1e-10)
    np.testing.assert_allclose(law(R), 3 * solved[:, 0], rtol=1e-7)

    def elasticity(depth):
        return np.log(law(1 + (depth - 1) * np.exp(1e-6)) / law(depth)) / 1e-6

    np.testing.assert_allclose(law.elasticity(R), elasticity(R), rtol=1e-5)
    assert elasticity(law.crossover(0.8)) == pytest.approx(0.8 / (1 - beta), rel=1e-5)
    assert elasticity(min(law.superlinear_beyond, 1e9)) == pytest.approx(1, rel=1e-5)


def test_growth_keeps_to_its_domain():
    with pytest.raises(ValueError, match="0 ≤ β < 1"):
        Growth(1.0)
    assert coupling.growth(fit(Curve.of(R, np.sqrt(R)), "shifted-power")) is None
    assert coupling.growth(fit(Curve.of(R, np.exp((R / 40) ** 2)), "shifted-power")) is None
    law = coupling.growth(fit(Curve.of(R, Growth(0.6, 0.3, 2)(R)), "shifted-power"))
    assert (law.beta, law.rate, law.base) == pytest.approx((0.6, 0.3, 2))


@pytest.mark.parametrize("estimator", coupling.ESTIMATORS.values())
@pytest.mark.parametrize("beta", [-1, 0.25, 0.8])
def test_estimators_agree_on_exact_values(estimator, beta):
    values = (1 + (R - 1) / 20) ** (1 / (1 - beta))
    assert estimator(Curve.of(R, values)) == pytest.approx(beta, abs=2e-3)


def test_local_beta_follows_a_change_of_coupling():
    values = np.where(R <= 40, Growth(0.2)(R), Growth(0.2)(40) * Growth(0.7, 0.1)(abs(R - 40) + 1))
    first, *_, last = coupling.local(Curve.of(R, values))
    assert (first, last) == (pytest.approx((1, 13, 0.2)), pytest.approx((68, 80, 0.7)))


@pytest.mark.parametrize(
    ("laws", "values"),
    [
        (["multiplicative"], 3 * R**1.4),
        (["additive"], 3 * np.exp(-0.05 * R)),
        (["logarithmic"], 1 + 4 * np.log(R)),
        (["bounded"], 10 - 9.5 * np.exp((1 - R) / 5)),
        ([], Growth(0.7, 0.4)(R)),
    ],
)
def test_the_composition_check_names_the_law_under_noise(laws, values):
    best = rank(Curve.of(R, values * noise(0, 0.01))).best
    assert composition.obeyed(composition.defects(best.curve, composition.noise_of(best))) == laws


def test_suppression_from_rates_has_no_interval_and_names_its_zeros():
    found = suppression(Curve.of([1, 4, 16, 64], [0.4, 0.1, 0.1, 0]))
    assert (found.endpoint, found.regression, found.r_squared) == pytest.approx((0.5, 0.5, 0.75))
    assert (found.endpoint_interval, found.left_out) == (None, [64])


def test_the_endpoint_interval_matches_the_delta_method():
    trials = np.arange(2000) < np.array([[800], [400]])
    low, high = suppression(Curve.of(np.repeat([1, 4], 2000), trials.ravel())).endpoint_interval
    margin = 1.96 * np.sqrt(0.6 / 800 + 0.8 / 400) / np.log(4)
    assert (low, high) == pytest.approx((0.5 - margin, 0.5 + margin), abs=0.007)


def test_conjectures_carry_their_intervals():
    assert conjectures.ceiling(Estimate(0.5, 0.2, 1.1)) == (2, 1.25, np.inf)
    gamma = Estimate(0.5, 0.45, 0.55)
    labels = [conjectures.under_ceiling(Estimate(a, a - 0.1, a + 0.1), gamma) for a in (1, 2, 3)]
    assert [condition.label for condition in labels] == ["holds", "undecided", "fails"]
    assert "conjecture" in labels[0].status
    correction, drift = Estimate(-0.1, -0.13, -0.07), Estimate(-0.3, -0.34, -0.26)
    assert conjectures.co_scaling(correction, drift).margin == pytest.approx((0.2, 0.15, 0.25))
    assert conjectures.co_scaling(correction, drift, level_drift=True).label == "fails"


@pytest.mark.parametrize(
    ("low", "high", "label"),
    [
        (-0.09, 0.09, "supported"),
        (-0.1, 0.05, "inconclusive"),
        (0.1, 0.3, "inconclusive"),
        (-0.5, 0.5, "inconclusive"),
        (0.11, 0.3, "refuted"),
        (-0.3, -0.11, "refuted"),
        (0.02, 0.02, "not evaluable"),
    ],
)
def test_the_rule(low, high, label):
    assert judge(Estimate((low + high) / 2, low, high)) == label


def score(values, family="power"):
    curve = Curve.of(R, values)
    return Forecast.of(fit(curve.where(R < 30), family)).score(curve.where(R >= 30))


def test_a_forecast_is_scored_on_the_later_exponent():
    assert score(R**0.7 * noise(0)).label == "supported"
    assert score(R**0.7 * noise(0, 0.3)).label == "inconclusive"
    assert score(R**0.7).label == "not evaluable"
    assert "depth 80" in score(R**0.7 * noise(0) * (R < 80)).reason
    bent = score(R**0.7 * np.maximum(R / 30, 1) ** 0.4 * noise(0, 0.003))
    assert bent.label == "refuted"
    assert (bent.predicted, bent.observed) == pytest.approx((0.7, 1.1), abs=0.01)


def test_a_true_forecasts_interval_covers_no_difference():
    law = Growth(0.5, 0.2)
    found = [score(law(R) * noise(seed), "shifted-power").difference for seed in range(100)]
    assert 0.9 <= np.mean([low < 0 < high for _, low, high in found]) < 1


def test_the_manuals_example_runs():
    page = (Path(__file__).parents[2] / "docs" / "scaling.md").read_text()
    names = {}
    exec(page.split("```python\n")[1].split("```")[0], names)
    assert (names["early"].tied, names["score"].label) == (["shifted-power"], "supported")
    assert names["beta"] == pytest.approx(0.5, abs=0.02)
