"""What the four `gating-*` studies share."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from jax import Array
from matplotlib.axes import Axes

from statelab.launch.analysis.claims import Incomplete, interval
from statelab.launch.training.keys import derive_key

NOTE = 'Shen, "No state, only history", 2026'
OURS = f"questions from {NOTE}; protocols and thresholds are this project's"
FIRST_TUNING_SEED = 100
IMMUNE_BELOW = 0.1  # the size of an update, over the spectral gap


def unit_vectors(key: Array, *shape: int) -> Array:
    x = jax.random.normal(key, shape)
    return x / jnp.linalg.norm(x, axis=-1, keepdims=True)


def tuning_keys(count: int) -> Array:
    """Keys that no reported seed draws, whatever its number."""
    return jnp.stack([derive_key(FIRST_TUNING_SEED + i, "tune") for i in range(count)])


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
