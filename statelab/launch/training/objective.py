"""A model's loss on some examples, and what its gradient costs in memory."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from statelab.launch.errors import InputError
from statelab.launch.training.modes import Needs, Training, measuring, needs_of
from statelab.launch.training.trees import size_of
from statelab.tasks.base import Model, Task


class Examples(NamedTuple):
    """Each one's key, and the example itself if the host has read it."""

    keys: Array
    read: Any = None

    def batch(self, task: Task) -> Any:
        return jax.vmap(task.sample)(self.keys) if self.read is None else self.read


def training_loss(
    model: nn.Module, task: Task, variables: Any, keys: Array, batch: Any, needs: Needs
) -> tuple[Array, dict[str, Any]]:
    """The mean loss, and the collections that the model has updated."""

    def of(keys: Array, batch: Any) -> tuple[Array, dict[str, Any]]:
        training = Training(model, variables, needs, keys[0])
        return _loss(training, task, batch), {c: training.variables[c] for c in needs.updated}

    if needs.updated or not needs.streams:
        return of(keys, batch)
    # Each example draws its own noise, which so does not depend on how the batch is divided.
    return jax.vmap(of)(*_singly((keys, batch)))[0].mean(), {}


def measured_losses(model: nn.Module, task: Task, variables: Any, batch: Any) -> Array:
    """Each example's."""
    loss = functools.partial(_loss, functools.partial(measuring, model, variables), task)
    return jax.vmap(loss)(_singly(batch))


def kept_bytes(model: nn.Module, task: Task, variables: Any) -> tuple[int, int]:
    """What a gradient keeps from the forward pass: whatever the batch, and for each example."""
    needs = needs_of(model, task, variables)

    def kept(examples: int, task: Task, variables: Any) -> Any:
        def loss(params: Any) -> Array:
            return training_loss(model, task, {**variables, "params": params}, keys, batch, needs)[
                0
            ]

        keys = jax.random.split(jax.random.key(0), examples)
        batch = jax.vmap(task.sample)(keys)
        return jax.vjp(loss, variables["params"])[1]

    one, two = (
        size_of(jax.eval_shape(functools.partial(kept, n), task, variables)) for n in (1, 2)
    )
    return 2 * one - two, two - one


def _loss(model: Model, task: Task, batch: Any) -> Array:
    loss = task.loss(task.predict(model, batch), batch)
    if jnp.ndim(loss):
        raise InputError(f"a task's loss must be a scalar, not of shape {jnp.shape(loss)}")
    if jnp.iscomplexobj(loss):
        raise InputError("a task's loss must be real; take the absolute value of a complex error")
    return jnp.asarray(loss, jnp.promote_types(loss.dtype, jnp.float32))


def _singly(tree: Any) -> Any:
    return jax.tree.map(lambda x: x[:, None], tree)
