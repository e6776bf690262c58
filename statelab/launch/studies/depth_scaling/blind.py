"""The blind test: β from one set of trials predicts α = 1/(1 − β), and fresh trials measure α."""

from collections.abc import Iterator

import numpy as np
from ml_collections import ConfigDict

from ncr.scaling.coupling import derivative
from ncr.scaling.curve import Curve, slope
from statelab.launch.studies.depth_scaling import systems
from statelab.launch.study import rows_of

CLIP = (0.1, 0.95)  # the paper's script confines its derivative estimates to this range
Trials = list[tuple[float, float]]  # β and α of each


def attachment(size: ConfigDict, rng: np.random.Generator) -> Trials:
    trials = []
    for _ in range(size.networks):
        degrees, won, fair = systems.attachment(rng, size.nodes)
        (seen,) = np.nonzero(won >= 5)
        beta = slope(np.log(seen), np.log(won[seen] / fair[seen]))
        trials.append((beta, np.mean([_exponent(node, node > 0) for node in degrees])))
    return trials  # type: ignore[return-value]


def rosenbrock(size: ConfigDict, rng: np.random.Generator) -> Trials:
    starts = rng.uniform([-2, -1], [2, 3], (size.trials, 2)).T
    losses, speeds = systems.rosenbrock(starts, steps=2000, rate=1e-4)
    return [
        (_clipped_beta(speed, speed > 0), _exponent(1 / loss, loss > 0))
        for loss, speed in zip(losses, speeds, strict=True)
    ]


def kuramoto(size: ConfigDict, rng: np.random.Generator) -> Trials:
    orders = systems.kuramoto(rng, size.trials, size=100, steps=1500, dt=0.02)
    return [
        (_clipped_beta(order, rising), _exponent(order, rising))
        for order, rising in zip(orders, (orders > 0.1) & (orders < 0.8), strict=True)
    ]


SYSTEMS = {system.__name__: system for system in (attachment, rosenbrock, kuramoto)}


def predict(system: str, size: ConfigDict, rng: np.random.Generator) -> dict[str, float]:
    betas, _ = np.transpose(SYSTEMS[system](size, rng))
    alpha = 1 / (1 - betas.mean())
    return {
        "beta": betas.mean(),
        "beta_sd": betas.std(),
        "predicted_alpha": alpha,
        "predicted_alpha_sd": betas.std() * alpha**2,
    }


def measure(
    system: str, size: ConfigDict, rng: np.random.Generator, sealed: dict[str, float]
) -> Iterator[dict]:
    _, alphas = np.transpose(SYSTEMS[system](size, rng))
    spread = np.hypot(sealed["predicted_alpha_sd"], alphas.std())
    z = abs(sealed["predicted_alpha"] - alphas.mean()) / spread
    found = sealed | {"alpha": alphas.mean(), "alpha_sd": alphas.std(), "z": z}
    return rows_of(found)


def _against_time(values: np.ndarray, used: np.ndarray) -> Curve:
    return Curve.of(np.arange(1, len(values) + 1)[used], values[used])


def _exponent(values: np.ndarray, used: np.ndarray) -> float:
    curve = _against_time(values, used)
    return float(slope(np.log(curve.depths), np.log(curve.values)))


def _clipped_beta(values: np.ndarray, used: np.ndarray) -> float:
    return float(np.clip(derivative(_against_time(values, used)), *CLIP))
