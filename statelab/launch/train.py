"""The one training loop: groups of seeds, many steps a call, checkpoints and preemption."""

import contextlib
import functools
import math
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from jax.sharding import NamedSharding
from jax.sharding import PartitionSpec as P

from statelab.launch import checkpoints, devices
from statelab.launch.errors import InputError, Preempted
from statelab.launch.monitor import Monitor, loss_curve
from statelab.launch.step import Program, State
from statelab.launch.study import Cell
from statelab.tasks.base import Task

CALL_SECONDS = 1.0  # the aim for one compiled call, and so the delay in answering a signal
SAVE_SECONDS = 60.0


class Trainer:
    """Trains a cell's seeds. Every process makes the same calls in the same order."""

    def __init__(
        self, cell: Cell, seeds: int, most_per_device: int | None, monitor: Monitor
    ) -> None:
        if cell.model is None or cell.task is None or cell.recipe is None:
            raise InputError(f"arm {cell.arm!r} needs a model, a task and a recipe to be trained")
        self.monitor, self.steps = monitor, cell.recipe.steps
        self.program = Program(cell.model, devices.make_mesh(seeds, cell.recipe.batch))
        self.recipe, self.task = as_arrays(cell.recipe), as_arrays(cell.task)
        self.stages = [(round(end * self.steps), as_arrays(task)) for end, task in cell.curriculum]
        self.stages.append((self.steps, self.task))
        self.size = self._group_size(seeds, most_per_device)
        if any(devices.may_deadlock(self._advance(self.size, task)) for _, task in self.stages):
            self.program = Program(cell.model, devices.make_mesh(seeds, cell.recipe.batch, count=1))
            self.size = self._group_size(seeds, most_per_device)

    def train(self, folders: Mapping[int, epath.Path]) -> dict[int, dict[str, Any]]:
        """Take each seed to the last step. Returns what training itself measured of each."""
        seeds = list(folders)
        summaries: dict[int, dict[str, Any]] = {}
        with _stop_requests() as stopping:
            for first in range(0, len(seeds), self.size):
                group = {seed: folders[seed] for seed in seeds[first : first + self.size]}
                summaries |= self._train_group(group, stopping)
        return summaries

    def _train_group(
        self, folders: Mapping[int, epath.Path], stopping: threading.Event
    ) -> dict[int, dict[str, Any]]:
        states, saved = self._resume(folders)
        step, count, next_save = min(saved.values()), 1, time.monotonic() + SAVE_SECONDS
        with self.monitor.group(folders, step, self.steps) as show:
            while step < self.steps:
                end, task = next(stage for stage in self.stages if stage[0] > step)
                stop = min(step + count, end, self.steps)
                arguments = states, task, self.recipe, np.int32(step), np.int32(stop)
                states, seconds = self._call("advance", *arguments)
                # The processes must agree on each decision, or their collectives would not pair up.
                now = [stopping.is_set(), time.monotonic() - next_save, seconds]
                stopped, overdue, seconds = np.max(devices.from_each_process(now), axis=0)
                count = max(1, min(8 * count, int(CALL_SECONDS * (stop - step) / seconds)))
                step = stop
                show(step, devices.to_host(states._replace(variables=None, optimizer=None)))
                if stopped or overdue > 0 or step == self.steps:
                    began = time.monotonic()
                    _save(devices.to_host(states), folders, saved)
                    # Slow saves come less often, so that they take under 2% of the time.
                    next_save = time.monotonic() + SAVE_SECONDS * max(1, time.monotonic() - began)
                if stopped:
                    raise Preempted
        losses, _ = self._call("validate", states, self.task, self.recipe)
        states, losses = devices.to_host((states._replace(optimizer=None), losses))
        return {
            seed: _summary(_lane(states, i), losses[i], self.steps)
            for i, seed in enumerate(folders)
        }

    def _resume(self, folders: Mapping[int, epath.Path]) -> tuple[State, dict[int, int]]:
        """The group's states, padded with copies of its last seed, and each seed's saved step."""
        seeds = [*folders, *[list(folders)[-1]] * (self.size - len(folders))]
        shapes = self._shapes(self.size)
        like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), shapes)
        found = {seed: checkpoints.restore(folder, like) for seed, folder in folders.items()}
        saved = {seed: 0 if state is None else int(state.step) for seed, state in found.items()}
        if any(
            other != list(saved.values())
            for other in devices.from_each_process(list(saved.values()))
        ):
            raise OSError("the processes see different checkpoints; they must share one workdir")
        lanes = [found[seed] for seed in seeds]
        if 0 in saved.values():
            fresh, _ = self._call(
                "start", self._place(np.array(seeds, np.uint32)), self.task, self.recipe
            )
            fresh = devices.to_host(fresh)
            lanes = [_lane(fresh, i) if lane is None else lane for i, lane in enumerate(lanes)]
        return self._place(jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)), saved

    def _group_size(self, seeds: int, most_per_device: int | None) -> int:
        """Seeds in a group: as many as fit in memory, spread evenly over the groups."""
        width, memory = self.program.mesh.shape["seed"], devices.memory_per_device()
        total = math.ceil(seeds / width)
        most = min(total, most_per_device or total)
        while True:
            lanes = math.ceil(total / math.ceil(total / most))
            usages = (self._advance(lanes * width, t).memory_analysis() for _, t in self.stages)
            needed = max(u.argument_size_in_bytes + u.temp_size_in_bytes for u in usages)
            if needed <= memory:
                return lanes * width
            if lanes == 1:
                raise InputError(
                    f"one seed needs {needed / 2**30:.1f} GiB on a device that can give "
                    f"{memory / 2**30:.1f}; lower train.batch, or the model's size"
                )
            most = max(1, lanes * memory // needed)

    def _advance(self, size: int, task: Task) -> Any:
        step = np.int32(0)
        return self._compiled("advance", self._shapes(size), task, self.recipe, step, step)

    def _shapes(self, size: int) -> State:
        seeds = jax.ShapeDtypeStruct((size,), np.uint32)
        with self.monitor.timing("compiling"):
            return _start_shapes(self.program, *_signature((seeds, self.task, self.recipe)))

    def _place(self, stacked: Any) -> Any:
        sharding = NamedSharding(self.program.mesh, P("seed"))
        return jax.tree.map(
            lambda x: jax.make_array_from_callback(x.shape, sharding, x.__getitem__), stacked
        )

    def _compiled(self, name: str, *arguments: Any) -> Any:
        with self.monitor.timing("compiling"):
            return _compile(self.program, name, *_signature(arguments))

    def _call(self, name: str, *arguments: Any) -> tuple[Any, float]:
        compiled, began = self._compiled(name, *arguments), time.perf_counter()
        with self.monitor.timing("training"):
            return jax.block_until_ready(compiled(*arguments)), time.perf_counter() - began


def as_arrays(tree: Any) -> Any:
    return jax.tree.map(
        lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(np.asarray(x).dtype)), tree
    )


def _signature(arguments: tuple) -> tuple[Any, tuple]:
    leaves, structure = jax.tree.flatten(arguments)
    return structure, tuple(jax.ShapeDtypeStruct(leaf.shape, leaf.dtype) for leaf in leaves)


@functools.lru_cache(maxsize=64)
def _start_shapes(program: Program, structure: Any, leaves: tuple) -> State:
    return jax.eval_shape(program.start, *jax.tree.unflatten(structure, leaves))


@functools.lru_cache(maxsize=64)
def _compile(program: Program, name: str, structure: Any, leaves: tuple) -> Any:
    """Keyed by shapes, so cells that differ only in values share the result."""
    stacked, *shared = jax.tree.unflatten(structure, leaves)
    by_seed, everywhere = (NamedSharding(program.mesh, spec) for spec in (P("seed"), P()))
    function = jax.jit(
        getattr(program, name),
        in_shardings=(by_seed, *[everywhere] * len(shared)),
        out_shardings=by_seed,
        donate_argnums=(0,) if name == "advance" else (),
    )
    return function.lower(stacked, *shared).compile()


def _lane(states: State, index: int) -> State:
    return jax.tree.map(lambda x: x[index, ...], states)


def _save(states: State, folders: Mapping[int, epath.Path], saved: dict[int, int]) -> None:
    for index, (seed, folder) in enumerate(folders.items()):
        step = int(states.step[index])
        if step > saved[seed]:
            checkpoints.save(folder, step, _lane(states, index))
            saved[seed] = step


def _summary(state: State, validation_loss: float, steps: int) -> dict[str, Any]:
    curve = loss_curve(state.loss_sum, state.loss_count, steps, steps)
    sizes = [leaf.size for leaf in jax.tree.leaves(state.variables["params"])]
    metrics: dict[str, Any] = {
        "parameters": sum(sizes),
        "validation_loss": validation_loss,
        "skipped_steps": state.skipped,
        "diverged": not np.isfinite(validation_loss + curve[-1][1]),
    }
    return {"rows": [{"metric": k, "value": float(v)} for k, v in metrics.items()], "loss": curve}


@contextlib.contextmanager
def _stop_requests() -> Iterator[threading.Event]:
    """Turn SIGTERM and a first Ctrl-C into a request to save and stop."""
    stopping = threading.Event()

    def request(number: int, frame: Any) -> None:
        if number == signal.SIGINT and stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGTERM, signal.SIGINT):
                stack.callback(signal.signal, number, signal.signal(number, request))
        yield stopping
    if any(devices.from_each_process(stopping.is_set())):
        raise Preempted
