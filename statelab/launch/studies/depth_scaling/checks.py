"""The paper's computational checks. Each takes a generator and yields result rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from scipy import integrate, stats

from ncr.scaling import composition, coupling
from ncr.scaling.curve import Curve
from ncr.scaling.fitting import fit
from ncr.scaling.forecast import Forecast
from ncr.scaling.growth import Growth
from ncr.scaling.suppression import suppression
from statelab.launch.studies.depth_scaling import systems
from statelab.launch.study import rows_of

Rows = Iterator[dict[str, Any]]
DEPTHS = 1 + np.linspace(0.1, 200, 2000)  # the published grid counts added passes
NOISY_BETAS = (0.2, 0.4, 0.6, 0.8)
# Gemini 3 Flash, as published: mean tokens, and errors in 54 trials.
GEMINI = {
    "sequential": ([743.11, 793.63, 1765.41, 4358.26, 4923.81], [5, 4, 3, 0, 0]),
    "parallel": ([727.70, 2179.81, 3602.30, 6587.98], [2, 0, 1, 1]),
}
GEMINI_TRIALS = 54


def exact(_: np.random.Generator) -> Rows:
    """β from the differences of 30 exact solutions, and the α that it implies."""
    laws = [Growth(beta) for beta in np.linspace(0.05, 0.92, 30)]
    true = np.array([law.alpha for law in laws])
    found = 1 / (1 - np.array([coupling.derivative(Curve.of(DEPTHS, law(DEPTHS))) for law in laws]))
    line, error = stats.linregress(true, found), np.mean(abs(found / true - 1))
    yield from rows_of({"r_squared": line.rvalue**2, "slope": line.slope, "relative_error": error})


def noisy(rng: np.random.Generator) -> Rows:
    for beta in NOISY_BETAS:
        values = Growth(beta)(DEPTHS) * (1 + 0.03 * rng.standard_normal(len(DEPTHS)))
        for name, estimator in coupling.ESTIMATORS.items():
            found = estimator(Curve.of(DEPTHS, values))
            yield from rows_of({"beta": found}, estimator=name, true_beta=beta)


def gemini(_: np.random.Generator) -> Rows:
    for case, (tokens, errors) in GEMINI.items():
        trials = np.arange(GEMINI_TRIALS) < np.array(errors)[:, None]
        found = suppression(Curve.of(np.repeat(tokens, GEMINI_TRIALS), trials.ravel()))._asdict()
        found["low"], found["high"] = found.pop("endpoint_interval")
        found["left_out"] = len(found["left_out"])
        yield from rows_of(found, case=case)


def laws(rng: np.random.Generator) -> Rows:
    """Five recurrences of each class, which the composition check must name."""
    updates = {
        "multiplicative": lambda Q, R, gain: Q * (1 + 1 / R) ** (2 * gain),
        "additive": lambda Q, R, gain: Q * (1 + gain / 10),
        "bounded": lambda Q, R, gain: min(Q + 5 * gain, 20),
    }
    for law, update in updates.items():
        for index, gain in enumerate(rng.uniform(0.2, 1, 5)):
            values = [1.0]
            for depth in range(1, 100):
                values.append(update(values[-1], depth, gain))
            named = composition.obeyed(composition.defects(Curve.of(range(1, 101), values)))
            yield from rows_of({"named": named == [law]}, case=f"{law} {index}")


def consequences(_: np.random.Generator) -> Rows:
    """The closed forms against a numerical solution of the equation, and the withdrawn synergy."""
    for beta in NOISY_BETAS:
        law = Growth(beta, rate=0.5)

        def half_elasticity(r: float, g: np.ndarray, law: Growth = law) -> float:
            return r * law.rate * g[0] ** (law.beta - 1) - law.alpha / 2

        solved = integrate.solve_ivp(
            lambda r, g, law=law: law.rate * g**law.beta,
            (0, 100),
            [1.0],
            events=half_elasticity,
            rtol=1e-10,
            atol=1e-12,
        )
        errors = {
            "solution_error": max(abs(solved.y[0] / law(1 + solved.t) - 1)),
            "crossover_error": abs((1 + solved.t_events[0][0]) / law.crossover() - 1),
        }
        yield from rows_of(errors, true_beta=beta)
    weak, unit = Growth(0.5, rate=2, base=0.25), Growth(0.5, rate=2)
    yield from rows_of({"synergy": weak(2) / (weak(1) + unit(2))})


def transitions(rng: np.random.Generator) -> Rows:
    """Local β, by the paper's estimator, along three bounded systems and one exact solution."""
    losses, _ = systems.rosenbrock(np.array([[-2.0], [2.0]]), steps=1199, rate=5e-4)
    series = {
        "exact": Growth(0.5)(np.linspace(1, 200, 20_000)),
        "logistic": systems.logistic()[0],
        "rosenbrock": 1 / losses[0],
        "kuramoto": systems.kuramoto(rng, trials=1, size=80, steps=600, dt=0.03)[0],
    }
    for case, values in series.items():
        windows = coupling.local(
            Curve.of(1 + np.arange(len(values)), values), coupling.derivative, count=15
        )
        for index, window in enumerate(windows):
            yield from rows_of({"local_beta": window.beta}, case=case, window=index)


def controls(rng: np.random.Generator) -> Rows:
    """Four curves that the equation must not claim, one that it must, and Newton's method."""
    depths, noise = np.arange(1.0, 201), rng.standard_normal((5, 200))
    series = {
        "noise": 10 + noise[0],
        "linear decay": 10 - 0.04 * depths + 0.1 * noise[1],
        "sinusoid": 10 + 3 * np.sin(depths / 10) + 0.1 * noise[2],
        "random walk": 100 + noise[3].cumsum(),
        "growth": Growth(0.5, rate=0.1)(depths) * (1 + 0.03 * noise[4]),
    }
    for case, values in series.items():
        curve = Curve.of(depths, values)
        early = fit(curve.where(curve.depths <= 100), "shifted-power")
        score = Forecast.of(early).score(curve.where(curve.depths > 100))
        inside = coupling.growth(early) is not None and coupling.interval(early).low > 0
        yield from rows_of({"claimed": inside and score.label == "supported"}, case=case)

    roots = [2.0]
    for _ in range(4):  # one more step reaches √2 to rounding
        roots.append((roots[-1] + 2 / roots[-1]) / 2)
    accuracy = Curve.of(range(1, 6), 1 / (np.array(roots) - np.sqrt(2)))
    yield from rows_of({"beta": coupling.derivative(accuracy)}, case="newton")


CHECKS = {
    check.__name__: check
    for check in (exact, noisy, gemini, laws, consequences, transitions, controls)
}
