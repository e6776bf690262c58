"""Finds the array in which a failed step first went wrong, by running that step again."""

from __future__ import annotations

import collections
import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from statelab.launch.training.modes import Training, needs_of
from statelab.launch.training.state import State
from statelab.launch.training.step import Program
from statelab.tasks.base import Task

if TYPE_CHECKING:
    from statelab.launch.recipe import Recipe

FLAGS, LOSS = "statelab_flags", "the loss"


def suspects(
    program: Program, states: State, read: Any, task: Task, recipe: Recipe, step: Array
) -> Mapping[str, Array]:
    """Whether each array holds a NaN or an infinity: up to the loss, and then on the way back."""

    def run(state: State, read: Any, task: Task, recipe: Recipe, step: Array) -> Any:
        examples, layers = program.examples_of(state, read, recipe, step), list[str]()

        def forward(keys: Array, batch: Any) -> Any:
            found = collections.OrderedDict(_flags("the examples' array ", batch))
            # A task that calls the model inside a loop of its own hides the layers.
            with contextlib.suppress(jax.errors.UnexpectedTracerError):
                outputs = _outputs(program.model, task, state.variables, keys[0], batch)
                layers.extend(outputs)
                found |= {f"the output of {k or 'the model'}": x + 0 for k, x in outputs.items()}
            return found

        def place(gradient: tuple[str, Array]) -> int:
            layer = gradient[0].split()[-1].rpartition("/")[0]
            return layers.index(layer) if layer in layers else -1

        found = collections.OrderedDict(_flags("the parameter ", state.variables["params"]))
        found |= program.mean_over(forward, state, task, examples)
        loss, _, grads = program.gradient(state, task, examples)
        found[LOSS] = _bad(loss)
        found.update(sorted(_flags("the gradient of ", grads), key=place, reverse=True))
        return found

    return program.over_seeds(run, states, read, task, recipe, step)


def culprit(found: Mapping[str, Any]) -> str:
    """Masked logits and padding may be infinite by design, and do no harm if the loss is finite."""
    names = list(found)
    names = names if found[LOSS] else names[names.index(LOSS) :]
    return next((name for name in names if found[name]), "the gradient's norm")


def _outputs(model: nn.Module, task: Task, variables: Any, key: Array, batch: Any) -> dict:
    """A flag for each layer, in the order in which they finish."""
    needs, count = needs_of(model, task, variables), itertools.count()
    training = Training(model, variables, needs._replace(updated=(*needs.updated, FLAGS)), key)

    def note(call: Callable[..., Any], args: tuple, kwargs: dict, context: Any) -> Any:
        output, module = call(*args, **kwargs), context.module
        if context.method_name == "__call__" and module.scope:
            module.sow(FLAGS, f"{next(count):09} {'/'.join(module.path)}", _bad(output))
        return output

    with nn.intercept_methods(note):
        task.predict(training, batch)
    sown = jax.tree.leaves_with_path(training.variables.get(FLAGS))
    found: dict[str, Any] = {}
    for name, flag in sorted((str(at[-2].key), flag) for at, flag in sown):
        layer = name.partition(" ")[2]
        found[layer] = found.get(layer, 0) + flag.sum()
    return found


def _flags(kind: str, tree: Any) -> Iterator[tuple[str, Array]]:
    for at, leaf in jax.tree.leaves_with_path(tree):
        yield f"{kind}{jax.tree_util.keystr(at, simple=True, separator='/')}".strip(), _bad(leaf)


def _bad(tree: Any) -> Array:
    floats = [x for x in jax.tree.leaves(tree) if isinstance(x, Array)]
    floats = [x for x in floats if jnp.issubdtype(x.dtype, jnp.inexact)]
    return jnp.asarray(sum(~jnp.isfinite(x).all() for x in floats), jnp.float32)
