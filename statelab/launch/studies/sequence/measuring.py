"""Runs a trained backbone over fresh examples, a few at a time on each device."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from statelab.launch.study import Trained
from statelab.launch.training.devices import spread
from statelab.launch.training.grouping import divisor_up_to
from statelab.launch.training.tuning import tuning
from statelab.tasks.base import Model, Task

Instrument = Callable[..., Any]
"""Maps (model, task, batch, **options) to arrays."""


def observe(
    instrument: Instrument, trained: Trained, task: Task, examples: int, **options: Any
) -> Any:
    """The instrument's outputs for each of several equal batches, stacked on the host."""
    keys = spread(jax.random.split(trained.key("evaluate"), examples))
    mesh = keys.sharding.mesh  # type: ignore[attr-defined]
    fixed = instrument, trained.model, mesh, tuple(options.items())
    return jax.device_get(_observe(*fixed, task, trained.variables, keys))


def on_fixed_examples(trained: Trained) -> Trained:
    """The same model, to be measured on the examples that every other seed is."""
    return dataclasses.replace(trained, seed=0)


def mean_scores(trained: Trained, task: Task, examples: int, **options: Any) -> dict[str, Any]:
    """The task's scores. The options go to the model."""
    stacked = observe(_scores, trained, task, examples, **options)
    return {name: np.mean(values, axis=0, dtype=float) for name, values in stacked.items()}


def _scores(model: Model, task: Task, batch: Any, **options: Any) -> dict[str, Array]:
    return task.scores(task.predict(functools.partial(model, **options), batch), batch)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _observe(
    instrument: Instrument,
    module: Any,
    mesh: Mesh,
    options: tuple,
    task: Task,
    variables: Any,
    keys: Array,
) -> Any:
    length = math.prod(jax.eval_shape(task.sample, keys[0]).tokens.shape)

    def on_device(task: Task, variables: Any, keys: Array) -> Any:
        def one_batch(keys: Array) -> Any:
            model = functools.partial(module.apply, variables)
            return instrument(model, task, jax.vmap(task.sample)(keys), **dict(options))

        size = divisor_up_to(tuning().measured_tokens // length, len(keys))
        return lax.map(one_batch, keys.reshape(-1, size))

    sharded = jax.shard_map(
        on_device, mesh=mesh, in_specs=(P(), P(), P("data")), out_specs=P("data"), check_vma=False
    )
    return sharded(task, variables, keys)
