"""Study `depth-scaling`: the paper's checks and blind test, then forecasts of our own curves."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ml_collections import ConfigDict

from ncr.scaling.families import FAMILIES
from ncr.scaling.forecast import TOLERANCE
from ssm_hybrid.access import Access
from statelab.launch.analysis.results import Figure, Results
from statelab.launch.settings import Setting
from statelab.launch.studies import ncr
from statelab.launch.studies.depth_scaling import (
    blind,
    calibration,
    checks,
    claims,
    figures,
    forecasts,
)
from statelab.launch.studies.ncr.depths import MAX_DEPTH
from statelab.launch.study import Cell, Row, Study, Trained

FORECAST_SEEDS = range(5, 10)  # the windows were chosen with the curves of seeds 0 to 4 in view


ARM_MEANINGS = {
    "exact": "the estimator on exact solutions",
    "noisy": "three estimators under noise",
    "gemini": "the paper's language-model data",
    "laws": "the laws by which gains combine",
    "consequences": "the closed forms, against a numerical solution",
    "transitions": "β along a curve",
    "controls": "curves that do not grow by the law",
    "calibration": "curves of known families",
    "attachment": "a growing network",
    "rosenbrock": "gradient descent",
    "kuramoto": "coupled oscillators",
} | {arm: ncr.ARM_MEANINGS[arm] for arm in ("ncr", "fwm")}
SETTINGS = ncr.SETTINGS | {
    "eval.episodes": Setting(
        "Cycles on which a seed's errors are measured", forecasts.BLOCKS, 10**6
    ),
    "blind.networks": Setting("Networks grown in the blind test", 2, 10**4),
    "blind.nodes": Setting("Nodes in each", 100, 10**6),
    "blind.trials": Setting("Trials of the other two systems", 2, 10**4),
    "calibration.curves": Setting("Synthetic curves that are fitted", len(FAMILIES), 10**5),
    "forecast.early": Setting("Depths from which the forecast is made", 1, MAX_DEPTH),
    "forecast.near": Setting("Depths at which it is judged", 1, MAX_DEPTH),
    "forecast.far": Setting("Deeper ones at which it is judged again", 1, MAX_DEPTH),
    "forecast.tolerance": Setting("The miss in the exponent that still supports it"),
}


class DepthScalingStudy(Study):
    name = "depth-scaling"
    title = "Depth scaling: growth laws and sealed forecasts"
    question = (
        "The paper holds that the way a system's gains combine, measured as a coupling β, "
        "predicts the exponent of its growth with depth. This checks its estimators, repeats its "
        "blind test, and then forecasts the error of our own deep reads from shallow ones."
    )
    arm_meanings = ARM_MEANINGS
    settings_help = SETTINGS
    claims = claims.CLAIMS

    def config(self, preset: str) -> ConfigDict:
        config = ncr.STUDY.config(preset)
        del config.eval["extra_depths"]
        config.blind = {"networks": 15, "nodes": 3000, "trials": 30}
        config.calibration = {"curves": 200}
        config.forecast = {
            "early": (1, 2, 3, 4, 5, 6, 7, 9, 11, 13, 15, 18, 21, 25, 29),
            "near": (37, 45, 53, 61, 77, 93, 109, 125),
            "far": (189, 253, 381, 509, 765, 1021),
            "tolerance": TOLERANCE,
        }
        if preset == "smoke":
            config.blind.update(networks=2, nodes=200, trials=3)
            config.calibration.curves = len(FAMILIES)
            config.forecast.update(early=(1, 2, 3, 5), near=(13, 21), far=(29, 37))
        return config

    def derived(self, preset: str) -> Mapping[str, Callable[[ConfigDict], Any]]:
        return ncr.STUDY.derived(preset)

    def cells(self, config: ConfigDict) -> list[Cell]:
        _check(config)
        as_ncr = ConfigDict(config.to_dict() | {"eval": {**config.eval, "extra_depths": ()}})
        trained = [
            dataclasses.replace(cell, seeds=FORECAST_SEEDS, conditions={})
            for cell in ncr.STUDY.cells(as_ncr)
            if cell.arm in ("ncr", "fwm")
        ]
        untrained = (*checks.CHECKS, "calibration", *blind.SYSTEMS)
        return [*(Cell(arm, seeds=[0]) for arm in untrained), *trained]

    def predict(self, trained: Trained) -> Any:
        if (arm := trained.cell.arm) in blind.SYSTEMS:
            return blind.predict(arm, trained.config.blind, trained.generator("predict"))
        return forecasts.predict(trained) if trained.cell.model else None

    def measure(self, trained: Trained) -> Iterable[Row]:
        arm, config, rng = trained.cell.arm, trained.config, trained.generator("measure")
        if trained.cell.model:
            return forecasts.measure(trained)
        if arm in blind.SYSTEMS:
            return blind.measure(arm, config.blind, rng, trained.sealed())
        if arm == "calibration":
            return calibration.calibrate(config.calibration.curves, rng)
        return checks.CHECKS[arm](rng)

    def figures(self, results: Results) -> Iterable[Figure]:
        return figures.draw(results)

    def access(self, cell: Cell) -> Access | None:
        return ncr.STUDY.access(cell)


def _check(config: ConfigDict) -> None:
    forecast = config.forecast
    for window in ("early", *forecasts.WINDOWS):
        if len(set(forecast[window])) < (least := 3 if window == "early" else 2):
            raise ValueError(f"forecast.{window} needs at least {least} depths")
    if min(*forecast.near, *forecast.far) <= max(forecast.early):
        raise ValueError("forecast.near and forecast.far must lie beyond forecast.early")
    if forecast.tolerance <= 0:
        raise ValueError(f"forecast.tolerance must be above 0, not {forecast.tolerance}")


STUDY = DepthScalingStudy()
