"""The one training loop: groups of seeds, many steps a call, checkpoints and preemption."""

import contextlib
import functools
import signal
import threading
import time
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from statelab.data.files import in_parallel, write_json
from statelab.launch.errors import Preempted
from statelab.launch.terminal import note
from statelab.launch.training import processes
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.saving import Due, Saver
from statelab.launch.training.signals import on_stop_signal
from statelab.launch.training.state import State, loss_curve
from statelab.launch.training.step import VALIDATION_EXAMPLES
from statelab.launch.training.watching import Watch
from statelab.launch.workdir import checkpoints
from statelab.launch.workdir.status import FAILED
from statelab.launch.workdir.store import SUMMARY, summary_in

CALL_SECONDS = 1.0  # the aim for one compiled call, and so the delay in answering a signal
PUBLISH_SECONDS = 10.0
SAVE_SECONDS = 60.0


def train(cell: CompiledCell, folders: Mapping[int, epath.Path]) -> None:
    """Take each seed to the last step, and leave a checkpoint and a SUMMARY in its folder."""
    seeds = list(folders)
    with _stop_requests() as stopping:
        for first in range(0, len(seeds), cell.size):
            group = {seed: folders[seed] for seed in seeds[first : first + cell.size]}
            with cell.feeding():
                _train_group(cell, group, stopping)


def _train_group(
    cell: CompiledCell, folders: Mapping[int, epath.Path], stopping: threading.Event
) -> None:
    states, reached = _resume(cell, folders)
    step, count, stopped = min(reached), 1, False
    if processes.is_leader() and any(0 < at < cell.steps for at in reached):
        pairs = zip(folders, reached, strict=True)
        resumed = ", ".join(f"seed {seed} from step {at}" for seed, at in pairs)
        note(f"{cell.monitor.label}: resuming {resumed}")
    paths, watch = list(folders.values()), Watch(cell, folders, reached)
    watch.explain(states, _joined(watch.after_call(states, step, step, 0.0)))
    saved_at, published_at = time.monotonic(), -np.inf
    with (
        cell.monitor.group(len(folders), step, cell.steps) as show,
        Saver(cell.lanes, cell.shapes, paths, reached, watch.books) as saver,
    ):
        if step == 0 and 0 in cell.snapshots:
            saver.write(states, step, Due(snapshot=True))
        while step < cell.steps and not stopped:
            first, task = step, cell.task_at(step)
            step = min(at for at in (*cell.snapshots, *(s[0] for s in cell.stages)) if at > step)
            if len(watch.faults) == len(folders):
                states, seconds = cell.give_up(states, step)
            else:
                step = min(first + count, step)
                states, seconds = cell.advance(states, task, first, step)
            # The processes must agree on each decision, or their collectives would not pair up.
            now, lanes = time.monotonic(), watch.after_call(states, first, step, seconds)
            votes = [stopping.is_set(), saver.busy(), seconds, now - saved_at, now - published_at]
            ballots = processes.from_each_process([votes, lanes])
            stopped, busy, seconds, unsaved, unpublished = np.max([b[0] for b in ballots], axis=0)
            lanes, last = [lane for ballot in ballots for lane in ballot[1]], step == cell.steps
            count = max(1, min(8 * count, int(CALL_SECONDS * (step - first) / seconds)))
            saving = stopped or last or (unsaved >= SAVE_SECONDS and not busy)
            publishing = saving or (unpublished >= PUBLISH_SECONDS and not busy)
            if not stopped:
                watch.explain(states, lanes)
            if publishing:
                watch.record(states, step, stopped)
                lanes = _joined([[lane, book.latest] for lane, book in watch.books.items()])
            show(step, [lane[1] for lane in lanes], publishing)
            saver.write(
                states, step, Due(step in cell.snapshots, saving, publishing, stopped, last)
            )
            saved_at = now if saving else saved_at
            published_at = now if publishing else published_at
    processes.wait_for_all()  # to have saved
    if stopped:
        raise Preempted
    _summarise(cell, states, paths, watch)


def _joined(mine: list) -> list:
    return [item for theirs in processes.from_each_process(mine) for item in theirs]


def _resume(cell: CompiledCell, folders: Mapping[int, epath.Path]) -> tuple[State, list[int]]:
    """The group's states, padded with copies of its last seed, and each seed's saved step."""
    seeds = [*folders, *[list(folders)[-1]] * (cell.size - len(folders))]
    lanes, limits = cell.lanes, dict.fromkeys(folders, cell.steps)

    def restore(lane: int) -> State | None:
        region = functools.partial(lanes.region, lane)
        return checkpoints.restore(folders[seeds[lane]], cell.shapes, region, limits[seeds[lane]])

    while True:
        found = dict(zip(lanes.held, in_parallel(restore, lanes.held), strict=True))
        mine = [(seeds[lane], int(state.step) if state else 0) for lane, state in found.items()]
        seen = {(seed, at) for seed, at in _joined(mine)}
        if len(limits := dict(sorted(seen, reverse=True))) == len(seen):
            break
        # A damaged shard is seen only by the process that reads it. All then go back together.
        if not lanes.layout.sharded:
            raise OSError("the processes see different checkpoints; they must share one workdir")
    reached = [limits[seed] for seed in folders]
    if not any(reached):
        return cell.start(seeds), reached
    if 0 in reached:
        found |= lanes.to_host(cell.start(seeds), [lane for lane in found if not found[lane]])
    return lanes.to_devices(found, cell.shapes), reached


def _summarise(cell: CompiledCell, states: State, folders: list[epath.Path], watch: Watch) -> None:
    small = states.without_weights(), cell.validate(states, VALIDATION_EXAMPLES)
    lanes = cell.lanes.to_host(small, watch.books)

    def write(lane: int) -> None:
        # The first summary stands: a group of another size would round differently.
        if not summary_in(folders[lane]):
            state, loss = lanes[lane]
            write_json(folders[lane] / SUMMARY, _summary(cell, state, loss, watch.faults.get(lane)))

    in_parallel(write, lanes)


def _summary(
    cell: CompiledCell, state: State, validation_loss: float, fault: tuple[int, str] | None
) -> dict[str, Any]:
    curve = loss_curve(state, cell.steps)
    metrics: dict[str, Any] = {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(cell.shapes.variables["params"])),
        "validation_loss": validation_loss,
        "skipped_steps": state.skipped,
        "diverged": state.stopped or not np.isfinite(validation_loss + curve[-1][1]),
    }
    rows = [{"metric": name, "value": float(value)} for name, value in metrics.items()]
    rows += [{"metric": FAILED, "value": float(fault[0]), "label": fault[1]}] if fault else []
    return {"rows": rows, "loss": curve}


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
    if any(processes.from_each_process(stopping.is_set())):
        raise Preempted
