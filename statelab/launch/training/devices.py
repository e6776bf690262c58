"""How seeds and batches spread over the devices of one host or many."""

import math

import jax
import numpy as np
import psutil
from jax.sharding import AxisType, Mesh
from jax.stages import Compiled

from statelab.launch.training.processes import from_each_process

MAX_PADDING = 0.25
AMPLE_SHARD = 64  # examples on a device, beside which averaging the gradients costs little
USABLE_MEMORY = 0.8


def mesh_shape(seeds: int, batch: int, devices: int) -> tuple[int, int]:
    """(seed, data). Seeds need no collectives, so that axis is as long as padding allows."""

    def padding(length: int) -> float:
        return 1 - seeds / (math.ceil(seeds / length) * length)

    lengths = [n for n in range(1, devices + 1) if devices % n == 0 and batch % (devices // n) == 0]
    wasteless = [n for n in lengths if seeds % n == 0 and batch * n >= AMPLE_SHARD * devices]
    best = min(
        wasteless or lengths, key=lambda length: (max(padding(length), MAX_PADDING), -length)
    )
    return best, devices // best


def make_mesh(seeds: int, batch: int, count: int | None = None) -> Mesh:
    """Devices are listed by process, so a batch is split within a host before across hosts."""
    used = np.array(sorted(jax.devices(), key=lambda device: device.process_index)[:count])
    shape = mesh_shape(seeds, batch, len(used))
    return Mesh(used.reshape(shape), ("seed", "data"), axis_types=(AxisType.Auto,) * 2)


def may_deadlock(compiled: Compiled) -> bool:
    """LAPACK calls wait on XLA's CPU thread pool, which hangs if every thread is such a call."""
    shared_pool = jax.process_count() == 1 and jax.local_device_count() > 1
    return shared_pool and 'custom_call_target="lapack_' in (compiled.as_text() or "")


def memory_per_device() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit", psutil.virtual_memory().total // jax.local_device_count())
    return min(from_each_process(int(USABLE_MEMORY * limit)))
