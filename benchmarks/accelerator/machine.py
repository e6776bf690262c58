"""What the figures were taken on."""

import os

import jax

from benchmarks.accelerator.worker import Row
from benchmarks.scans.peers import installed


def describe() -> Row:
    hardware = {
        "backend": jax.default_backend(),
        "devices": f"{jax.device_count()} × {jax.devices()[0].device_kind}",
        "host cores": os.cpu_count(),
    }
    packages = ("jax", "maxtext", "fla-core", "torch", "triton", "jax-linear-attention")
    return hardware | {name: installed(name) or "missing" for name in packages}
