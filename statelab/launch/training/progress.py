"""What a running sweep shows in the terminal."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from rich import progress
from rich.table import Column

from statelab.launch.terminal import note, stderr, visible
from statelab.launch.training.processes import is_leader
from statelab.launch.workdir.status import READINGS, shown


class Monitor:
    def __init__(self) -> None:
        self.label = ""
        self.seconds: dict[str, float] = collections.defaultdict(float)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.seconds[phase] += time.perf_counter() - began

    @contextlib.contextmanager
    def group(
        self, seeds: int, first: int, steps: int
    ) -> Iterator[Callable[[int, Sequence[Mapping[str, Any]], bool], None]]:
        """Yields what to call with the step, each seed's readings, and whether to log."""
        leading = is_leader()
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(12),
            progress.MofNCompleteColumn(),
            progress.TextColumn("{task.fields[readings]}", table_column=Column()),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=stderr,
            disable=not leading or first == steps or not _animated(),
            refresh_per_second=2,
        )
        label = f"{visible(self.label)} × {seeds}"
        task = bar.add_task(label, total=steps, completed=first, readings="")

        def show(step: int, lanes: Sequence[Mapping[str, Any]], logging: bool) -> None:
            living = [lane for lane in lanes if "failure" not in lane]
            found = {name: [lane[name] for lane in living if name in lane] for name in READINGS}
            parts = [f"{READINGS[k]} {shown(np.median(x))}" for k, x in found.items() if x]
            failed = len(lanes) - len(living)
            readings = ", ".join(parts + [f"{failed} stopped"] * bool(failed))
            bar.update(task, completed=step, readings=readings)
            if logging and leading and not _animated():
                left = bar.tasks[0].time_remaining
                note(
                    f"{label}: step {step}/{steps}, {readings}"
                    + (f", {left:.0f} s left" if left else "")
                )

        with contextlib.nullcontext() if bar.disable else bar:
            yield show


def _animated() -> bool:
    return stderr.is_terminal or stderr.is_jupyter
