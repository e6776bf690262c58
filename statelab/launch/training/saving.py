"""Writes a training group's files in the background. Each process writes only what it holds."""

import copy
import functools
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import jax
from etils import epath

from statelab.data.files import in_parallel
from statelab.launch.training import processes
from statelab.launch.training.lanes import Lanes
from statelab.launch.training.logbook import Logbook
from statelab.launch.training.state import State, loss_curve
from statelab.launch.workdir import checkpoints
from statelab.launch.workdir.shards import Part


class Due(NamedTuple):
    snapshot: bool = False
    checkpoint: bool = False
    progress: bool = False
    stopped: bool = False
    last: bool = False


class Saver:
    """One write is under way at a time. Leaving the `with` block waits for it."""

    def __init__(
        self,
        lanes: Lanes,
        shapes: State,
        folders: Sequence[epath.Path],
        saved: Sequence[int],
        books: Mapping[int, Logbook],
    ) -> None:
        self.lanes, self.shapes, self.folders, self.saved = lanes, shapes, folders, list(saved)
        self.books, self.attempt = books, processes.on_leader(time.time_ns)
        split = [lane for lane in lanes.held if lane < len(folders) and lanes.is_split(lane)]
        self.written = sorted({*books, *split})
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

    def write(self, states: State, step: int, due: Due) -> None:
        if any(due):
            self.writing.result()
            wanted = states if due.snapshot or due.checkpoint else states.without_weights()
            copies, books = self.lanes.to_host(wanted, self.written), copy.deepcopy(self.books)

            def write(lane: int) -> None:
                self._write_seed(lane, copies[lane], books.get(lane), step, due)

            self.writing = self.thread.submit(in_parallel, write, copies)

    def _write_seed(
        self, lane: int, state: State, book: Logbook | None, step: int, due: Due
    ) -> None:
        folder, previous = self.folders[lane], self.saved[lane]
        # A seed that resumed ahead of its group sits out. A snapshot precedes its checkpoint.
        if due.snapshot and state.step == step:
            part = self._part(lane, self.shapes.variables)
            checkpoints.save(checkpoints.snapshots(folder, step), step, state.variables, part)
        if saving := due.checkpoint and step > previous:
            checkpoints.save(folder, step, state, self._part(lane, self.shapes))
            self.saved[lane] = step
        if due.progress and book:
            book.publish(folder, loss_curve(state, book.steps), bool(due.stopped))
        # A machine that is being taken away has seconds, and a later save will prune.
        if saving and (due.last or not due.stopped):
            checkpoints.prune(folder, step, previous)

    def _part(self, lane: int, like: object) -> Part | None:
        if not self.lanes.is_split(lane):
            return None
        holders, region = self.lanes.holders[lane], functools.partial(self.lanes.region, lane)
        return Part(self.attempt, holders.index(jax.process_index()), len(holders), like, region)
