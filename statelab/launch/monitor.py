"""What a running sweep shows: a progress bar, TensorBoard scalars and files for `status`."""

import collections
import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath
from rich import progress
from tensorboardX import SummaryWriter

from statelab.launch import devices
from statelab.launch.files import write_json
from statelab.launch.step import State, steps_per_point
from statelab.launch.terminal import note, stderr

PUBLISH_SECONDS = 10.0


def loss_curve(sums: Any, counts: Any, step: int, steps: int) -> list[tuple[int, float]]:
    """(step, mean loss) for each stretch begun by `step`; NaN where every step was skipped."""
    width = steps_per_point(steps)
    means = np.where(counts > 0, sums / np.maximum(counts, 1), np.nan)
    return [(min(at + width, step), float(means[at // width])) for at in range(0, step, width)]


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
        self, folders: Mapping[int, epath.Path], first: int, steps: int
    ) -> Iterator[Callable[[int, State], None]]:
        """Yields the function to call with the step and the stacked states after each call."""
        leading = jax.process_index() == 0
        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            progress.MofNCompleteColumn(),
            progress.TextColumn("loss {task.fields[loss]:.3g}"),
            progress.TimeRemainingColumn(elapsed_when_finished=True),
            console=stderr,
            disable=not leading or first == steps or not _animated(),
            refresh_per_second=2,
        )
        label = f"{self.label} × {len(folders)}"
        task = bar.add_task(label, total=steps, completed=first, loss=np.nan)
        feeds = {
            index: _Feed(folder, first)
            for index, folder in enumerate(folders.values())
            if devices.is_mine(index) and first < steps
        }
        published = -np.inf

        def show(step: int, states: State) -> None:
            nonlocal published
            curves = [
                loss_curve(states.loss_sum[index], states.loss_count[index], step, steps)
                for index in range(len(folders))
            ]
            loss = np.median(np.nan_to_num([curve[-1][1] for curve in curves], nan=np.inf))
            bar.update(task, completed=step, loss=loss)
            if step == steps or time.monotonic() - published >= PUBLISH_SECONDS:
                published = time.monotonic()
                for index, feed in feeds.items():
                    feed.publish(curves[index], final=step == steps)
                if leading and not _animated():
                    left = bar.tasks[0].time_remaining
                    note(
                        f"{label}: step {step}/{steps}, loss {loss:.3g}"
                        + (f", {left:.0f} s left" if left else "")
                    )

        with contextlib.ExitStack() as stack:
            for feed in feeds.values():
                stack.callback(feed.writer.close)
            if not bar.disable:
                stack.enter_context(bar)
            yield show


def _animated() -> bool:
    return stderr.is_terminal or stderr.is_jupyter


class _Feed:
    """One seed's progress file and TensorBoard events."""

    def __init__(self, folder: epath.Path, first: int) -> None:
        self.folder, self.logged = folder, first
        # A resumed run replays the steps after its checkpoint; TensorBoard drops the old ones.
        self.writer = SummaryWriter(
            str(folder), purge_step=first + 1, flush_secs=int(PUBLISH_SECONDS)
        )

    def publish(self, curve: list[tuple[int, float]], final: bool) -> None:
        step, loss = curve[-1]
        write_json(self.folder / "progress.json", {"step": step, "loss": loss, "time": time.time()})
        for at, mean in curve if final else curve[:-1]:  # the last stretch is still filling
            if at > self.logged:
                self.writer.add_scalar("loss", mean, at)
                self.logged = at
