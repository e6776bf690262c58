"""What the four `gating-*` studies share."""

from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.axes import Axes
from ml_collections import ConfigDict
from scipy import stats

from statelab.launch.analysis.claims import Incomplete
from statelab.launch.config import flatten
from statelab.launch.keys import derive_key
from statelab.launch.study import Row

NOTE = 'Shen, "No state, only history", 2026'
OURS = f"questions from {NOTE}; protocols and thresholds are this project's"
FIRST_TUNING_SEED = 100


def unit_vectors(key: Array, *shape: int) -> Array:
    x = jax.random.normal(key, shape)
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def generator(key: Array) -> np.random.Generator:
    return np.random.default_rng(np.asarray(jax.random.key_data(key)))


def tuning_keys(count: int) -> Array:
    """Keys that no reported seed draws, whatever its number."""
    return jnp.stack([derive_key(FIRST_TUNING_SEED + i, "tune") for i in range(count)])


def rows_of(metrics: Mapping[str, Any], **conditions: Any) -> Iterator[Row]:
    for metric, value in metrics.items():
        yield {"metric": metric, "value": value, **conditions}


def interval(values: pd.Series) -> tuple[float, float, float]:
    """The mean over seeds, and the ends of its 95% t-interval."""
    if len(values) < 2:
        raise Incomplete("an interval needs at least two seeds")
    mean = values.mean(skipna=False)
    half = stats.t.ppf(0.975, len(values) - 1) * values.sem(skipna=False)
    return mean, mean - half, mean + half


def paired(first: pd.Series, second: pd.Series) -> pd.Series:
    if not first.index.equals(second.index):
        raise Incomplete("the compared arms ran on different seeds")
    return first - second


def with_interval(values: pd.Series, sign: str = "") -> str:
    return "{0:{3}.3f} [{1:{3}.3f}, {2:{3}.3f}]".format(*interval(values), sign)


def plot_band(axes: Axes, rows: pd.DataFrame, x: str, **style: Any) -> None:
    """The mean over seeds against a condition, with its interval if there are seeds enough."""
    groups = rows.groupby(x)["value"]
    at = groups.mean().index.astype(float)
    (line,) = axes.plot(at, groups.mean(), **style)
    if rows["seed"].nunique() > 1:
        _, low, high = np.transpose([interval(values) for _, values in groups])
        axes.fill_between(at, low, high, color=line.get_color(), alpha=0.15, lw=0)


def require(config: ConfigDict, limits: Mapping[str, tuple[float, float]]) -> None:
    """Checks each setting, or each item of a list. Whole limits ask for whole numbers."""
    settings = flatten(config)
    for key, (low, high) in limits.items():
        given, whole = settings[key], isinstance(low, int)
        values = given if isinstance(given, list) else [given]
        kinds = (int,) if whole else (int, float)
        if not values or not all(type(x) in kinds and low <= x <= high for x in values):
            number = "whole number" if whole else "number"
            raise ValueError(f"{key} must be a {number} from {low} to {high}, not {given}")
        if len(set(values)) < len(values):
            raise ValueError(f"{key} repeats a value: {given}")
