"""The floors under recall from a bounded state, and the one constant fitted to them."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

BITS = 8  # in a binding's value


def load_ratio(N: ArrayLike, scalars: float, bits_per_scalar: float) -> np.ndarray:
    """x: the bits that N bindings carry, over the bits that the state holds."""
    return np.asarray(N, float) * BITS / (scalars * bits_per_scalar)


def shannon_floor(x: ArrayLike) -> np.ndarray:
    """The least log-loss, in bits."""
    return BITS * np.maximum(0, 1 - 1 / np.asarray(x))


def fano_floor(x: ArrayLike) -> np.ndarray:
    """The least error."""
    return np.maximum(0, (shannon_floor(x) - 1) / BITS)


def collision_floor(collisions: int) -> tuple[float, float]:
    """The least error and log-loss of any model, when each key has that many other values."""
    return collisions / (collisions + 1), float(np.log2(collisions + 1))


def half_load(errors: pd.Series) -> float:
    """The load at which the error first rises through a half, interpolated in log N; or NaN."""
    above = np.flatnonzero(errors.to_numpy() >= 0.5)
    if not len(above) or above[0] == 0:
        return np.nan
    around = errors.iloc[above[0] - 1 : above[0] + 1]
    return float(np.exp(np.interp(0.5, around, np.log(around.index))))


def effective_bits(errors: pd.Series, scalars: float) -> float:
    """p_eff: the bits a scalar would hold, if the state were just full where half is lost."""
    return BITS * half_load(errors) / scalars
