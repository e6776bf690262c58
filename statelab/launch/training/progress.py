"""What a running sweep shows: a progress bar, TensorBoard scalars and files for `status`."""

import collections
import contextlib
import io
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from etils import epath
from rich import progress
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from statelab.data.files import write_file, write_json
from statelab.launch.terminal import note, stderr, visible
from statelab.launch.training.processes import is_leader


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
    ) -> Iterator[Callable[[int, Sequence[float], bool], None]]:
        """Yields what to call with the step, each seed's loss, and whether a log wants a line."""
        leading = is_leader()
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
        label = f"{visible(self.label)} × {seeds}"
        task = bar.add_task(label, total=steps, completed=first, loss=np.nan)

        def show(step: int, losses: Sequence[float], logging: bool) -> None:
            loss = np.median(np.nan_to_num(losses, nan=np.inf))
            bar.update(task, completed=step, loss=loss)
            if logging and leading and not _animated():
                left = bar.tasks[0].time_remaining
                note(
                    f"{label}: step {step}/{steps}, loss {loss:.3g}"
                    + (f", {left:.0f} s left" if left else "")
                )

        with contextlib.nullcontext() if bar.disable else bar:
            yield show


def _animated() -> bool:
    return stderr.is_terminal or stderr.is_jupyter


def publish(folder: epath.Path, curve: list[tuple[int, float]], steps: int, stopped: bool) -> None:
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
