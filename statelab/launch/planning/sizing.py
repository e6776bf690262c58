"""Refuses a config that cannot fit in memory, before anything is compiled or trained."""

import functools
from collections.abc import Iterator
from typing import Any

import jax

from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Job
from statelab.launch.settings import Settings, flatten
from statelab.launch.training.devices import sharded_ways
from statelab.launch.training.grouping import readable
from statelab.launch.training.modes import measuring
from statelab.launch.training.state import state_shapes
from statelab.launch.training.trees import as_arrays, size_of
from statelab.tasks.base import Task

KEY_BYTES = 8


def require_room(job: Job, preset: Settings, available: float, devices: int) -> None:
    """These are lower bounds, from shapes alone. The compiler's own count comes later."""
    cell = job.cell
    training, anywhere = _raised(job, preset, "train", "task", "model"), _raised(job, preset)
    if not (anywhere and cell.model and cell.task and cell.recipe):
        return  # tracing takes a second, and a preset's own sizes are modest
    model = cell.model
    state = state_shapes(model, *as_arrays((cell.task, cell.recipe)))

    def largest_product(task: Task) -> int:
        def predict(variables: Any, batch: Any) -> Any:
            return task.predict(functools.partial(measuring, model, variables), batch)

        return max(_products(jax.make_jaxpr(predict)(state.variables, _example(task))), default=0)

    # Examples can be drawn one at a time, from the whole batch's keys.
    batch = size_of(_example(cell.task)) + KEY_BYTES * cell.recipe.batch
    held = size_of(state) // sharded_ways(state, cell.recipe.batch, devices, available)
    needs = [("train", held + batch + largest_product(cell.task), training)]
    needs += [("be measured", largest_product(task), anywhere) for task in cell.measured_on]
    for purpose, needed, settings in needs:
        if needed > available and settings:
            least, most = readable(needed), readable(available)
            raise InputError(
                f"a seed of {cell.arm} needs over {least} to {purpose}, on a device that can give "
                f"{most}; lower {' or '.join(settings)}"
            )


def _raised(job: Job, preset: Settings, *sections: str) -> list[str]:
    """The sizes that are above the preset's, in these sections or in any."""

    def size(value: Any) -> int:
        return max((n for n in jax.tree.leaves(value) if type(n) is int), default=0)

    return [
        key
        for key, value in flatten(job.config).items()
        if size(value) > size(preset.get(key))
        and key.startswith(sections or "")
        and key not in ("train.steps", "train.warmup")
    ]


def _example(task: Task) -> Any:
    return jax.eval_shape(lambda: jax.vmap(task.sample)(jax.random.key(0)[None]))


def _products(traced: Any) -> Iterator[int]:
    """The bytes of each matrix product, which unlike most results cannot be fused away."""
    for equation in getattr(traced, "eqns", ()):
        if equation.primitive.name == "dot_general":
            yield size_of(equation.outvars[0].aval)
        for inner in jax.tree.leaves(equation.params):
            yield from _products(inner)
