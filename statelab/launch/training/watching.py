"""Takes a group's readings between compiled calls, and explains the seeds that fail."""

import math
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from etils import epath

from statelab.launch.terminal import note
from statelab.launch.training import processes
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.logbook import Logbook
from statelab.launch.training.state import State, loss_curve
from statelab.launch.workdir.status import failure

WATCHED_EXAMPLES = 64  # of the validation set, or a batch if that is more
TRAINED_PER_WATCHED = 12  # examples at least, so that validation takes about 3% of the time


class Watch:
    """Every process must make the same calls in the same order."""

    def __init__(
        self, cell: CompiledCell, folders: Mapping[int, epath.Path], reached: Sequence[int]
    ) -> None:
        self.cell, self.seeds, paths = cell, list(folders), list(folders.values())
        owned = [lane for lane in cell.lanes.owned if lane < len(folders)]
        self.books = {at: Logbook.resumed(paths[at], reached[at], cell.steps) for at in owned}
        self.faults: dict[int, tuple[int, str]] = {}  # a lane's step and array
        self.validated, self.read_at = -math.inf, (min(reached), self._clock())

    def after_call(self, states: State, first: int, stop: int, seconds: float) -> list[list]:
        """For each lane that this process owns: its number, readings, and any failed step."""
        found = []
        for lane, state in self.cell.lanes.to_host(states.without_weights(), self.books).items():
            book, skipped = self.books[lane], int(state.latest.skipped_in_a_row)
            book.passed(first, stop, seconds)
            book.latest["loss"] = (loss_curve(state, self.cell.steps) or [(0, math.nan)])[-1][1]
            if not state.stopped:
                book.latest["gradient_norm"] = float(state.latest.gradient_norm)
                book.latest |= {} if np.isnan(rate := state.latest.rate) else {"rate": float(rate)}
            failed = state.stopped or (skipped and state.step == self.cell.steps)
            found.append([lane, book.latest, int(state.step) - skipped if failed else None])
        return found

    def explain(self, states: State, lanes: Sequence[list]) -> None:
        """Takes what `after_call` gave on every process."""
        for lane, _, step in sorted(lanes, key=lambda found: found[0]):
            if step is None or lane in self.faults:
                continue
            mine = self.cell.culprits(states, step, {lane} & self.books.keys())
            (array,) = (a for theirs in processes.from_each_process(mine) for a in theirs)
            self.faults[lane] = step + 1, array
            if lane in self.books:
                self.books[lane].latest["failure"] = failure(step + 1, array)
            if processes.is_leader():
                label = f"{self.cell.monitor.label}: seed {self.seeds[lane]}"
                note(f"{label} is stopped: {failure(step + 1, array)}")

    def record(self, states: State, step: int, stopping: bool) -> None:
        """Adds the pace, and perhaps the validation loss, to each logbook."""
        cell, (since, began) = self.cell, self.read_at
        tokens = getattr(cell.task_at(step - 1), "tokens_per_example", None)
        pace = (step - since) * cell.recipe.batch * int(tokens or 1) / (self._clock() - began)
        self.read_at, losses = (step, self._clock()), {}
        count = max(WATCHED_EXAMPLES, cell.recipe.batch)
        due = (step - self.validated) * cell.recipe.batch >= TRAINED_PER_WATCHED * count
        if validating := (due or step == cell.steps) and not stopping:
            losses = cell.lanes.to_host(cell.validate(states, count), self.books)
            self.validated = step
        for lane, book in self.books.items():
            if lane not in self.faults:
                readings: dict[str, Any] = {
                    f"{'tokens' if tokens else 'examples'}_per_second": pace
                }
                readings |= {"validation_loss": float(losses[lane])} if validating else {}
                book.latest |= readings
                last = {k: book.latest[k] for k in ("rate", "gradient_norm") if k in book.latest}
                book.record(step, readings | last)

    def _clock(self) -> float:
        """Wall time, but for compilation, which happens once."""
        return time.perf_counter() - self.cell.monitor.seconds["compiling"]
