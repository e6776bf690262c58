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

from statelab.data.files import in_parallel, write_json
from statelab.launch.errors import Preempted
from statelab.launch.terminal import note
from statelab.launch.training import processes
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.saving import Due, Saver
from statelab.launch.training.signals import on_stop_signal
from statelab.launch.training.step import State, loss_curve
from statelab.launch.workdir import checkpoints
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
            _summarise(cell, _train_group(cell, group, stopping), list(group.values()))


def _train_group(
    cell: CompiledCell, folders: Mapping[int, epath.Path], stopping: threading.Event
) -> State:
    states, reached = _resume(cell, folders)
    step, count, stopped = min(reached), 1, False
    if processes.is_leader() and any(0 < at < cell.steps for at in reached):
        pairs = zip(folders, reached, strict=True)
        resumed = ", ".join(f"seed {seed} from step {at}" for seed, at in pairs)
        note(f"{cell.monitor.label}: resuming {resumed}")
    saved_at, published_at = time.monotonic(), -np.inf
    with (
        cell.monitor.group(len(folders), step, cell.steps) as show,
        Saver(cell.lanes, list(folders.values()), reached, cell.steps) as saver,
    ):
        if step == 0 and 0 in cell.snapshots:
            saver.write(states, step, Due(snapshot=True))
        while step < cell.steps and not stopped:
            end, task = next(stage for stage in cell.stages if stage[0] > step)
            stop = min(step + count, end, cell.steps, *(s for s in cell.snapshots if s > step))
            states, seconds = cell.advance(states, task, step, stop)
            # The processes must agree on each decision, or their collectives would not pair up.
            now = time.monotonic()
            votes = [stopping.is_set(), saver.busy(), now - saved_at, now - published_at, seconds]
            ballots = processes.from_each_process([votes, saver.latest_losses(states)])
            stopped, busy, unsaved, unpublished, seconds = np.max([b[0] for b in ballots], axis=0)
            count = max(1, min(8 * count, int(CALL_SECONDS * (stop - step) / seconds)))
            step = stop
            saving = stopped or step == cell.steps or (unsaved >= SAVE_SECONDS and not busy)
            publishing = saving or (unpublished >= PUBLISH_SECONDS and not busy)
            show(step, [loss for _, losses in ballots for loss in losses], publishing)
            saver.write(states, step, Due(step in cell.snapshots, saving, publishing, stopped))
            saved_at, published_at = (
                now if saving else saved_at,
                now if publishing else published_at,
            )
    processes.wait_for_all()  # to have saved
    if stopped:
        raise Preempted
    return states


def _resume(cell: CompiledCell, folders: Mapping[int, epath.Path]) -> tuple[State, list[int]]:
    """The group's states, padded with copies of its last seed, and each seed's saved step."""
    seeds = [*folders, *[list(folders)[-1]] * (cell.size - len(folders))]
    held = list(dict.fromkeys(seeds[lane] for lane in cell.lanes.held))
    restored = in_parallel(lambda seed: checkpoints.restore(folders[seed], cell.shapes), held)
    found = dict(zip(held, restored, strict=True))
    mine = [(seed, 0 if state is None else int(state.step)) for seed, state in found.items()]
    seen = {(seed, at) for theirs in processes.from_each_process(mine) for seed, at in theirs}
    if len(steps := dict(seen)) < len(seen):
        raise OSError("the processes see different checkpoints; they must share one workdir")
    lanes = {lane: found[seeds[lane]] for lane in cell.lanes.held}
    if 0 in steps.values():
        new = [lane for lane, state in lanes.items() if state is None]
        lanes |= cell.lanes.to_host(cell.start(seeds), new)
    return cell.lanes.to_devices(lanes), [steps[seed] for seed in folders]


def _summarise(cell: CompiledCell, states: State, folders: list[epath.Path]) -> None:
    owned = [lane for lane in cell.lanes.owned if lane < len(folders)]
    small = states._replace(variables=None, optimizer=None), cell.validate(states)
    lanes = cell.lanes.to_host(small, owned)

    def write(lane: int) -> None:
        # The first summary stands: a group of another size would round differently.
        if not summary_in(folders[lane]):
            write_json(folders[lane] / SUMMARY, _summary(cell, *lanes[lane]))

    in_parallel(write, owned)


def _summary(cell: CompiledCell, state: State, validation_loss: float) -> dict[str, Any]:
    curve = loss_curve(state, cell.steps)
    metrics: dict[str, Any] = {
        "parameters": sum(leaf.size for leaf in jax.tree.leaves(cell.shapes.variables["params"])),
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
    if any(processes.from_each_process(stopping.is_set())):
        raise Preempted
