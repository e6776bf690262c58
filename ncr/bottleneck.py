"""Checks that an arm's answer depends on the episode only through the state that it wrote."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ncr.arms import Arm


def bottleneck_leak(
    arm: Arm, variables: Any, state: Array, keys: Array, values: Array, queries: Array
) -> Array:
    """The most that an answer moves when episodes are swapped but their states are held."""

    def hold_state(method: Callable, args: Any, kwargs: Any, context: Any) -> Any:
        return state if context.method_name == "write" else method(*args, **kwargs)

    with nn.intercept_methods(hold_state):
        own, swapped = (
            arm.apply(variables, jnp.roll(keys, by, 0), jnp.roll(values, by, 0), queries, (1, 2))
            for by in (0, 1)
        )
    return jnp.abs(jnp.subtract(own, swapped)).max()  # type: ignore[arg-type]
