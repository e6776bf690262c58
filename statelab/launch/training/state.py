"""One seed's training state, and how it begins."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from statelab.launch.errors import InputError
from statelab.launch.training.keys import derive_key
from statelab.launch.training.modes import in_mode
from statelab.tasks.base import Task

if TYPE_CHECKING:
    from statelab.launch.recipe import Recipe

HISTORY = 200  # points of the loss curve
PATIENCE = 20  # steps skipped in a row, after which a seed is stopped


class Latest(NamedTuple):
    """Of the last step."""

    skipped_in_a_row: Array
    gradient_norm: Array
    rate: Array


class State(NamedTuple):
    """A group stacks these along a leading axis."""

    seed: Array
    step: Array
    variables: Any
    optimizer: Any
    skipped: Array  # steps with a non-finite loss or gradient
    loss_sum: Array  # [HISTORY], over the steps that were not skipped
    loss_count: Array  # [HISTORY]
    masters: Any  # float32 copies of narrower parameters, which would round small updates away
    latest: Latest

    def without_weights(self) -> State:
        return self._replace(variables=None, optimizer=None, masters=None)

    @property
    def stopped(self) -> Array:
        return self.latest.skipped_in_a_row >= PATIENCE

    @property
    def weights(self) -> Any:
        """The parameters as the optimiser sees them: none narrow, and None for integers."""
        params = self.variables["params"]
        return jax.tree.map(_weight, params, _masters(params, self.masters or params))

    def with_weights(self, weights: Any) -> State:
        params = self.variables["params"]
        return self._replace(
            variables={**self.variables, "params": as_parameters(weights, params)},
            masters=self.masters and _masters(params, weights),
        )


def as_parameters(weights: Any, like: Any) -> Any:
    return jax.tree.map(
        lambda old, new: old if new is None else new.astype(old.dtype), like, weights
    )


def _weight(parameter: Array, master: Array | None) -> Array | None:
    trainable = jnp.issubdtype(parameter.dtype, jnp.inexact)
    return master if master is not None else parameter if trainable else None


def _masters(params: Any, values: Any) -> Any:
    def master(parameter: Array, value: Array) -> Array | None:
        narrow = jnp.issubdtype(parameter.dtype, jnp.floating) and parameter.dtype.itemsize < 4
        return value.astype(jnp.float32) if narrow else None

    return jax.tree.map(master, params, values)


def initial_state(
    model: nn.Module, seed: Array, task: Task, recipe: Recipe, example: Any = None
) -> State:
    if example is None:
        example = jax.vmap(task.sample)(derive_key(seed, "example")[None])
    variables: dict[str, Any] = {}

    def initialise(*args: Any, rngs: Any = None, **kwargs: Any) -> Any:
        keys = {"params": derive_key(seed, "init")} | (rngs if isinstance(rngs, dict) else {})
        with in_mode(training=True):
            output, made = model.init_with_output(keys, *args, **kwargs)
        variables.update(jax.tree.map(_storable, made))
        return output

    task.predict(initialise, example)
    if not jax.tree.leaves(params := variables.get("params")):
        raise InputError(f"{type(model).__name__} has no parameters to train; give it no recipe")
    masters = _masters(params, params)
    zero, sums = jnp.zeros((), jnp.int32), jnp.zeros(HISTORY, jnp.float32)
    latest = Latest(zero, sums[0], sums[0])
    masters = masters if jax.tree.leaves(masters) else None
    state = State(seed, zero, variables, None, zero, sums, sums.astype(jnp.int32), masters, latest)
    return state._replace(optimizer=recipe.transformation(0).init(state.weights))


def _storable(variable: Any) -> Array:
    if jax.dtypes.issubdtype(dtype := jnp.asarray(variable).dtype, jax.dtypes.prng_key):
        raise InputError("a variable holds a typed random key; keep its jax.random.key_data")
    return jnp.asarray(variable, dtype)  # no longer weakly typed


_traced_once: Any = jax.jit(initial_state, static_argnums=0)


def forget_shapes() -> None:
    _traced_once.clear_cache()


def state_shapes(model: nn.Module, task: Task, recipe: Recipe) -> State:
    """The shapes and dtypes of one seed's state."""
    return _traced_once.eval_shape(model, jax.ShapeDtypeStruct((), jnp.uint32), task, recipe)


def steps_per_point(steps: Any) -> Any:
    return (steps + HISTORY - 1) // HISTORY


def loss_curve(state: State, steps: int) -> list[tuple[int, float]]:
    """(step, mean loss) for each stretch that a seed has begun; NaN if it skipped all of one."""
    width, step, counts = steps_per_point(steps), int(state.step), np.asarray(state.loss_count)
    means = np.where(counts > 0, np.asarray(state.loss_sum) / np.maximum(counts, 1), np.nan)
    return [(min(at + width, step), float(means[at // width])) for at in range(0, step, width)]
