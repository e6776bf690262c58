import numpy as np
import pytest
from scipy import optimize, stats

from ncr.scaling.curve import CannotFit, Curve
from ncr.scaling.fitting import ERRORS, fit
from ncr.scaling.ranking import held_out, rank

DEPTHS = np.geomspace(2, 90, 24)
TRUTHS = {
    "power": (lambda R, base, a: base * R**a, [2, 0.7]),
    "shifted-power": (lambda R, base, a, s: base * (1 + (R - 1) / s) ** a, [2, 1.8, 12]),
    "exponential": (lambda R, base, rate: base * np.exp(rate * (R - 1)), [5, -0.02]),
    "logarithmic": (lambda R, base, c: base * (1 + c * np.log(R)), [2, 1.5]),
    "saturating": (lambda R, base, top, t: top + (base - top) * np.exp((1 - R) / t), [1, 6, 15]),
    "broken-power": (
        lambda R, base, a, b, at: base * np.where(at > R, R**a, at**a * (R / at) ** b),
        [2, 0.3, 1.2, 11],
    ),
}


def noisy(family, seed=0, depths=DEPTHS):
    formula, truth = TRUTHS[family]
    noise = np.random.default_rng(seed).lognormal(0, 0.03, len(depths))
    return Curve.of(depths, formula(depths, *truth) * noise)


@pytest.mark.parametrize("family", TRUTHS)
def test_exact_values_give_back_their_family_and_parameters(family):
    formula, truth = TRUTHS[family]
    best = rank(Curve.of(DEPTHS, formula(DEPTHS, *truth))).best
    assert best.name == family
    np.testing.assert_allclose(list(best.parameters.values()), truth, rtol=1e-6)
    np.testing.assert_allclose(best([1, 500]), formula(np.array([1, 500]), *truth), rtol=1e-6)


@pytest.mark.parametrize("errors", ERRORS)
@pytest.mark.parametrize("family", TRUTHS)
def test_fit_and_aicc_match_a_plain_fit_and_scipys_densities(family, errors):
    (formula, truth), curve = TRUTHS[family], noisy(family)
    scale = np.log if errors == "multiplicative" else np.asarray
    wanted, _ = optimize.curve_fit(
        lambda R, *p: scale(formula(R, *p)), curve.depths, scale(curve.values), truth
    )
    mean = formula(curve.depths, *wanted)
    sigma = np.sqrt(np.mean((scale(curve.values) - scale(mean)) ** 2))
    law = stats.norm(mean, sigma) if errors == "additive" else stats.lognorm(sigma, scale=mean)
    n, k = len(curve), len(truth) + 1
    aicc = 2 * k - 2 * law.logpdf(curve.values).sum() + 2 * k * (k + 1) / (n - k - 1)

    found = fit(curve, family, errors)
    np.testing.assert_allclose(list(found.parameters.values()), wanted, rtol=1e-3)
    assert found.aicc == pytest.approx(aicc, abs=1e-3)


@pytest.mark.parametrize("unit", [1e-60, 1e60])
def test_the_ranking_does_not_depend_on_units(unit):
    curve = noisy("saturating")
    plain, scaled = (
        [(f.name, f.errors, f.aicc - 2 * len(curve) * np.log(u)) for f in rank(c).fits]
        for c, u in ((curve, 1), (Curve.of(curve.depths, unit * curve.values), unit))
    )
    assert scaled == [(*names, pytest.approx(aicc, abs=0.01)) for *names, aicc in plain]


def test_the_interval_of_a_straight_line_is_students():
    curve = noisy("power", depths=np.geomspace(1, 50, 7))
    line = stats.linregress(np.log(curve.depths), np.log(curve.values))
    _, low, high = fit(curve, "power", "multiplicative").intervals["alpha"]
    assert high - low == pytest.approx(2 * stats.t.ppf(0.975, 5) * line.stderr, rel=0.1)


def test_seeds_with_their_own_slopes_are_covered_only_when_resampled_whole():
    rng, covered = np.random.default_rng(0), []
    depths, seeds = np.tile(DEPTHS, 4), np.repeat(range(4), len(DEPTHS))
    for _ in range(150):
        values = depths ** rng.normal(0.7, 0.05, 4)[seeds] * rng.lognormal(0, 0.01, len(depths))
        fits = (fit(Curve.of(depths, values, s), "power", "multiplicative") for s in (seeds, None))
        covered.append([f.intervals["alpha"].low < 0.7 < f.intervals["alpha"].high for f in fits])
    whole, one_by_one = np.mean(covered, axis=0)
    assert 0.9 <= whole <= 0.99
    assert one_by_one < 0.85


def test_a_narrow_window_is_a_tie_and_a_wide_one_is_not():
    assert len(rank(noisy("saturating", depths=np.linspace(10, 12, 24))).tied) > 2
    assert rank(noisy("saturating")).tied == ["saturating"]


def test_the_held_out_score_sees_only_the_shallow_depths():
    curve = noisy("broken-power")
    x, y = np.log(curve.depths), np.log(curve.values)
    forecast = np.exp(np.polyval(np.polyfit(x[:18], y[:18], 1), x[18:]))
    rmse = np.sqrt(np.mean((forecast - curve.values[18:]) ** 2))
    assert held_out(fit(curve, "power", "multiplicative")).rmse == pytest.approx(rmse)


def test_what_a_family_cannot_take_is_named_and_no_row_is_dropped():
    ranking = rank(Curve.of(range(8), [9, 5, 2.4, 1.3, 0.5, 0.4, 0, -0.1]))
    assert set(ranking.refused) == {"power", "logarithmic", "broken-power"}
    assert "depth 0" in ranking.refused["power"]
    assert {(f.errors, len(f.curve)) for f in ranking.fits} == {("additive", 8)}
    with pytest.raises(CannotFit, match=r"-0\.1, 0 at depth 6, 7"):
        rank(ranking.best.curve, "multiplicative")
    with pytest.raises(CannotFit, match="needs 5 rows at 3 depths, and has 4 at 4"):
        rank(Curve.of([1, 2, 3, 4], [1, 2, 3, 5]))
    with pytest.raises(CannotFit, match="nan"):
        Curve.of([1, 2], [1, np.nan])
