"""The devices of one host or many, and how seeds and batches spread over them."""

import contextlib
import dataclasses
import ipaddress
import json
import math
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import platformdirs
import psutil
from jax import Array
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jax.stages import Compiled

from statelab.launch.errors import InputError

MAX_PADDING = 0.25
AMPLE_SHARD = 64  # examples on a device, beside which averaging the gradients costs little


@dataclasses.dataclass(frozen=True)
class Cluster:
    """How the processes of one run find each other. What is left out, JAX detects."""

    coordinator: str | None = None
    processes: int | None = None
    process_id: int | None = None

    def join(self) -> None:
        named = None not in dataclasses.astuple(self)
        host = (self.coordinator or "").rpartition(":")[0].strip("[]")
        if "jax_enable_preemption_service" in jax.config.values:  # not in JAX 0.7
            jax.config.update("jax_enable_preemption_service", False)  # the trainer handles SIGTERM
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.processes,
                self.process_id,
                cluster_detection_method="deactivate" if named else None,
                # JAX would listen on every interface, even for a run on one machine.
                coordinator_bind_address=self.coordinator if _is_loopback(host) else None,
            )
        except ValueError as error:
            raise InputError(f"cannot join the cluster: {error}") from error


def _is_loopback(host: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def prepare(seeds: int, batch: int, cluster: Cluster | None) -> None:
    """Set up JAX for a run of up to this many seeds and examples, keeping what the user has set."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        cache = platformdirs.user_cache_path("statelab") / "jax"
        jax.config.update("jax_compilation_cache_dir", str(cache))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
    flagged = "host_platform_device_count" in os.environ.get("XLA_FLAGS", "")
    if cluster and not jax.distributed.is_initialized():
        cluster.join()
    elif jax.config.values["jax_num_cpu_devices"] < 0 and not flagged:
        # Small models run about twice as fast with a device on each core as with shared threads.
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        with contextlib.suppress(RuntimeError):  # a notebook may have started JAX already
            jax.config.update("jax_num_cpu_devices", cpu_devices(seeds, batch, cores or 1))


def cpu_devices(seeds: int, batch: int, cores: int) -> int:
    """The fewest devices that finish soonest. Spare cores help a small batch more as threads."""
    if batch % cores == 0 and batch >= AMPLE_SHARD * cores:
        return cores
    return math.ceil(seeds / math.ceil(seeds / cores))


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
    used = np.array(jax.devices()[:count])
    shape = mesh_shape(seeds, batch, len(used))
    return Mesh(used.reshape(shape), ("seed", "data"), axis_types=(AxisType.Auto,) * 2)


def may_deadlock(compiled: Compiled) -> bool:
    """LAPACK calls wait on XLA's CPU thread pool, which hangs if every thread is such a call."""
    shared_pool = jax.process_count() == 1 and jax.local_device_count() > 1
    return shared_pool and 'custom_call_target="lapack_' in (compiled.as_text() or "")


def spread(batch: Array) -> Array:
    """Split a batch over as many of this process's devices as divide it."""
    used = jax.local_devices()[: math.gcd(len(batch), jax.local_device_count())]
    mesh = Mesh(np.array(used), ("data",), axis_types=(AxisType.Auto,))
    return jax.device_put(batch, NamedSharding(mesh, PartitionSpec("data")))


def memory_per_device() -> int:
    stats = jax.local_devices()[0].memory_stats() or {}
    limit = stats.get("bytes_limit", psutil.virtual_memory().total // jax.local_device_count())
    return min(from_each_process(int(0.8 * limit)))


def from_each_process(value: Any) -> list[Any]:
    """Every process's JSON value. It waits for all of them."""
    if jax.process_count() == 1:
        return [value]
    text = json.dumps(value).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    padded = np.frombuffer(text.ljust(1 << longest.bit_length()), np.uint8)  # few sizes to compile
    return [json.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def together(work: Callable[[], Any]) -> list[Any]:
    """Each process's result of `work`. If it is refused on one process, it is on all."""
    if jax.process_count() == 1:
        return [work()]
    try:
        outcome = {"result": work()}
    except (InputError, OSError) as error:
        outcome = {"input" if isinstance(error, InputError) else "system": str(error)}
    outcomes = from_each_process(outcome)
    for other in outcomes:
        if "result" not in other:
            raise InputError(other["input"]) if "input" in other else OSError(other["system"])
    return [other["result"] for other in outcomes]


def on_leader(work: Callable[[], Any]) -> Any:
    """Do `work` on the first process, and give its JSON result to all."""
    return together(lambda: work() if jax.process_index() == 0 else None)[0]


def is_mine(index: int) -> bool:
    """Whether this process writes the files of a group's index-th seed."""
    return index % jax.process_count() == jax.process_index()


def to_host(tree: Any) -> Any:
    if jax.process_count() == 1:
        return jax.tree.map(np.array, tree)  # a copy, since the next step reuses the buffers
    return multihost_utils.process_allgather(tree, tiled=True)
