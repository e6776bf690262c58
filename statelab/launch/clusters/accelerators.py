"""Read `--tpu` and `--gpus`."""

import math
import re
from typing import NamedTuple

from statelab.launch.errors import InputError

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_CUBIC = ("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x8x8", "8x8x8")


class Generation(NamedTuple):
    runtime: str | None  # the TPU VM image; None where only GKE offers the generation
    gke_label: str | None
    topologies: tuple[str, ...]
    cores_per_chip: int  # the number in a name such as v4-32 counts cores


_GENERATIONS = {
    "v2": Generation("tpu-ubuntu2204-base", None, (), 2),
    "v3": Generation("tpu-ubuntu2204-base", None, (), 2),
    "v4": Generation("tpu-ubuntu2204-base", "tpu-v4-podslice", _CUBIC, 2),
    "v5litepod": Generation("v2-alpha-tpuv5-lite", "tpu-v5-lite-podslice", _FLAT, 1),
    "v5p": Generation("v2-alpha-tpuv5", "tpu-v5p-slice", _CUBIC, 2),
    "v6e": Generation("v2-alpha-tpuv6e", "tpu-v6e-slice", _FLAT, 1),
    "tpu7x": Generation(None, "tpu7x", _CUBIC, 2),
}


def tpu_generation(tpu: str) -> Generation:
    match = re.fullmatch(r"(\w+)-[1-9][0-9]*", tpu)
    if not match or match[1] not in _GENERATIONS:
        known = ", ".join(_GENERATIONS)
        raise InputError(f"--tpu {tpu!r} is not GENERATION-SIZE, as in v6e-16 (known: {known})")
    return _GENERATIONS[match[1]]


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
