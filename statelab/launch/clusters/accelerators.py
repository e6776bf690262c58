"""Read `--tpu` and `--gpus`."""

import math
import re
from typing import NamedTuple

from statelab.launch.errors import InputError

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


class Hardware(NamedTuple):
    name: str
    backend: str
    devices: int
    gib: float = math.inf  # that JAX can use on each device, where that is known


class Generation(NamedTuple):
    runtime: str | None  # the TPU VM image; None where only GKE offers the generation
    gke_label: str | None
    topologies: tuple[str, ...]
    cores_per_chip: int  # the number in a name such as v4-32 counts cores
    devices_per_chip: int
    gib_per_chip: int


_GENERATIONS = {
    "v2": Generation("tpu-ubuntu2204-base", None, (), 2, 2, 16),
    "v3": Generation("tpu-ubuntu2204-base", None, (), 2, 2, 32),
    "v4": Generation("tpu-ubuntu2204-base", "tpu-v4-podslice", _CUBIC, 2, 1, 32),
    "v5litepod": Generation("v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", _FLAT, 1, 1, 16),
    "v5p": Generation("v2-alpha-tpuv5", "tpu-v5p-slice", _CUBIC, 2, 1, 95),
    "v6e": Generation("v2-alpha-tpuv6e", "tpu-v6e-slice", _FLAT, 1, 1, 32),
    "tpu7x": Generation(None, "tpu7x", _CUBIC, 2, 2, 192),
}
# By the first that a kind's name holds. Where a name covers several sizes, the largest.
_GPU_GIB = {
    "b200": 180,
    "h200": 141,
    "h100": 80,
    "tesla-a100": 40,
    "a100": 80,
    "l40": 48,
    "l4": 24,
    "v100": 32,
    "t4": 16,
}
_GPU_SHARE = 0.75  # of its memory, which JAX takes


def tpu_type(tpu: str) -> str:
    """Google sells as v5e what its API calls v5litepod."""
    return re.sub("^v5e-", "v5litepod-", tpu)


def tpu_generation(tpu: str) -> Generation:
    match = re.fullmatch(r"(\w+)-[1-9][0-9]{0,4}", tpu)
    if not match or match[1] not in _GENERATIONS:
        known = ", ".join(_GENERATIONS)
        raise InputError(f"--tpu {tpu!r} is not GENERATION-SIZE, as in v6e-16 (known: {known})")
    return _GENERATIONS[match[1]]


def tpu_hardware(tpu: str) -> Hardware:
    kind = tpu_generation(tpu)
    chips = math.ceil(int(tpu.partition("-")[2]) / kind.cores_per_chip)
    gib = kind.gib_per_chip / kind.devices_per_chip
    return Hardware(tpu, "tpu", chips * kind.devices_per_chip, gib)


def gpu_hardware(gpus: str, nodes: int) -> Hardware:
    kind, count = gpu_kind_and_count(gpus)
    gib = next((gib for name, gib in _GPU_GIB.items() if name in (kind or "").lower()), math.inf)
    return Hardware(kind or "GPUs", "gpu", count * nodes, _GPU_SHARE * gib)


def tpu_slice(tpu: str) -> tuple[str, int]:
    """The topology and the number of chips of a GKE slice."""
    generation, sizes = tpu_generation(tpu), {}
    for topology in generation.topologies:
        chips = math.prod(map(int, topology.split("x")))
        sizes[f"{tpu.partition('-')[0]}-{chips * generation.cores_per_chip}"] = topology, chips
    if tpu not in sizes:
        raise InputError(f"no GKE slice is known for {tpu} (known: {', '.join(sizes) or 'none'})")
    return sizes[tpu]


def gpu_kind_and_count(gpus: str) -> tuple[str | None, int]:
    match = re.fullmatch(r"(?:([\w.-]+):)?([1-9][0-9]*)", gpus)
    if not match:
        raise InputError(f"--gpus {gpus!r} is not COUNT or KIND:COUNT")
    return match[1], int(match[2])
