"""Writes a training group's files in the background, each seed's from one process that holds it."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

from etils import epath

from statelab.data.files import in_parallel
from statelab.launch.training.lanes import Lanes
from statelab.launch.training.progress import publish
from statelab.launch.training.step import State, loss_curve
from statelab.launch.workdir import checkpoints


class Due(NamedTuple):
    snapshot: bool = False
    checkpoint: bool = False
    progress: bool = False
    stopped: bool = False


class Saver:
    """One write is under way at a time. Leaving the `with` block waits for it."""

    def __init__(
        self, lanes: Lanes, folders: Sequence[epath.Path], saved: Sequence[int], steps: int
    ) -> None:
        self.lanes, self.folders, self.saved, self.steps = lanes, folders, list(saved), steps
        self.owned = [lane for lane in lanes.owned if lane < len(folders)]  # the rest is padding
        self.thread = ThreadPoolExecutor(1)
        self.writing: Future = self.thread.submit(lambda: None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        self.thread.shutdown()
        if failure is None:  # or else the first error stands, which the other processes expect
            self.writing.result()

    def busy(self) -> bool:
        """Raises the error of a write that has failed."""
        if done := self.writing.done():
            self.writing.result()
        return not done

    def latest_losses(self, states: State) -> list[float]:
        return [loss_curve(s, self.steps)[-1][1] for s in self._copies(states, False).values()]

    def write(self, states: State, step: int, due: Due) -> None:
        if any(due):
            self.writing.result()
            copies = self._copies(states, due.snapshot or due.checkpoint)
            self.writing = self.thread.submit(
                in_parallel, lambda lane: self._write_seed(lane, copies[lane], step, due), copies
            )

    def _copies(self, states: State, whole: bool) -> dict[int, State]:
        wanted = states if whole else states._replace(variables=None, optimizer=None)
        return self.lanes.to_host(wanted, self.owned)

    def _write_seed(self, lane: int, state: State, step: int, due: Due) -> None:
        folder, previous = self.folders[lane], self.saved[lane]
        # A seed that resumed ahead of its group sits out. A snapshot precedes its checkpoint.
        if due.snapshot and state.step == step:
            checkpoints.save_snapshot(folder, step, state.variables)
        if saving := due.checkpoint and step > previous:
            checkpoints.save(folder, step, state)
            self.saved[lane] = step
        if due.progress:
            publish(folder, loss_curve(state, self.steps), self.steps, bool(due.stopped))
        # A machine that is being taken away has seconds, and a later save will prune.
        if saving and (step == self.steps or not due.stopped):
            checkpoints.prune(folder, step, previous)
