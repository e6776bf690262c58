"""How far a sweep has come, read from its files alone."""

import dataclasses
import time

from etils import epath

from statelab.data.files import in_parallel, read_intact
from statelab.launch.workdir.store import Entry, Workdir, each_seed, result_in

QUIET_SECONDS = 120
FAILED = "failed_at_step"  # a metric, whose label names the array
PROGRESS = "progress.json"
READINGS = {
    "loss": "loss",
    "validation_loss": "validation",
    "rate": "rate",
    "gradient_norm": "gradient",
    "tokens_per_second": "tokens/s",
    "examples_per_second": "examples/s",
}


@dataclasses.dataclass(frozen=True)
class SeedStatus:
    cell: str
    seed: int
    state: str  # waiting, training, stopped, stalled, trained, done or diverged
    step: int
    steps: int
    loss: float | None
    validation_loss: float | None = None
    rate: float | None = None
    gradient_norm: float | None = None
    tokens_per_second: float | None = None
    examples_per_second: float | None = None
    failure: str | None = None


def shown(reading: float | None) -> str:
    return (
        "" if reading is None else f"{reading:,.0f}" if 1e3 <= reading < 1e9 else f"{reading:.3g}"
    )


def failure(step: float, array: str) -> str:
    return f"at step {step:.0f}, {array} was not finite"


def status(workdir: epath.PathLike) -> list[SeedStatus]:
    """The state, step and latest readings of each seed of a running or finished sweep.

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
    progress = read_intact(folder / PROGRESS, "training writes it again") or {}
    if result := result_in(folder):
        state = "diverged" if {"metric": "diverged", "value": 1} in result["rows"] else "done"
        step, loss = result["loss"][-1] if result["loss"] else (0, None)
    elif progress:
        step, loss = progress["step"], progress["loss"]
        state = "training" if time.time() - progress["time"] < QUIET_SECONDS else "stalled"
        state = (
            "trained" if step == entry.steps else "stopped" if progress.get("stopped") else state
        )
        state = "diverged" if "failure" in progress else state
    latest = {name: progress.get(name) for name in (*READINGS, "failure")} | {"loss": loss}
    return SeedStatus(entry.name, seed, state, step, entry.steps, **latest)
