"""A cell's training program, compiled for a group of seeds that fits the devices' memory."""

import functools
import math
import time
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from statelab.launch import devices
from statelab.launch.errors import InputError
from statelab.launch.monitor import Monitor
from statelab.launch.step import Program, State, state_shapes
from statelab.launch.study import Cell
from statelab.tasks.base import Task, in_split

CPU_SEEDS = 4  # more than this on one core outgrow its cache, and each runs slower


class CompiledCell:
    """Every process must make the same calls in the same order."""

    def __init__(
        self, cell: Cell, seeds: int, most_per_device: int | None, monitor: Monitor
    ) -> None:
        if cell.model is None or cell.task is None or cell.recipe is None:
            raise InputError(f"arm {cell.arm!r} needs a model, a task and a recipe to be trained")
        self.monitor, self.steps, self.snapshots = monitor, cell.recipe.steps, cell.snapshots
        self.recipe, self.task = as_arrays(cell.recipe), as_arrays(cell.task)
        # The step at which each stage ends, and its task.
        self.stages = [(round(end * self.steps), as_arrays(task)) for end, task in cell.curriculum]
        self.stages.append((self.steps, self.task))
        for count in (None, 1):  # every device, or one where several could hang
            self.program = Program(cell.model, devices.make_mesh(seeds, cell.recipe.batch, count))
            self.size = self._group_size(seeds, most_per_device)
            if not any(map(devices.may_deadlock, self._advancers(self.size))):
                break

    def start(self, seeds: Sequence[int]) -> State:
        return self._call("start", self.place(np.array(seeds, np.uint32)), self.task)[0]

    def advance(self, states: State, task: Task, first: int, stop: int) -> tuple[State, float]:
        """The states after one compiled call, and the seconds that it took."""
        return self._call("advance", states, task, np.int32(first), np.int32(stop))

    def validate(self, states: State) -> Array:
        return self._call("validate", states, in_split(self.task, "validation"))[0]

    def place(self, stacked: Any) -> Any:
        sharding = NamedSharding(self.program.mesh, P("seed"))
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), stacked
        )

    def memory(self, size: int) -> int:
        """The bytes that a device needs to train a group of this size."""
        usages = (compiled.memory_analysis() for compiled in self._advancers(size))
        return max(usage.argument_size_in_bytes + usage.temp_size_in_bytes for usage in usages)

    def _group_size(self, seeds: int, most_per_device: int | None) -> int:
        """As many seeds as fit, spread evenly over the groups."""
        width, available = self.program.mesh.shape["seed"], devices.memory_per_device()
        total = math.ceil(seeds / width)
        on_cpu = jax.default_backend() == "cpu"
        most = min(total, most_per_device or (CPU_SEEDS if on_cpu else total))
        while True:
            per_device = math.ceil(total / math.ceil(total / most))
            needed = self.memory(per_device * width)
            if needed <= available:
                return per_device * width
            if per_device == 1:
                raise InputError(
                    f"one seed needs {needed / 2**30:.1f} GiB on a device that can give "
                    f"{available / 2**30:.1f}; lower train.batch, or the model's size"
                )
            most = max(1, per_device * available // needed)

    def _advancers(self, size: int) -> list[Any]:
        with self.monitor.timing("compiling"):
            one = state_shapes(self.program.model, self.task, self.recipe)
        states = jax.tree.map(lambda x: jax.ShapeDtypeStruct((size, *x.shape), x.dtype), one)
        step = np.int32(0)
        return [
            self._compiled("advance", states, t, self.recipe, step, step) for _, t in self.stages
        ]

    def _compiled(self, name: str, *arguments: Any) -> Any:
        leaves, structure = jax.tree.flatten(arguments)
        shapes = tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)
        with self.monitor.timing("compiling"):
            return _compile(self.program, name, structure, shapes)

    def _call(self, name: str, stacked: Any, task: Task, *rest: Any) -> tuple[Any, float]:
        arguments = stacked, task, self.recipe, *rest
        compiled, began = self._compiled(name, *arguments), time.perf_counter()
        with self.monitor.timing("training"):
            return jax.block_until_ready(compiled(*arguments)), time.perf_counter() - began


def as_arrays(tree: Any) -> Any:
    """Python numbers become arrays of JAX's default types, without touching a device."""
    return jax.tree.map(
        lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), tree
    )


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
