"""One seed's readings as it trains, and the files from which `status` and TensorBoard read them."""

import dataclasses
import io
import math
import time
from typing import Any

import numpy as np
from etils import epath
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.summary.writer.record_writer import RecordWriter

from statelab.data.files import read_intact, write_file, write_json
from statelab.launch.training.state import steps_per_point
from statelab.launch.workdir.status import PROGRESS

MOST_READINGS = 1000  # since the files are written whole, so that a resumed run repeats nothing


@dataclasses.dataclass
class Logbook:
    steps: int
    times: list[float]  # at which each point of the loss curve was complete
    history: list[dict[str, Any]]  # readings, each with its step and time
    latest: dict[str, Any] = dataclasses.field(default_factory=dict)

    @classmethod
    def resumed(cls, folder: epath.Path, step: int, steps: int) -> "Logbook":
        """Without what a killed run logged after its checkpoint."""
        saved = (step and read_intact(folder / PROGRESS, "training writes it again")) or {}
        history = [reading for reading in saved.get("history", ()) if reading["step"] <= step]
        book = cls(steps, saved.get("times", [])[: step // steps_per_point(steps)], history)
        book.passed(step, step, 0.0)
        return book

    def passed(self, first: int, stop: int, seconds: float) -> None:
        """These steps have just been taken, at an even pace."""
        now, width = time.time(), steps_per_point(self.steps)
        points = math.ceil(stop / width) if stop == self.steps else stop // width
        ends = width * np.arange(len(self.times) + 1, points + 1)
        self.times += np.interp(ends, [first, stop], [now - seconds, now]).tolist()

    def record(self, step: int, readings: dict[str, float]) -> None:
        last = self.history[-1]["step"] if self.history else -math.inf
        due = step - last >= self.steps / MOST_READINGS or "validation_loss" in readings
        if due and step > last:
            self.history.append({"step": step, "time": time.time()} | readings)

    def publish(self, folder: epath.Path, curve: list[tuple[int, float]], stopped: bool) -> None:
        progress = {"step": curve[-1][0], "time": time.time(), "stopped": stopped} | self.latest
        write_json(folder / PROGRESS, progress | {"times": self.times, "history": self.history})
        points = zip(curve, self.times, strict=False)  # the last may still be filling
        losses = [{"step": at, "time": when, "loss": loss} for (at, loss), when in points]
        logged = sorted(losses + self.history, key=lambda reading: reading["step"])
        events = [Event(wall_time=[*self.times, progress["time"]][0], file_version="brain.Event:2")]
        for reading in map(dict, logged):
            at, when = reading.pop("step"), reading.pop("time")
            values = [Summary.Value(tag=tag, simple_value=x) for tag, x in reading.items()]
            events.append(Event(wall_time=when, step=at, summary=Summary(value=values)))
        writer = RecordWriter(records := io.BytesIO())
        for event in events:
            writer.write(event.SerializeToString())
        write_file(folder / "events.out.tfevents.0", records.getvalue())
