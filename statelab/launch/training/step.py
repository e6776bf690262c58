"""The compiled side of training: start, advance and validate a group of seeds."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from statelab.launch.errors import InputError
from statelab.launch.training.grouping import divisor_up_to
from statelab.launch.training.keys import derive_key
from statelab.launch.training.precision import EXACT
from statelab.tasks.base import Task

if TYPE_CHECKING:
    from statelab.launch.recipe import Recipe

HISTORY = 200  # points of the loss curve
VALIDATION_EXAMPLES = 1024


class State(NamedTuple):
    """One seed's whole training state. A group stacks these along a leading axis."""

    seed: Array
    step: Array
    variables: Any
    optimizer: Any
    skipped: Array  # steps with a non-finite loss or gradient
    loss_sum: Array  # [HISTORY], over the steps that were not skipped
    loss_count: Array  # [HISTORY]


def steps_per_point(steps: Any) -> Any:
    return (steps + HISTORY - 1) // HISTORY


def loss_curve(state: State, steps: int) -> list[tuple[int, float]]:
    """(step, mean loss) for each stretch that a seed has begun; NaN if it skipped all of one."""
    width, step, counts = steps_per_point(steps), int(state.step), np.asarray(state.loss_count)
    means = np.where(counts > 0, np.asarray(state.loss_sum) / np.maximum(counts, 1), np.nan)
    return [(min(at + width, step), float(means[at // width])) for at in range(0, step, width)]


@dataclasses.dataclass(frozen=True)
class Program:
    """A model's training functions on a ("seed", "data") mesh."""

    model: nn.Module
    mesh: Mesh
    examples: int  # the most of a seed's batch that a device takes at once
    precision: str = EXACT  # of the model's products in a step; data and optimiser stay exact
    slice_bytes: int | None = None  # fewer examples still, if their activations outgrow this

    def start(self, seeds: Array, task: Task, recipe: Recipe) -> State:
        return self._over_seeds(functools.partial(initial_state, self.model), seeds, task, recipe)

    def advance(
        self, states: State, task: Task, recipe: Recipe, first: Array, stop: Array
    ) -> State:
        """Run the steps from `first` to `stop`. A seed that is already past one sits it out."""

        def run(state: State, task: Task, recipe: Recipe, first: Array, stop: Array) -> State:
            return lax.fori_loop(first, stop, functools.partial(self.step, task, recipe), state)

        return self._over_seeds(run, states, task, recipe, first, stop)

    def validate(self, states: State, task: Task, recipe: Recipe) -> Array:
        """The loss on examples that neither training nor a study's measurements draw."""

        def run(state: State, task: Task, recipe: Recipe) -> Array:
            keys = jax.random.split(derive_key(state.seed, "validate"), VALIDATION_EXAMPLES)

            def loss(key: Array) -> Array:
                return mean_loss(
                    self.model, task, state.variables, jax.vmap(task.sample)(key[None])
                )

            # No more at once than in a training step, which is known to fit.
            at_once = 1 << (self.examples.bit_length() - 1)
            return lax.map(loss, keys, batch_size=min(at_once, VALIDATION_EXAMPLES)).mean()

        return self._over_seeds(run, states, task, recipe)

    def _over_seeds(self, function: Callable[..., Any], stacked: Any, *shared: Any) -> Any:
        def on_device(stacked: Any, shared: tuple) -> Any:
            if len(jax.tree.leaves(stacked)[0]) > 1:
                return jax.vmap(lambda one: function(one, *shared))(stacked)
            # XLA's CPU sums run several times slower under an axis of length one.
            alone = function(jax.tree.map(lambda x: x[0], stacked), *shared)
            return jax.tree.map(lambda x: x[None], alone)

        # Unchecked, so that users' models need not mark which of their values vary by device.
        sharded = jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(P("seed"), P()),
            out_specs=P("seed"),
            check_vma=False,
        )
        with jax.default_matmul_precision(EXACT):
            return sharded(stacked, shared)

    def _gradient(self, variables: Any, task: Task, keys: Array) -> tuple[Array, Any]:
        """The mean loss and gradient, accumulated over slices of the batch if need be."""

        def of(keys: Array) -> tuple[Array, Any]:
            def loss(params: Any) -> Array:
                return mean_loss(self.model, task, {**variables, "params": params}, batch)

            batch = jax.vmap(task.sample)(keys)
            with jax.default_matmul_precision(self.precision):
                return jax.value_and_grad(loss)(variables["params"])

        slices = len(keys) // self._slice(variables, task, len(keys))
        if slices == 1:
            return of(keys)

        def add(mean: Any, keys: Array) -> tuple[Any, None]:
            return optax.tree.add_scale(mean, 1 / slices, of(keys)), None

        zeros = jnp.zeros(()), optax.tree.zeros_like(variables["params"])
        return lax.scan(add, zeros, keys.reshape(slices, -1))[0]

    def _slice(self, variables: Any, task: Task, batch: int) -> int:
        if self.slice_bytes is None:
            return self.examples
        one, two = (kept_bytes(self.model, task, variables, examples) for examples in (1, 2))
        # Each slice pays again for the weights, which a loop over time may keep for every token.
        fixed = max(size_of(variables["params"]), 2 * one - two)
        most = max(self.slice_bytes, 8 * fixed) // max(1, one - fixed)
        return self.examples if self.examples <= 2 * most else divisor_up_to(most, batch)

    def step(self, task: Task, recipe: Recipe, step: Array, state: State) -> State:
        shards = self.mesh.shape["data"]
        keys = jax.random.split(derive_key(state.seed, "train", step), recipe.batch)
        keys = keys.reshape(shards, -1)[lax.axis_index("data")]
        params = state.variables["params"]
        loss, grads = self._gradient(state.variables, task, keys)
        if shards > 1:
            loss, grads = lax.pmean((loss, grads), "data")
        updates, optimizer = recipe.transformation(step).update(grads, state.optimizer, params)

        due = state.step == step
        taken = due & jnp.isfinite(loss + optax.tree.norm(grads))
        params, optimizer = optax.tree.where(
            taken, (optax.apply_updates(params, updates), optimizer), (params, state.optimizer)
        )
        point = step // steps_per_point(recipe.steps)
        return State(
            seed=state.seed,
            step=state.step + due,
            variables={**state.variables, "params": params},
            optimizer=optimizer,
            skipped=state.skipped + (due & ~taken),
            loss_sum=state.loss_sum.at[point].add(jnp.where(taken, loss, 0)),
            loss_count=state.loss_count.at[point].add(taken),
        )


def size_of(tree: Any) -> int:
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(tree))


def as_arrays(tree: Any) -> Any:
    """Python numbers become arrays of JAX's default types, without touching a device."""
    return jax.tree.map(
        lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), tree
    )


def abstract(tree: Any) -> tuple[Any, tuple]:
    """A tree's structure and shapes, which can key a cache."""
    leaves, structure = jax.tree.flatten(tree)
    return structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


def mean_loss(model: nn.Module, task: Task, variables: Any, batch: Any) -> Array:
    loss = task.loss(task.predict(functools.partial(model.apply, variables), batch), batch)
    if jnp.ndim(loss):
        raise InputError(f"a task's loss must be a scalar, not of shape {jnp.shape(loss)}")
    return loss


def kept_bytes(model: nn.Module, task: Task, variables: Any, examples: int) -> int:
    """What a gradient keeps from the forward pass: activations, and most of the parameters."""

    def kept(task: Task, variables: Any) -> Any:
        def loss(params: Any) -> Array:
            return mean_loss(model, task, {**variables, "params": params}, batch)

        batch = jax.vmap(task.sample)(jax.random.split(jax.random.key(0), examples))
        return jax.vjp(loss, variables["params"])[1]

    return size_of(jax.eval_shape(kept, task, variables))


def initial_state(model: nn.Module, seed: Array, task: Task, recipe: Recipe) -> State:
    example = jax.vmap(task.sample)(derive_key(seed, "example")[None])
    variables: dict[str, Any] = {}

    def initialise(*args: Any, **kwargs: Any) -> Any:
        output, made = model.init_with_output(derive_key(seed, "init"), *args, **kwargs)
        variables.update(made)
        return output

    task.predict(initialise, example)
    optimizer = recipe.transformation(0).init(variables["params"])
    zero, sums = jnp.zeros((), jnp.int32), jnp.zeros(HISTORY, jnp.float32)
    return State(seed, zero, variables, optimizer, zero, sums, sums.astype(jnp.int32))


_traced_once: Any = jax.jit(initial_state, static_argnums=0)


def forget_shapes() -> None:
    _traced_once.clear_cache()


def state_shapes(model: nn.Module, task: Task, recipe: Recipe) -> State:
    """The shapes and dtypes of one seed's state."""
    return _traced_once.eval_shape(model, jax.ShapeDtypeStruct((), jnp.uint32), task, recipe)
