"""Digests of what JAX would run. They ignore names, order, and results that nothing uses."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.extend.core import Literal
from jax.sharding import AbstractMesh, AxisType

from statelab.launch.provenance.graph import Graph, array_digest
from statelab.launch.study import Cell
from statelab.launch.training.layout import Layout
from statelab.launch.training.modes import measuring
from statelab.launch.training.precision import EXACT
from statelab.launch.training.state import initial_state
from statelab.launch.training.step import Program
from statelab.launch.training.trees import abstract, as_arrays
from statelab.launch.workdir.store import digest

SCHEDULE = ("steps", "warmup")  # of a recipe: they may differ when a seed trains on


class Tracer:
    """Cells that differ only in numbers are traced once."""

    def __init__(self) -> None:
        self._traced = functools.cache(_trace)

    def digests(self, cell: Cell, precision: str) -> dict[str, str]:
        """Of the model's prediction, and of everything in training."""
        if not (cell.model and cell.task and cell.recipe):
            return {}
        recipe = cell.recipe.replace(**dict.fromkeys(SCHEDULE, 0))  # type: ignore[attr-defined]
        found = []
        for task in (*(task for _, task in cell.curriculum), cell.task):
            given = as_arrays((task, recipe))
            traced, shapes = self._traced(cell.model, precision, *abstract(given))
            values = list(map(array_digest, jax.tree.leaves(given)))
            results = iter(_results(traced, values))
            found.append(jax.tree.map(lambda _, results=results: next(results), shapes))
        named = [
            [(jax.tree_util.keystr(at), x) for at, x in jax.tree.leaves_with_path(t)] for t in found
        ]
        return {"model": digest(jax.tree.leaves(found[-1]["model"])), "training": digest(named)}


def _trace(model: Any, precision: str, structure: Any, shapes: tuple) -> tuple[Any, Any]:
    task, recipe = jax.tree.unflatten(structure, shapes)
    mesh = AbstractMesh((1, 1), ("seed", "data"))
    program = Program(model, Layout(mesh), recipe.batch, precision)  # type: ignore[arg-type]

    def everything(task: Any, recipe: Any, seed: Any, step: Any) -> Any:
        shapes = jax.eval_shape(jax.vmap(task.sample), jax.random.key(0)[None])
        batch = jax.tree.map(jax.numpy.zeros_like, shapes)  # so that the data is left out
        first = initial_state(model, seed, task, recipe, batch)
        prediction = task.predict(functools.partial(measuring, model, first.variables), batch)
        return {"model": prediction, "step": program.step(None, task, recipe, step, first)}

    # On one device, since the scans' tiles follow the number of devices.
    one = AbstractMesh((1,), ("device",), axis_types=(AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(one), jax.default_matmul_precision(EXACT):
        trace = jax.make_jaxpr(everything, axis_env=[("data", 1)], return_shape=True)
        return trace(task, recipe, np.uint32(0), np.int32(0))


def _results(closed: Any, given: Sequence[str] = ()) -> list[str]:
    """Each result's digest. An input is known by its value if given, and else by its place."""
    jaxpr, describe = getattr(closed, "jaxpr", closed), Graph({}).describe
    known = dict(zip(jaxpr.constvars, map(describe, getattr(closed, "consts", ())), strict=False))
    free = [v for v in (*jaxpr.constvars, *jaxpr.invars) if v not in known]
    places = [*given, *range(len(free) - len(given))]
    known |= {v: f"{place}{v.aval}" for v, place in zip(free, places, strict=True)}

    def read(atom: Any) -> str:
        return describe(np.asarray(atom.val)) if isinstance(atom, Literal) else known[atom]

    for step in jaxpr.eqns:
        kind = step.primitive.name
        settings = {
            name: _setting(value, describe if "callback" in kind else None)
            for name, value in step.params.items()
            if name != "name"
        }
        made = digest([kind, settings, list(map(read, step.invars))])
        known |= {v: f"{made}{i}{v.aval}" for i, v in enumerate(step.outvars)}
    return list(map(read, jaxpr.outvars))


def _setting(value: Any, describe: Callable[[Any], str] | None) -> Any:
    """Only a callback's functions matter: any other's effect is already in the trace."""
    if hasattr(value, "eqns"):
        return _results(value)
    if isinstance(value, tuple | list):
        return [_setting(item, describe) for item in value]
    if describe:
        return describe(value)
    return None if "0x" in (shown := str(value)) or callable(value) else shown
