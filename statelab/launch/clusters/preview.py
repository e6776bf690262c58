"""How a run would use named hardware, worked out from shapes on a machine that lacks it."""

import functools
import math
from typing import Any

import jax

from ssm_hybrid.scan.backend import planned_for
from statelab.launch.clusters.accelerators import Hardware
from statelab.launch.planning.plan import Job, Plan
from statelab.launch.planning.request import Request
from statelab.launch.planning.sizing import require_room
from statelab.launch.settings import flatten
from statelab.launch.terminal import plain_table
from statelab.launch.training import devices
from statelab.launch.training.grouping import Share, largest_share, readable
from statelab.launch.training.objective import kept_bytes
from statelab.launch.training.state import state_shapes
from statelab.launch.training.trees import abstract, as_arrays, size_of
from statelab.launch.training.tuning import tuning

# The share of a trace's activations that the built-in arms keep, once compiled for an H100.
UNFUSED = 2 / 3


def preview(plan: Plan, request: Request, hardware: Hardware) -> list[str]:
    """A table of the cells. One that cannot fit is refused."""
    available = devices.USABLE_MEMORY * hardware.gib * 2**30
    preset = flatten(plan.study.config(request.preset))
    for job in plan.jobs:
        require_room(job, preset, available, hardware.devices)
    header = ["Cell", "Seeds", "Parameters", "Mesh", "Groups", "Slices", "Memory"]
    rows = [
        [job.entry.name, len(job.entry.seeds), *_training(job, request.group, hardware, available)]
        for job in plan.jobs
    ]
    limit = f", of {readable(available)}" if available < math.inf else ""
    return [
        f"{hardware.name}: {hardware.devices} devices. The mesh is seeds × batch. "
        f"Memory is an estimate for each device{limit}.",
        *plain_table(header, rows).splitlines(),
    ]


def _training(job: Job, group: int | None, hardware: Hardware, available: float) -> list[Any]:
    cell, seeds = job.cell, len(job.entry.seeds)
    if cell.recipe is None:
        return ["not trained"]
    tasks = [cell.task, *(task for _, task in cell.curriculum)]
    traced = _trace(hardware.backend, cell.model, *abstract(as_arrays((tasks, cell.recipe))))
    state, example, most_seeds = traced
    params, batch = state.variables["params"], cell.recipe.batch
    ways = devices.sharded_ways(state, batch, hardware.devices, available)
    mesh = devices.mesh_shape(seeds, batch, hardware.devices, ways)
    seeds, batch = math.ceil(seeds / mesh[0]), batch // mesh[1]

    def memory(share: Share) -> float:
        return share.seeds * (size_of((state, params)) / ways + share.examples * example)

    wanted = Share(1 if ways > 1 else group or most_seeds or seeds, batch)
    share, needed = largest_share(wanted, seeds, batch, memory, available)
    groups, slices = math.ceil(seeds / share.seeds), batch // share.examples
    parameters = sum(leaf.size for leaf in jax.tree.leaves(params))
    placed = "{} × {}".format(*mesh) + (", sharded" if ways > 1 else "")
    return [f"{parameters:,}", placed, groups, slices, readable(needed)]


@functools.cache
def _trace(backend: str, model: Any, structure: Any, shapes: tuple) -> tuple:
    """A seed's state, an example's bytes, and the cap on seeds."""
    tasks, recipe = jax.tree.unflatten(structure, shapes)
    with planned_for(backend):
        state = state_shapes(model, tasks[0], recipe)
        example = UNFUSED * max(kept_bytes(model, task, state.variables)[1] for task in tasks)
        return state, example, tuning().seeds_per_device
