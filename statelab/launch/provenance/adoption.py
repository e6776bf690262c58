"""`--from`: another workdir's trained seeds become this one's starting point."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from statelab.data.files import in_parallel, write_json
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Job, Plan
from statelab.launch.provenance.fingerprint import Fingerprint
from statelab.launch.provenance.guard import Comparison
from statelab.launch.training.state import HISTORY, State, state_shapes, steps_per_point
from statelab.launch.training.trees import as_arrays
from statelab.launch.workdir import checkpoints, origins
from statelab.launch.workdir.store import SUMMARY, Workdir, summary_in


def require_adoptable(plan: Plan, old: Workdir, fingerprints: Sequence[Fingerprint]) -> None:
    if Workdir(plan.workdir).path.is_relative_to(old.path):
        raise InputError(f"--from leaves {old.path} as it is; choose a --workdir outside it")
    for job, fingerprint in zip(plan.jobs, fingerprints, strict=True):
        if job.parent is None or job.cell.recipe is None:
            continue
        if not old.has_checkpoints(job.parent):
            raise InputError(f"{old.path} has no checkpoints of {job.parent.name}")
        compared = Comparison.of(plan, old, job.parent, job, fingerprint)
        longer = job.entry.steps > job.parent.steps
        kept = [at for key, at in job.parent.definition.items() if key.startswith("snapshots")]
        lost = [at for at in job.cell.snapshots if at <= job.parent.steps and at not in kept]
        found = compared.training() or compared.changes.schedule * (not longer)
        if found := found or [f"it has no snapshot at step {at}" for at in lost]:
            raise InputError(
                f"{job.parent.name} in {old.path} was trained another way ({found[0]}). "
                "--from allows other measurements and more steps; leave it out to train afresh"
            )


def adopt(job: Job, old: Workdir, new: Workdir) -> None:
    """Copy each seed that `old` has begun, and `new` has not."""
    cell, parent = job.cell, job.parent
    if not (parent and cell.model and cell.task and cell.recipe):
        return
    like = state_shapes(cell.model, *as_arrays((cell.task, cell.recipe)))

    def copy(seed: int) -> None:
        source, target = old.folder(parent, seed), new.folder(job.entry, seed)
        if new.finished(job.entry, seed) or checkpoints.restore(target, like) is not None:
            return
        if (state := checkpoints.restore(source, like)) is None:
            return
        step, steps = int(state.step), job.entry.steps
        for wanted in (at for at in cell.snapshots if at <= step):
            there, here = (checkpoints.snapshots(folder, wanted) for folder in (source, target))
            checkpoints.save(here, wanted, checkpoints.restore_step(there, wanted, like.variables))
        if step == steps and (summary := summary_in(source)):
            write_json(target / SUMMARY, summary)
        taken = {"from": str(old.path), "step": step, "steps": steps}
        write_json(target / origins.FILE, [*origins.history(source), taken])
        # Last, since a checkpoint marks the seed as copied.
        checkpoints.save(target, step, _stretched(state, parent.steps, steps))

    in_parallel(copy, job.entry.seeds)


def _stretched(state: Any, before: int, after: int) -> State:
    """The loss curve has a fixed number of points, so more steps make each one wider."""
    middles = (np.arange(HISTORY) + 0.5) * steps_per_point(before)
    points = np.minimum(middles, int(state.step) - 1).astype(int) // steps_per_point(after)
    sums, counts = (
        np.bincount(points, x, HISTORY).astype(x.dtype) for x in (state.loss_sum, state.loss_count)
    )
    return state._replace(loss_sum=sums, loss_count=counts)
