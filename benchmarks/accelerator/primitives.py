"""Times each primitive forward and backward: alone, then in turns with each peer."""

import functools
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.accelerator import fla_kernels, problems
from benchmarks.accelerator.worker import Row, Trial
from benchmarks.scans import peers
from benchmarks.scans.problems import Problem, Shape
from benchmarks.timing import Job, forward_backward, median_ms
from ncr.power import power_read
from ssm_hybrid import scan

COLUMNS = ("function", "shape", "dtype", "peer", "setting", "ms", "peer ms", "lead")
FLA, JLA, MAXTEXT = "flash-linear-attention", "jax-linear-attention", "MaxText"


class Rival(NamedTuple):
    function: str
    peer: str
    setting: str
    call: Callable[..., Any]
    dtype: str = "float32"  # of both sides' inputs


def _maxtext(size: int, function: str = "delta_rule", dtype: str = "float32") -> Rival:
    call = functools.partial(peers.maxtext, chunk_size=size, chunk_inverse="block_doubling")
    return Rival(function, MAXTEXT, f"chunks of {size}", call, dtype)


def _fla_chunked(size: int) -> Rival:
    call = functools.partial(fla_kernels.chunked_delta_rule, chunk_size=size)
    return Rival("delta_rule", FLA, f"chunks of {size}", call, "bfloat16")  # it refuses float32


def _jla(q: Any, k: Any, v: Any, beta: Any, log_decay: Any = None) -> jax.Array:
    """It takes its kernels where it has them for the shape, and otherwise XLA."""
    kind, gate = ("deltanet", {}) if log_decay is None else ("gated_deltanet", {"g": log_decay})
    rule = importlib.import_module("jla.ops").linear_attention
    return rule(kind, q, k, v, beta=beta, **gate)[0]


# What the targets need comes first, and further settings last, in case time runs out.
RIVALS = (
    _maxtext(64),
    _fla_chunked(64),
    Rival("delta_rule", FLA, "recurrent", fla_kernels.recurrent_delta_rule),
    Rival("linear_scan", FLA, "recurrent", fla_kernels.linear_scan),
    Rival("linear_attention", FLA, "chunked", fla_kernels.linear_attention, "bfloat16"),
    Rival("delta_product", FLA, "chunked", fla_kernels.delta_product, "bfloat16"),
    Rival("delta_rule", JLA, "auto", _jla, "bfloat16"),
    Rival(problems.GATED, FLA, "chunked", fla_kernels.gated_delta_rule, "bfloat16"),
    Rival(problems.GATED, JLA, "auto", _jla, "bfloat16"),
    *(_maxtext(size, problems.GATED, "bfloat16") for size in (64, 128, 256)),
    _maxtext(16),
    _fla_chunked(16),
    _maxtext(32),
    _fla_chunked(32),
)


def missing_peers(machine: Row) -> dict[str, str]:
    """Why each peer that cannot run here cannot."""
    needs = {MAXTEXT: ["maxtext"], FLA: ["fla-core", "torch", "triton"], JLA: [JLA]}
    absent = {peer: [p for p in needs[peer] if machine[p] == "missing"] for peer in needs}
    reasons = {peer: f"not installed: {', '.join(p)}" for peer, p in absent.items() if p}
    no_gpu = dict.fromkeys([FLA, JLA], "its kernels need a GPU")
    return reasons | ({} if machine["backend"] == "gpu" else no_gpu)


def trials(machine: Row) -> Iterator[Trial]:
    for name, shapes in problems.SHAPES.items():
        for shape in shapes:
            labels = {"function": name, "shape": shape, "dtype": "float32"}
            yield Trial(labels, functools.partial(alone, name, shape))
    for rival in RIVALS:
        if rival.peer not in missing_peers(machine):
            labels = {key: value for key, value in rival._asdict().items() if key != "call"}
            for shape in problems.TIMED[rival.function]:
                yield Trial(labels | {"shape": shape}, functools.partial(beside, rival, shape))


def alone(name: str, shape: Shape) -> Row:
    return median_ms({"ms": _ours(name, shape, "float32")[0]}, rounds=2)


def beside(rival: Rival, shape: Shape) -> Row:
    ours, problem = _ours(rival.function, shape, rival.dtype)
    theirs = (peers.torch_job if rival.peer == FLA else forward_backward)(rival.call, *problem)
    peers.require_same_results(theirs(), ours(), rival.peer)
    times = median_ms({"ms": ours, "peer ms": theirs}, rounds=2)
    return times | {"lead": times["peer ms"] / times["ms"]}


@functools.cache
def _ours(name: str, shape: Shape, dtype: str) -> tuple[Job, Problem]:
    def function(**x: Any) -> jax.Array:
        if name == "power_read":
            return power_read(**x, h=problems.DEPTH)[0]
        return getattr(scan, name.split()[-1])(**x)[0]

    cotangent = np.random.default_rng(1).standard_normal(shape, np.float32)
    inputs = {
        key: jnp.asarray(x, "float32" if key == "log_decay" else dtype)
        for key, x in problems.inputs(name, shape).items()
    }
    problem = inputs, jnp.asarray(cotangent, dtype)
    return forward_backward(function, *problem), problem
