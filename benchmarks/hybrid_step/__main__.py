"""Time the `paper` step of `s5` in our trainer and in plain PyTorch, taking turns.

python -m benchmarks.hybrid_step --seeds 1
"""

import functools
import itertools

import click
import jax
import numpy as np

from benchmarks.hybrid_step.plain_torch import training_step
from benchmarks.timing import median_ms
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.study import Cell
from statelab.launch.terminal import print_table
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.progress import Monitor
from statelab.launch.training.startup import jax_started

CHUNKS = (8, 20, 40)
STEPS_A_CALL = 8  # the trainer's calls last about a second


def compare(cell: Cell, seeds: int, rounds: int) -> list[str]:
    ours = CompiledCell(cell, seeds, None, Monitor())
    held, steps = [ours.start(range(ours.size))], itertools.count(0, STEPS_A_CALL)
    variables = ours.lanes.to_host(held[0].variables, [0])[0]
    batch = jax.vmap(cell.task.sample)(jax.random.split(jax.random.key(0), cell.recipe.batch))
    logits = cell.task.predict(jax.jit(functools.partial(cell.model.apply, variables)), batch)
    jobs = {chunk: training_step(cell.model, variables["params"], batch, chunk) for chunk in CHUNKS}
    for step in jobs.values():
        np.testing.assert_allclose(step(), cell.task.loss(logits, batch), rtol=1e-5)

    def advance() -> None:
        first = next(steps)
        held[0], _ = ours.advance(held[0], ours.task, first, first + STEPS_A_CALL)

    times = median_ms({"ours": advance, **jobs}, rounds, turn_s=1.0)
    mine = times.pop("ours") / STEPS_A_CALL * np.ceil(seeds / ours.size) / seeds
    chunk = min(times, key=times.get)
    return [cell.arm, f"{mine:.0f}", f"{times[chunk]:.0f} ({chunk})", f"{times[chunk] / mine:.2f}×"]


@click.command(help=__doc__)
@click.option("--arms", default="delta_b2,product4")
@click.option("--seeds", default=1, help="How many our trainer runs at once.")
@click.option("--rounds", default=3)
def main(arms: str, seeds: int, rounds: int) -> None:
    jobs = make_plan(Request("s5", "paper", arms=arms.split(","))).jobs
    with jax_started(seeds, jobs[0].cell.recipe.batch):
        rows = [compare(job.cell, seeds, rounds) for job in jobs]
    print_table(["Arm", "Ours, ms a step and seed", "PyTorch (its best chunk)", "Lead"], rows)


if __name__ == "__main__":
    main()
