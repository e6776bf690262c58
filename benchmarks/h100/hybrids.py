"""The large configs on 32 chips, placed as the trainer places them."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks.h100 import compiler
from benchmarks.h100.model import kernels_in
from benchmarks.table import header, row
from ssm_hybrid.scan.backend import planned_for
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.study import Cell
from statelab.launch.training import compilation, devices
from statelab.launch.training.grouping import Share, largest_share
from statelab.launch.training.state import state_shapes
from statelab.launch.training.step import Program
from statelab.launch.training.trees import as_arrays, stacked_shapes

CONFIGS = Path(__file__).parents[2] / "configs"
ROOM = 12 * 2**30
PEAK = 989e12  # an H100 SXM's dense bfloat16 rate, as NVIDIA gives it


def hybrids() -> None:
    """One step of each config in configs/, on 4 hosts of 8 H100s that may each use 12 GiB."""
    header("Config", "Parameters", "Slices", "GiB", "bfloat16", "ms", "Of it, network", "Of peak")
    for file in sorted(CONFIGS.glob("*.py"), reverse=True):
        request = Request("text", "paper", arms=["hybrid"], config=str(file))
        with planned_for("gpu"):
            row(file.stem, *measured(make_plan(request).jobs[0].cell, compiler.devices("1x4x8")))


def measured(cell: Cell, chips: Sequence[Any]) -> list[Any]:
    task, recipe = as_arrays((cell.task, cell.recipe))
    state = state_shapes(cell.model, task, recipe)
    layout = devices.make_layout(chips, 1, recipe.batch, state, ROOM, whole_batch=False)

    @functools.cache
    def compiled(share: Share) -> Any:
        program = Program(cell.model, layout, share.examples)
        shapes = compilation.advance_shapes(program, stacked_shapes(state, 1), task, recipe)
        return compilation.placed(program, Program.advance, *shapes).lower(*shapes).compile()

    batch = recipe.batch // layout.shards
    share, needed = largest_share(
        Share(1, batch), 1, batch, lambda share: compilation.bytes_needed(compiled(share)), ROOM
    )
    kernels = kernels_in(compiled(share).as_text())
    products = [(k.runs * p.flops, p[::2] == ("bf16", 1)) for k in kernels for p in k.products]
    narrow = sum(flops for flops, bf16 in products if bf16) / sum(flops for flops, _ in products)
    seconds, network = (sum(k.seconds for k in kernels if k.sent or all_) for all_ in (True, False))
    parameters = sum(x.size for x in jax.tree.leaves(state.variables))
    # Six operations for each weight and token. Recomputation, attention and scans do not count.
    useful = 6 * (parameters - cell.model.vocabulary * cell.model.width) * batch * task.context
    figures = needed / 2**30, f"{narrow:.1%}", 1e3 * seconds, 1e3 * network
    return [f"{parameters:,}", batch // share.examples, *figures, f"{useful / seconds / PEAK:.1%}"]
