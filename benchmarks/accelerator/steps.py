"""Times the whole `paper` training step, and projects how long each cell would train."""

import functools
from collections.abc import Iterator

from benchmarks.accelerator.worker import Row, Trial
from benchmarks.training import time_step
from statelab.launch.planning.request import Request

COLUMNS = ("study", "arm", "seeds", "groups", "ms a group", "ms a seed", "projected minutes")
ARMS = {"ncr": "ncr", "s5": "delta_b2", "conjunction": "hybrid"}
NCR_CELLS = [("ncr", "ncr", 5), ("ncr", "fwm", 5), ("ncr", "loopedvec", 5), ("ncr", "cmlp", 3)]


def trials() -> Iterator[Trial]:
    """Every target has a figure before any study is timed again."""
    cells = [(study, arm, seeds) for seeds in (5, 32, 1) for study, arm in ARMS.items()]
    for study, arm, seeds in dict.fromkeys([*reversed(NCR_CELLS), *cells]):
        labels = {"study": study, "arm": arm, "seeds": seeds}
        # The number of CPU devices follows the seeds, and is fixed once JAX has started.
        yield Trial(labels, functools.partial(measure, study, arm, seeds), process=seeds)


def measure(study: str, arm: str, seeds: int) -> Row:
    timing = time_step(Request(study, "paper", arms=[arm]), seeds, budget=2.0)
    return {
        "mesh": timing.mesh,
        "steps": timing.steps,
        "groups": timing.groups,
        "ms a group": timing.group_ms,
        "ms a seed": timing.ms / seeds,
        "projected minutes": timing.ms * timing.steps / 60_000,
    }
