"""How far a sweep has come, read from its files alone."""

import dataclasses
import time

from etils import epath

from statelab.data.files import in_parallel, read_intact
from statelab.launch.workdir.store import Entry, Workdir, each_seed, result_in

QUIET_SECONDS = 120


@dataclasses.dataclass(frozen=True)
class SeedStatus:
    cell: str
    seed: int
    state: str  # waiting, training, stopped, stalled, trained, done or diverged
    step: int
    steps: int
    loss: float | None


def status(workdir: epath.PathLike) -> list[SeedStatus]:
    """The state, step and loss of each seed of a running, stopped or finished sweep.

    Args:
        workdir: it is only read, and none of its code runs.

    >>> import statelab, tempfile
    >>> _ = statelab.run("construction", preset="smoke", workdir=(folder := tempfile.mkdtemp()))
    A hybrid built by hand...
    >>> [seed.state for seed in statelab.status(folder)]
    ['done', 'done', 'done']
    """
    store = Workdir(workdir)
    return in_parallel(lambda slot: _status(store, *slot), each_seed(store.manifest().cells))


def _status(store: Workdir, entry: Entry, seed: int) -> SeedStatus:
    folder = store.folder(entry, seed)
    state, step, loss = "waiting", 0, None
    if result := result_in(folder):
        state = "diverged" if {"metric": "diverged", "value": 1} in result["rows"] else "done"
        step, loss = result["loss"][-1] if result["loss"] else (0, None)
    elif progress := read_intact(folder / "progress.json", "training writes it again"):
        step, loss = progress["step"], progress["loss"]
        state = "training" if time.time() - progress["time"] < QUIET_SECONDS else "stalled"
        state = (
            "trained" if step == entry.steps else "stopped" if progress.get("stopped") else state
        )
    return SeedStatus(entry.name, seed, state, step, entry.steps, loss)
