"""Time a whole training step for several numbers of seeds, on whatever devices are present.

python -m benchmarks.training ncr --preset paper --seeds 1,5,32
"""

import math
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import click

from statelab.cli.words import assignments
from statelab.launch.planning.request import Request
from statelab.launch.terminal import print_table


class Timing(NamedTuple):
    """Seeds that do not fit together train in equal groups, one after another. One is timed."""

    cell: str
    seeds: int
    mesh: str
    steps: int  # of the whole recipe
    groups: int
    group_ms: float

    @property
    def ms(self) -> float:
        """For every seed to take one step."""
        return self.groups * self.group_ms


def time_step(request: Request, seeds: int, budget: float) -> Timing:
    """The median of five calls, or of as few as one where they outlast `budget` seconds."""
    import jax

    from statelab.launch.planning.plan import make_plan
    from statelab.launch.training.compilation import CompiledCell
    from statelab.launch.training.progress import Monitor
    from statelab.launch.training.startup import jax_started

    job = make_plan(request).jobs[0]
    with jax_started(seeds, job.cell.recipe.batch):
        cell = CompiledCell(job.cell, seeds, request.group, Monitor(), job.precision)
        states, _ = cell.advance(cell.start(range(cell.size)), cell.task, 0, 1)
        step, count, spent, times = 1, 1, 0.0, []
        while len(times) < 5 and (spent < budget or not times):
            states, seconds = cell.advance(states, cell.task, step, step + count)
            step, spent = step + count, spent + seconds
            if seconds < budget / 10:
                count *= 2
            else:
                times.append(1000 * seconds / count)
    shape = " × ".join(map(str, cell.program.mesh.shape.values()))
    mesh, groups = f"{shape} {jax.devices()[0].device_kind}", math.ceil(seeds / cell.size)
    return Timing(job.entry.name, seeds, mesh, cell.steps, groups, statistics.median(times))


@click.command(help=__doc__)
@click.argument("study")
@click.argument("overrides", nargs=-1)
@click.option("--preset", default="cpu")
@click.option("--arm", help="By default the study's first.")
@click.option("--seeds", default="1,5,8", help="Numbers of seeds.")
@click.option("--seconds", default=3.0, help="Roughly how long to time each.")
def main(
    study: str, overrides: tuple[str, ...], preset: str, arm: str | None, seeds: str, seconds: float
) -> None:
    request = Request(study, preset, arms=[arm] if arm else None, overrides=assignments(overrides))
    # A process for each, because the number of CPU devices is fixed once JAX has started.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        runs = [pool.submit(time_step, request, int(n), seconds).result() for n in seeds.split(",")]
    rows = [[t.cell, t.seeds, t.mesh, f"{t.ms:.2f}", f"{t.ms / t.seeds:.2f}"] for t in runs]
    print_table(["Cell", "Seeds", "Mesh (seed × data)", "ms a step", "ms a step and seed"], rows)


if __name__ == "__main__":
    main()
