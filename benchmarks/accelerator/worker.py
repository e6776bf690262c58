"""Measures in another process, since a compilation or a kernel can be stopped in no other way."""

import contextlib
import multiprocessing
import signal
import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

Row = dict[str, Any]

AMPLE_SECONDS = 60.0  # beyond this, no trial gets more than half of the time left


class Trial(NamedTuple):
    labels: Row
    measure: Callable[[], Row]  # must pickle
    process: Hashable = None  # a change starts JAX afresh


def run(trials: Iterable[Trial], deadline: float) -> Iterator[Row]:
    """Each trial's labels, with its figures or with why it was "not measured"."""
    with contextlib.closing(_Worker()) as worker:
        for trial in trials:
            left = deadline - time.monotonic()
            if left <= 0:
                yield trial.labels | {"not measured": "no time was left"}
            else:
                yield trial.labels | worker.call(trial, min(left, max(left / 2, AMPLE_SECONDS)))


class _Worker:
    def __init__(self) -> None:
        self.child: Any = None
        self.process: Hashable = None

    def call(self, trial: Trial, seconds: float) -> Row:
        if self.child is None or trial.process != self.process:
            self._start(trial.process)
        try:
            self.pipe.send(trial.measure)
            late = {"not measured": f"stopped after {seconds:.0f} s, its share of the time"}
            found = self.pipe.recv() if self.pipe.poll(seconds) else late
        except (EOFError, ConnectionError):
            self.child.join(1)
            found = {"not measured": f"its process died with exit code {self.child.exitcode}"}
        if "not measured" in found:
            self.close()  # even an error can leave a GPU's context unusable
        return found

    def close(self) -> None:
        if self.child is not None:
            self.child.kill()
            self.child.join()
            self.pipe.close()
            self.child = None

    def _start(self, process: Hashable) -> None:
        self.close()
        spawn = multiprocessing.get_context("spawn")
        self.pipe, theirs = spawn.Pipe()
        self.child, self.process = spawn.Process(target=_serve, args=(theirs,)), process
        self.child.start()
        theirs.close()


def _serve(pipe: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    while True:
        try:
            found = pipe.recv()()
        except Exception as error:
            found = {"not measured": " ".join(f"{type(error).__name__}: {error}".split())[:300]}
        pipe.send(found)
