"""What the four `gating-*` studies share."""

import jax
import jax.numpy as jnp
import pandas as pd
from jax import Array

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
