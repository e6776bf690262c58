"""A cell's training program, compiled for a group of seeds that fits the devices' memory."""

from __future__ import annotations

import functools
import math
import re
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from statelab.launch.errors import InputError
from statelab.launch.training import devices, processes
from statelab.launch.training.grouping import Share, largest_share
from statelab.launch.training.lanes import Lanes
from statelab.launch.training.precision import EXACT
from statelab.launch.training.progress import Monitor
from statelab.launch.training.step import (
    Program,
    State,
    abstract,
    as_arrays,
    forget_shapes,
    state_shapes,
)
from statelab.launch.training.tuning import tuning
from statelab.tasks.base import Task, in_split

if TYPE_CHECKING:
    from statelab.launch.study import Cell


class CompiledCell:
    """Every process must make the same calls in the same order."""

    def __init__(
        self,
        cell: Cell,
        seeds: int,
        most_per_device: int | None,
        monitor: Monitor,
        precision: str = EXACT,
    ) -> None:
        if cell.model is None or cell.task is None or cell.recipe is None:
            raise InputError(f"arm {cell.arm!r} needs a model, a task and a recipe to be trained")
        self.monitor, self.steps, self.snapshots = monitor, cell.recipe.steps, cell.snapshots
        self.model, self.precision = cell.model, precision
        self.recipe, self.task = as_arrays(cell.recipe), as_arrays(cell.task)
        # The step at which each stage ends, and its task.
        self.stages = [(round(end * self.steps), as_arrays(task)) for end, task in cell.curriculum]
        self.stages.append((self.steps, self.task))
        with monitor.timing("compiling"):
            self.shapes = state_shapes(self.model, self.task, self.recipe)
        for count in (None, 1):  # every device, or one where several could hang
            mesh = devices.make_mesh(seeds, cell.recipe.batch, count)
            share = self._share(mesh, seeds, most_per_device)
            if not any(map(devices.may_deadlock, self._advancers(mesh, share))):
                break
        self.program, self.size = self._program(mesh, share), share.seeds * mesh.shape["seed"]
        self.lanes = Lanes(mesh, self.size)

    def start(self, seeds: Sequence[int]) -> State:
        held = {lane: np.uint32(seeds[lane]) for lane in self.lanes.held}
        return self._call("start", self.lanes.to_devices(held), self.task)[0]

    def advance(self, states: State, task: Task, first: int, stop: int) -> tuple[State, float]:
        """The states after one compiled call, and the seconds that it took."""
        return self._call("advance", states, task, np.int32(first), np.int32(stop))

    def validate(self, states: State) -> Array:
        return self._call("validate", states, in_split(self.task, "validation"))[0]

    def memory(self, mesh: Mesh, share: Share) -> float:
        """The bytes that a device needs for this share."""
        try:
            usages = [compiled.memory_analysis() for compiled in self._advancers(mesh, share)]
            needed = max(u.argument_size_in_bytes + u.temp_size_in_bytes for u in usages)
        except jax.errors.JaxRuntimeError as error:
            # A TPU's compiler refuses what does not fit, and so does a GPU's autotuner.
            if not re.search("RESOURCE_EXHAUSTED|[Oo]ut of memory", str(error)):
                raise
            needed = math.inf
        return max(processes.from_each_process(needed))

    def _share(self, mesh: Mesh, seeds: int, most_per_device: int | None) -> Share:
        seeds, batch = (
            math.ceil(seeds / mesh.shape["seed"]),
            self.recipe.batch // mesh.shape["data"],
        )
        wanted = Share(most_per_device or tuning().seeds_per_device or seeds, batch)
        memory = functools.partial(self.memory, mesh)
        return largest_share(wanted, seeds, batch, memory, devices.memory_per_device())[0]

    def _program(self, mesh: Mesh, share: Share) -> Program:
        return Program(self.model, mesh, share.examples, self.precision, tuning().slice_bytes)

    def _advancers(self, mesh: Mesh, share: Share) -> list[Any]:
        size, program, step = (
            share.seeds * mesh.shape["seed"],
            self._program(mesh, share),
            np.int32(0),
        )
        states = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), self.shapes
        )
        return [
            self._compiled(program, "advance", states, task, self.recipe, step, step)
            for _, task in self.stages
        ]

    def _compiled(self, program: Program, name: str, *arguments: Any) -> Any:
        with self.monitor.timing("compiling"):
            return _compile(program, name, *abstract(arguments))

    def _call(self, name: str, stacked: Any, task: Task, *rest: Any) -> tuple[Any, float]:
        arguments = stacked, task, self.recipe, *rest
        compiled = self._compiled(self.program, name, *arguments)
        processes.wait_for_all()  # a collective would wait for ever for a process that has failed
        began = time.perf_counter()
        with self.monitor.timing("training"):
            return jax.block_until_ready(compiled(*arguments)), time.perf_counter() - began


def forget() -> None:
    """The next cell is traced again. An equal program is still found in the cache on disk."""
    _compile.cache_clear()
    forget_shapes()


@functools.lru_cache(maxsize=64)
def _compile(program: Program, name: str, structure: Any, shapes: tuple) -> Any:
    """Keyed by shapes, so cells that differ only in values share the result."""
    stacked, *shared = jax.tree.unflatten(structure, shapes)
    by_seed, everywhere = (NamedSharding(program.mesh, spec) for spec in (P("seed"), P()))
    function = jax.jit(
        getattr(program, name),
        in_shardings=(by_seed, *[everywhere] * len(shared)),
        out_shardings=by_seed,
        donate_argnums=(0,) if name == "advance" else (),
    )
    return function.lower(stacked, *shared).compile()
