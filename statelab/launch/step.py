"""The compiled side of training: start, advance and validate a group of seeds."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from statelab.launch.errors import InputError
from statelab.launch.keys import derive_key
from statelab.launch.recipe import Recipe
from statelab.tasks.base import Task

HISTORY = 200  # points of the loss curve
VALIDATION_EXAMPLES = 1024
SLICE_BYTES = 24 * 2**20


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


def loss_curve(sums: Any, counts: Any, step: int, steps: int) -> list[tuple[int, float]]:
    """(step, mean loss) for each stretch begun by `step`; NaN where every step was skipped."""
    width = steps_per_point(steps)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return [(min(at + width, step), float(means[at // width])) for at in range(0, step, width)]


@dataclasses.dataclass(frozen=True)
class Program:
    """A model's training functions on a ("seed", "data") mesh."""

    model: nn.Module
    mesh: Mesh

    def start(self, seeds: Array, task: Task, recipe: Recipe) -> State:
        return self._over_seeds(functools.partial(initial_state, self.model), seeds, task, recipe)

    def advance(
        self, states: State, task: Task, recipe: Recipe, first: Array, stop: Array
    ) -> State:
        """Run the steps from `first` to `stop`. A seed that is already past one sits it out."""

        def run(state: State, task: Task, recipe: Recipe, first: Array, stop: Array) -> State:
            return lax.fori_loop(first, stop, functools.partial(self._step, task, recipe), state)

        return self._over_seeds(run, states, task, recipe, first, stop)

    def validate(self, states: State, task: Task, recipe: Recipe) -> Array:
        """The loss on examples that neither training nor a study's measurements draw."""

        def run(state: State, task: Task, recipe: Recipe) -> Array:
            keys = jax.random.split(derive_key(state.seed, "validate"), VALIDATION_EXAMPLES)

            def loss(key: Array) -> Array:
                return self._loss(state.variables, task, jax.vmap(task.sample)(key[None]))

            # No more at once than in a training step, which is known to fit.
            at_once = 1 << ((recipe.batch // self.mesh.shape["data"]).bit_length() - 1)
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
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=(P("seed"), P()),
            out_specs=P("seed"),
            check_vma=False,
        )(stacked, shared)

    def _loss(self, variables: Any, task: Task, batch: Any) -> Array:
        loss = task.loss(task.predict(functools.partial(self.model.apply, variables), batch), batch)
        if jnp.ndim(loss):
            raise InputError(f"a task's loss must be a scalar, not of shape {jnp.shape(loss)}")
        return loss

    def _gradient(self, variables: Any, task: Task, batch: Any) -> tuple[Array, Any]:
        """A CPU takes a large batch in slices whose activations stay in its cache."""

        def loss(params: Any, batch: Any) -> Array:
            return self._loss({**variables, "params": params}, task, batch)

        params = variables["params"]
        slices = _slices(loss, params, batch) if jax.default_backend() == "cpu" else 1
        if slices == 1:
            return jax.value_and_grad(loss)(params, batch)

        def add(mean: Any, part: Any) -> tuple[Any, None]:
            return optax.tree.add_scale(
                mean, 1 / slices, jax.value_and_grad(loss)(params, part)
            ), None

        parts = jax.tree.map(lambda x: x.reshape(slices, -1, *x.shape[1:]), batch)
        return lax.scan(add, (jnp.zeros(()), optax.tree.zeros_like(params)), parts)[0]

    def _step(self, task: Task, recipe: Recipe, step: Array, state: State) -> State:
        shards = self.mesh.shape["data"]
        keys = jax.random.split(derive_key(state.seed, "train", step), recipe.batch)
        batch = jax.vmap(task.sample)(keys.reshape(shards, -1)[lax.axis_index("data")])
        params = state.variables["params"]
        loss, grads = self._gradient(state.variables, task, batch)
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


def _slices(loss: Callable[[Any, Any], Array], params: Any, batch: Any) -> int:
    """Into how many equal parts to cut the batch, from what one example's gradient must keep."""
    examples, one = len(jax.tree.leaves(batch)[0]), jax.tree.map(lambda x: x[:1], batch)
    kept = jax.eval_shape(lambda: jax.vjp(lambda p: loss(p, one), params)[1])
    # Where the weights are large, adding up their gradients would cost more than slices save.
    most = max(SLICE_BYTES, 8 * size_of(params)) // max(1, size_of(kept) - size_of(params))
    if examples <= 2 * most:
        return 1
    return examples // max(n for n in range(1, max(1, most) + 1) if examples % n == 0)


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


_traced_once = jax.jit(initial_state, static_argnums=0)


def state_shapes(model: nn.Module, task: Task, recipe: Recipe) -> State:
    """The shapes and dtypes of one seed's state."""
    return _traced_once.eval_shape(model, jax.ShapeDtypeStruct((), jnp.uint32), task, recipe)
