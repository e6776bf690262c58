"""Compiles for an H100 that is not there. It needs `jax[cuda12]`, and must be imported first."""

import os

os.environ.update(JAX_SKIP_CUDA_CONSTRAINTS_CHECK="1", JAX_PLATFORMS="cpu")
os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import topologies

from benchmarks.h100.model import Cost, cost_of
from ssm_hybrid.scan.backend import planned_for

_H100 = """platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 8 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_block_limit: 65536 registers_per_core_limit: 65536
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}"""


@functools.cache
def devices(topology: str = "1x1x1") -> list[Any]:
    """Slices × hosts × devices of each host."""
    return topologies.get_topology_desc(
        platform="cuda", target_config=_H100, topology=topology
    ).devices


def compiled(function: Callable[..., Any], *arguments: Any) -> Any:
    """The arguments may be shapes."""
    sharding = jax.sharding.SingleDeviceSharding(devices()[0])
    shapes = jax.tree.map(
        lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), arguments
    )
    with planned_for("gpu"):
        return jax.jit(function).lower(*shapes).compile()


def cost(function: Callable[..., Any], *arguments: Any) -> Cost:
    program = compiled(function, *arguments)
    return cost_of(program.as_text(), program.memory_analysis().temp_size_in_bytes)
