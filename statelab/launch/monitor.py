"""What a running sweep shows: a progress bar, TensorBoard scalars and files for `status`."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Iterator, Mapping

import jax
import numpy as np
from etils import epath
from rich import progress
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from statelab.launch import devices
from statelab.launch.files import write_file, write_json
from statelab.launch.step import State, loss_curve
from statelab.launch.terminal import note, stderr

PUBLISH_SECONDS = 10.0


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
    ) -> Iterator[Callable[[int, State, bool, bool], None]]:
        """Yields what to call after each compiled call."""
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
        published = -np.inf

        def show(step: int, states: State, saving: bool, stopped: bool) -> None:
            nonlocal published
            curves = [
                loss_curve(states.loss_sum[index], states.loss_count[index], int(own), steps)
                for index, own in enumerate(states.step[: len(folders)])
            ]
            loss = np.median(np.nan_to_num([curve[-1][1] for curve in curves], nan=np.inf))
            bar.update(task, completed=step, loss=loss)
            if saving or time.monotonic() - published >= PUBLISH_SECONDS:
                published = time.monotonic()
                for index, folder in enumerate(folders.values()):
                    if devices.is_mine(index):
                        _publish(folder, curves[index], steps, bool(stopped))
                if leading and not _animated():
                    left = bar.tasks[0].time_remaining
                    note(
                        f"{label}: step {step}/{steps}, loss {loss:.3g}"
                        + (f", {left:.0f} s left" if left else "")
                    )

        with contextlib.nullcontext() if bar.disable else bar:
            yield show


def _animated() -> bool:
    return stderr.is_terminal or stderr.is_jupyter


def _publish(folder: epath.Path, curve: list[tuple[int, float]], steps: int, stopped: bool) -> None:
    """Write a seed's progress, and its TensorBoard events whole, so that a resume repeats none."""
    now, (step, loss) = time.time(), curve[-1]
    write_json(
        folder / "progress.json", {"step": step, "loss": loss, "time": now, "stopped": stopped}
    )
    events = [Event(wall_time=now, file_version="brain.Event:2")]
    for at, mean in curve if step == steps else curve[:-1]:  # the last stretch is still filling
        summary = Summary(value=[Summary.Value(tag="loss", simple_value=mean)])
        events.append(Event(wall_time=now, step=at, summary=summary))
    writer = RecordWriter(records := io.BytesIO())
    for event in events:
        writer.write(event.SerializeToString())
    write_file(folder / "events.out.tfevents.0", records.getvalue())
