"""The one training loop: groups of seeds, many steps a call, checkpoints and preemption."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from statelab.launch import checkpoints, devices
from statelab.launch.compiled import CompiledCell
from statelab.launch.errors import Preempted
from statelab.launch.files import write_json
from statelab.launch.signals import on_stop_signal
from statelab.launch.step import State, loss_curve, state_shapes
from statelab.launch.store import SUMMARY
from statelab.launch.terminal import note

CALL_SECONDS = 1.0  # the aim for one compiled call, and so the delay in answering a signal
SAVE_SECONDS = 60.0


def train(cell: CompiledCell, folders: Mapping[int, epath.Path]) -> None:
    """Take each seed to the last step, and leave a checkpoint and a SUMMARY in its folder."""
    seeds = list(folders)
    with _stop_requests() as stopping:
        for first in range(0, len(seeds), cell.size):
            group = {seed: folders[seed] for seed in seeds[first : first + cell.size]}
            states = _train_group(cell, group, stopping)
            states, losses = devices.to_host((states, cell.validate(states)))
            for index, folder in enumerate(group.values()):
                # The first summary stands: a group of another size would round differently.
                if devices.is_mine(index) and not (folder / SUMMARY).exists():
                    write_json(
                        folder / SUMMARY, _summary(_lane(states, index), losses[index], cell.steps)
                    )


def _train_group(
    cell: CompiledCell, folders: Mapping[int, epath.Path], stopping: threading.Event
) -> State:
    states, saved = _resume(cell, folders)
    step, count, next_save = min(saved.values()), 1, time.monotonic() + SAVE_SECONDS
    if jax.process_index() == 0 and any(0 < at < cell.steps for at in saved.values()):
        resumed = ", ".join(f"seed {seed} from step {at}" for seed, at in saved.items())
        note(f"{cell.monitor.label}: resuming {resumed}")
    with cell.monitor.group(folders, step, cell.steps) as show:
        _snapshot(cell, states, folders, step, saved)
        while step < cell.steps:
            end, task = next(stage for stage in cell.stages if stage[0] > step)
            stop = min(step + count, end, cell.steps, *(s for s in cell.snapshots if s > step))
            states, seconds = cell.advance(states, task, step, stop)
            # The processes must agree on each decision, or their collectives would not pair up.
            now = [stopping.is_set(), time.monotonic() - next_save, seconds]
            stopped, overdue, seconds = np.max(devices.from_each_process(now), axis=0)
            count = max(1, min(8 * count, int(CALL_SECONDS * (stop - step) / seconds)))
            step = stop
            saving = stopped or overdue > 0 or step == cell.steps
            losses = devices.to_host(states._replace(variables=None, optimizer=None))
            show(step, losses, saving, stopped)
            _snapshot(cell, states, folders, step, saved)
            if saving:
                began = time.monotonic()
                _save(devices.to_host(states), folders, saved)
                # Slow saves come less often, so that they take under 2% of the time.
                next_save = time.monotonic() + SAVE_SECONDS * max(1, time.monotonic() - began)
            if stopped:
                raise Preempted
    return states


def _resume(cell: CompiledCell, folders: Mapping[int, epath.Path]) -> tuple[State, dict[int, int]]:
    """The group's states, padded with copies of its last seed, and each seed's saved step."""
    like = state_shapes(cell.program.model, cell.task, cell.recipe)
    found = {seed: checkpoints.restore(folder, like) for seed, folder in folders.items()}
    steps = [0 if state is None else int(state.step) for state in found.values()]
    if any(theirs != steps for theirs in devices.from_each_process(steps)):
        raise OSError("the processes see different checkpoints; they must share one workdir")
    seeds = [*folders, *[list(folders)[-1]] * (cell.size - len(folders))]
    lanes = [found[seed] for seed in seeds]
    if 0 in steps:
        fresh = devices.to_host(cell.start(seeds))
        lanes = [_lane(fresh, index) if lane is None else lane for index, lane in enumerate(lanes)]
    stacked = jax.tree.map(lambda *leaves: np.stack(leaves), *lanes)
    return cell.place(stacked), dict(zip(folders, steps, strict=True))


def _lane(states: State, index: int) -> State:
    return jax.tree.map(lambda x: x[index, ...], states)


def _save(states: State, folders: Mapping[int, epath.Path], saved: dict[int, int]) -> None:
    for index, (seed, folder) in enumerate(folders.items()):
        step = int(states.step[index])
        if step > saved[seed]:
            checkpoints.save(folder, step, _lane(states, index))
            saved[seed] = step


def _snapshot(
    cell: CompiledCell,
    states: State,
    folders: Mapping[int, epath.Path],
    step: int,
    saved: Mapping[int, int],
) -> None:
    """A snapshot is written before the checkpoint of its step, so a resumed run has it."""
    if step in cell.snapshots:
        states = devices.to_host(states)
        for index, (seed, folder) in enumerate(folders.items()):
            if saved[seed] < step or saved[seed] == 0:
                checkpoints.save_snapshot(folder, step, _lane(states, index).variables)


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

    def request(number: int) -> None:
        if number == signal.SIGINT and stopping.is_set():
            raise KeyboardInterrupt
        stopping.set()

    with on_stop_signal(request):
        yield stopping
    if any(devices.from_each_process(stopping.is_set())):
        raise Preempted
