"""Sealed forecasts of this project's own curves: a read's error, 1 − cosine, against depth."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from jax import Array

from ncr.arms import Depths
from ncr.scaling.curve import CannotFit, Curve
from ncr.scaling.forecast import Forecast
from ncr.scaling.ranking import rank
from statelab.launch.studies.ncr.instruments import written
from statelab.launch.study import Row, Trained
from statelab.launch.training.evaluation import Bound, joined
from statelab.tasks.cycle import Episode, KCycle, cosine

BLOCKS = 8  # of episodes; each is one repeat of the whole curve
WINDOWS = ("near", "far")


def predict(trained: Trained) -> dict[str, Any]:
    """Only the early depths are read, and the family with the best AICc is sealed."""
    settings = trained.config.forecast
    try:
        early = read_errors(trained, settings.early, "early")
        forecast = Forecast.of(rank(early).best, settings.tolerance)
    except CannotFit as reason:  # a diverged seed has no curve
        return {"refused": str(reason)}
    means = early.means()
    return {"early": [means.depths, means.values], "forecast": dataclasses.asdict(forecast)}


def measure(trained: Trained) -> Iterator[Row]:
    sealed, settings = trained.sealed(), trained.config.forecast
    if "refused" in sealed:
        for window in WINDOWS:
            yield {"metric": "miss", "value": np.nan, "window": window, "label": "not evaluable"}
        return
    forecast = Forecast(**sealed["forecast"])
    later = read_errors(trained, sorted({*settings.near, *settings.far}), "later")
    means = later.means()
    depths, errors = np.concatenate([sealed["early"], [means.depths, means.values]], axis=1)
    for metric, values in {"error": errors, "forecast": forecast(depths)}.items():
        for h, value in zip(depths, values, strict=True):
            yield {"metric": metric, "value": value, "h": int(h)}
    for window in WINDOWS:
        score = forecast.score(later.where(np.isin(later.depths, settings[window])))
        miss, low, high = score.difference or [np.nan] * 3
        found = {"miss": miss, "miss_low": low, "miss_high": high}
        found |= {"predicted": score.predicted, "observed": score.observed, "level": score.level}  # type: ignore[dict-item]
        where = {"window": window, "label": score.label, "family": forecast.family}
        for metric, value in found.items():
            yield {"metric": metric, "value": np.nan if value is None else value, **where}


def read_errors(trained: Trained, depths: Sequence[int], purpose: str) -> Curve:
    """Each purpose draws its own episodes, so that no record serves both to fit and to score."""
    task = cast(KCycle, trained.cell.task)
    # A target depends only on h mod K, so one compiled task serves every window.
    residues = dataclasses.replace(task, depths=tuple(range(1, task.K + 1)), exhaustive=False)
    count = trained.config.eval.episodes // BLOCKS
    batches = trained.observe(
        _errors, residues, BLOCKS * count, purpose, count, depths=tuple(depths)
    )
    errors = joined(batches).reshape(BLOCKS, count, -1).mean(axis=1)
    blocks = np.repeat(range(BLOCKS), len(depths))
    return Curve.of(np.tile(depths, BLOCKS), np.ravel(errors), blocks)


def _errors(model: Bound, task: KCycle, batch: Episode, depths: Depths) -> Array:
    reads = model(written(model, task, batch)[1], batch.queries, depths, method="read")
    targets = batch.targets[:, (np.array(depths) - 1) % batch.targets.shape[1]]
    return (1 - cosine(cast(Array, reads), targets)).mean(axis=2)
