"""Time a whole training step for several numbers of seeds, on whatever devices are present.

python -m benchmarks.training ncr --preset paper --seeds 1,5,32
"""

import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor

import click

from statelab.launch.request import Request
from statelab.launch.terminal import print_table


def time_step(request: Request, seeds: int, budget: float) -> list[str]:
    import jax
    import numpy as np

    from statelab.launch import devices
    from statelab.launch.compiled import CompiledCell
    from statelab.launch.monitor import Monitor
    from statelab.launch.plan import make_plan

    job = make_plan(request).jobs[0]
    devices.prepare(seeds, job.cell.recipe.batch, cluster=None)
    cell = CompiledCell(job.cell, seeds, request.group, Monitor())
    states = cell.start(range(cell.size))
    step, count, times = 0, 1, []
    while len(times) < 5:
        states, seconds = cell.advance(states, cell.task, step, step + count)
        step += count
        if seconds < budget / 10:
            count *= 2
        else:
            times.append(seconds / count)
    whole = 1000 * statistics.median(times) * np.ceil(seeds / cell.size)
    mesh = " × ".join(map(str, cell.program.mesh.shape.values()))
    device = jax.devices()[0].device_kind
    return [job.entry.name, str(seeds), f"{mesh} {device}", f"{whole:.2f}", f"{whole / seeds:.2f}"]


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
    request = Request(study, preset, arms=arm, overrides=overrides)
    # A process for each, because the number of CPU devices is fixed once JAX has started.
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        rows = [pool.submit(time_step, request, int(n), seconds).result() for n in seeds.split(",")]
    print_table(["Cell", "Seeds", "Mesh (seed × data)", "ms a step", "ms a step and seed"], rows)


if __name__ == "__main__":
    main()
