"""Where fingerprints cannot settle it, whether today's code reproduces a finished seed."""

import re
from collections.abc import Iterable

import jax
import numpy as np
from etils import epath
from jax.sharding import Mesh

from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Job
from statelab.launch.study import Row, Study, open_seed, restored
from statelab.launch.training.layout import Layout
from statelab.launch.training.state import State
from statelab.launch.training.step import VALIDATION_EXAMPLES, Program
from statelab.launch.training.trees import as_arrays
from statelab.launch.workdir.checkpoints import Damaged
from statelab.launch.workdir.store import result_in
from statelab.tasks.base import in_split

# Wide enough for another backend's rounding, which may flip a few examples.
_TOLERANCE = {"rtol": 0.02, "atol": 2e-3, "equal_nan": True}
_TIMES = r".*(_ms|seconds|_per_second)"


def training(job: Job, seed: int, folder: epath.Path) -> list[str]:
    """Whether the seed's parameters still get their validation loss."""
    cell = job.cell
    if not (cell.model and cell.task and cell.recipe):
        return []
    try:
        variables = restored(cell, folder)
    except Damaged:
        return []
    except InputError as error:
        return [str(error)]
    state = State(*[None] * len(State._fields))._replace(seed=np.uint32(seed), variables=variables)  # type: ignore[arg-type]
    mesh = Mesh(np.array([jax.local_devices()[:1]]), ("seed", "data"))
    program = Program(cell.model, Layout(mesh), min(cell.recipe.batch, 8))
    given = as_arrays((in_split(cell.task, "validation"), cell.recipe, VALIDATION_EXAMPLES))
    (loss,) = jax.jit(program.validate)(jax.tree.map(lambda x: x[None], state), None, *given)
    return _unlike(folder, [{"metric": "validation_loss", "value": loss}])


def measuring(study: Study, job: Job, seed: int, folder: epath.Path) -> list[str]:
    try:
        return _unlike(folder, study.measure(open_seed(job.cell, job.config, seed, folder)))
    except Damaged:
        return []


def _unlike(folder: epath.Path, rows: Iterable[Row]) -> list[str]:
    def by_name(rows: Iterable[Row]) -> dict[str, list[float]]:
        found: dict[str, list[float]] = {}
        for row in rows:
            found.setdefault(row["metric"], []).append(float(row["value"]))
        return found

    recorded = by_name((result_in(folder) or {}).get("rows", ()))
    for metric, values in by_name(rows).items():
        if (was := recorded.get(metric)) is None or len(was) != len(values):
            return [f"{folder.name} would get other rows of {metric}"]
        for old, new in zip(was, values, strict=True):
            if not re.fullmatch(_TIMES, metric) and not np.isclose(new, old, **_TOLERANCE):  # type: ignore[call-overload]
                return [f"{folder.name} had {metric} {old:.4g}, and would now get {new:.4g}"]
    return []
