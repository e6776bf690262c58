"""How seeds and batches spread over the devices of one host or many."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import psutil
from jax.sharding import AxisType, Mesh
from jax.stages import Compiled

from statelab.launch.training.layout import Layout
from statelab.launch.training.processes import from_each_process
from statelab.launch.training.state import State
from statelab.launch.training.trees import size_of

MAX_PADDING = 0.25
AMPLE_SHARD = 64  # examples on a device, beside which averaging the gradients costs little
USABLE_MEMORY = 0.8
STATE_SHARE = 1 / 3  # of that, beyond which a seed's state is sharded


def mesh_shape(seeds: int, batch: int, devices: int, sharded_ways: int = 1) -> tuple[int, int]:
    """(seed, data). Seeds need no collectives, so that axis is as long as padding allows."""
    if sharded_ways > 1:
        return devices // sharded_ways, sharded_ways

    def padding(length: int) -> float:
        return 1 - seeds / (math.ceil(seeds / length) * length)

    lengths = [n for n in range(1, devices + 1) if devices % n == 0 and batch % (devices // n) == 0]
    wasteless = [n for n in lengths if seeds % n == 0 and batch * n >= AMPLE_SHARD * devices]
    best = min(
        wasteless or lengths, key=lambda length: (max(padding(length), MAX_PADDING), -length)
    )
    return best, devices // best


def sharded_ways(state: State, batch: int, devices: int, available: float) -> int:
    """The devices over which a seed's state is sharded; 1 if it leaves room for a step on one."""
    needed = size_of((state, state.variables["params"]))  # with a gradient
    return math.gcd(batch, devices) if needed > STATE_SHARE * available else 1


def by_process() -> list[jax.Device]:
    """In this order, a batch is split within a host before across hosts."""
    return sorted(jax.devices(), key=lambda device: device.process_index)


def make_layout(
    used: Sequence[Any], seeds: int, batch: int, state: State, available: float, whole_batch: bool
) -> Layout:
    ways = sharded_ways(state, batch, len(used), available)
    shape = mesh_shape(seeds, batch, len(used), ways)
    mesh = Mesh(np.reshape(used, shape), ("seed", "data"), axis_types=(AxisType.Auto,) * 2)
    return Layout(mesh, joint=ways > 1 or (whole_batch and shape[1] > 1), sharded=ways > 1)


def may_deadlock(compiled: Compiled) -> bool:
    """LAPACK calls wait on XLA's CPU thread pool, which hangs if every thread is such a call."""
    shared_pool = jax.process_count() == 1 and jax.local_device_count() > 1
    return shared_pool and 'custom_call_target="lapack_' in (compiled.as_text() or "")


def memory_per_device() -> int:
    return min(from_each_process(local_memory()))


def local_memory() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit", psutil.virtual_memory().total // jax.local_device_count())
    return int(USABLE_MEMORY * limit)
