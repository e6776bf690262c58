"""Each suite prints a Markdown table. A scan is compiled with its output and every gradient."""

import functools
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh

from benchmarks.h100 import compiler
from benchmarks.h100.hybrids import hybrids
from benchmarks.h100.model import Cost
from benchmarks.scans import peers, problems
from benchmarks.scans.problems import LARGE, Shape
from benchmarks.table import header, row
from benchmarks.timing import with_gradients
from ssm_hybrid import scan
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.training.layout import Layout
from statelab.launch.training.state import state_shapes
from statelab.launch.training.step import Program
from statelab.launch.training.trees import as_arrays, stacked_shapes

USUAL = LARGE[2]
COLUMNS = "ms", "kernels", "GB", "scratch GiB"


def large() -> None:
    """Gated `delta_rule` in bfloat16, beside MaxText at its best chunk size."""
    _beside_maxtext(LARGE, jnp.bfloat16, seeds=None, chunks=(64, 128, 256))


def papers() -> None:
    """Gated `delta_rule` in float32 at the papers' shapes, vmapped over 32 seeds."""
    _beside_maxtext(problems.DELTA_SHAPES[:4], jnp.float32, seeds=32, chunks=(16, 32, 64))


def variants() -> None:
    """`delta_rule` in bfloat16 at 4 × 4096 × 16 × 128, one change at a time."""
    header("Change", *COLUMNS)
    usual = _delta(USUAL, jnp.bfloat16)
    few_keys = dict.fromkeys("qk", _array((*USUAL[:2], 4, USUAL[3]), jnp.bfloat16))
    for name, inputs, options in [
        ("None", {}, {}),
        ("A gate for each channel", {"log_decay": _array(USUAL)}, {}),
        ("4 key heads", few_keys, {}),
        ("`chunk_size=256`", {}, {"chunk_size": 256}),
        ('`precision="highest"`', {}, {"precision": "highest"}),
    ]:
        row(name, *_cost(_outputs(scan.delta_rule, **options), usual | inputs))


def others() -> None:
    """The other scans, in float32."""
    header("Function", "Shape", *COLUMNS)
    shape = 8, 4096, 2048
    inputs = dict.fromkeys("ab", _array(shape))
    row("`linear_scan`", shape, *_cost(_outputs(scan.linear_scan), inputs))
    row("A plain `associative_scan`", shape, *_cost(peers.plain_associative_scan, inputs))
    B, T, D, N = shape = 1, 4096, 8192, 16
    sizes = {"x": (B, T, D), "dt": (B, T, D), "A": (D, N), "B": (B, T, N), "C": (B, T, N)}
    inputs = {name: _array(size) for name, size in sizes.items()}
    row("`selective_scan`", shape, *_cost(_outputs(scan.selective_scan), inputs))
    row("A checkpointed `lax.scan`", shape, *_cost(peers.plain_selective_scan, inputs))
    inputs = dict.fromkeys([*"qkvab", "log_decay"], _array(shape := (1, 4096, 32, 64)))
    row("`dplr_rule`, a gate a channel", shape, *_cost(_outputs(scan.dplr_rule), inputs))


def steps() -> None:
    """One whole training step of each `paper` preset."""
    header("Study", "Arm", "Seeds", *COLUMNS)
    mesh = Mesh(np.array([compiler.devices()]), ("seed", "data"), axis_types=(AxisType.Auto,) * 2)
    for study, arm, seeds in (
        ("ncr", "ncr", 5),
        ("s5", "delta_b2", 32),
        ("conjunction", "hybrid", 5),
    ):
        cell = make_plan(Request(study, "paper", arms=[arm])).jobs[0].cell
        task, recipe = as_arrays((cell.task, cell.recipe))
        states = stacked_shapes(state_shapes(cell.model, task, recipe), seeds)
        advance, step = Program(cell.model, Layout(mesh), recipe.batch).advance, np.int32(0)
        row(study, arm, seeds, *compiler.cost(advance, states, None, task, recipe, step, step))


SUITES = {suite.__name__: suite for suite in (large, papers, variants, others, steps, hybrids)}


def _beside_maxtext(
    shapes: Sequence[Shape], dtype: Any, seeds: int | None, chunks: Sequence[int]
) -> None:
    header("B, T, H, D", *COLUMNS, "MaxText's chunk", *COLUMNS, "lead")
    leads = []
    for shape in shapes:
        inputs = _delta(shape, dtype)
        ours = _cost(_outputs(scan.delta_rule), inputs, seeds)
        sizes = {min(size, shape[1]) for size in chunks}
        theirs, size = min(
            (_cost(functools.partial(peers.maxtext, chunk_size=n), inputs, seeds), n) for n in sizes
        )
        leads.append(theirs.ms / ours.ms)
        row(shape, *ours, size, *theirs, f"{leads[-1]:.2f}×")
    print(f"\nGeometric mean {statistics.geometric_mean(leads):.2f}×, least {min(leads):.2f}×")


def _cost(function: Callable[..., Any], inputs: dict[str, Any], seeds: int | None = None) -> Cost:
    both, arguments = with_gradients(function), (inputs, jax.eval_shape(function, **inputs))
    if seeds:
        both, arguments = jax.vmap(both), stacked_shapes(arguments, seeds)
    return compiler.cost(both, *arguments)


def _outputs(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    return lambda **inputs: function(**inputs, **options)[0]


def _delta(shape: Shape, dtype: Any) -> dict[str, Any]:
    gates = dict.fromkeys(["beta", "log_decay"], _array(shape[:3]))
    return dict.fromkeys("qkv", _array(shape, dtype)) | gates


def _array(shape: Shape, dtype: Any = jnp.float32) -> Any:
    return jax.ShapeDtypeStruct(shape, dtype)
