"""Bad arguments are named, and importing has no side effects."""

import re
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks.scans.cases import make
from ssm_hybrid import scan


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("delta_rule", {"q": zeros(2, 11, 4)}, "q must have shape [B, T, G, K], got [2, 11, 4]"),
        ("delta_rule", {"k": zeros(2, 11, 2, 5)}, "k must have shape [B, T, G, K] = [2, 11, 2, 4]"),
        ("delta_rule", {"v": zeros(2, 2, 11, 3)}, "v must have shape [B, T, H, V] = [2, 11, H, V]"),
        ("delta_rule", {"beta": zeros(2, 11, 2, 1)}, "beta must have shape [B, T, H] = [2, 11, 2]"),
        ("delta_rule", {"log_decay": zeros(2, 11, 2, 3)}, "log_decay must have shape [B, T, H, K]"),
        ("delta_rule", {"initial_state": zeros(2, 2, 3, 4)}, "[B, H, K, V] = [2, 2, 4, 9]"),
        ("delta_rule", {"mask": zeros(11, dtype=bool)}, "mask must have shape [B, T] = [2, 11]"),
        ("delta_rule", {"q": zeros(2, 0, 2, 4)}, "q is empty"),
        ("delta_rule", {"scale": zeros(2)}, "scale must be a scalar"),
        ("delta_rule", {"chunk_size": 0}, "chunk_size must be a positive integer"),
        ("delta_rule", {"chunk_size": 2.5}, "chunk_size must be a positive integer"),
        ("delta_rule", {"method": "fast"}, "method must be 'sequential', 'associative' or None"),
        ("delta_product", {"beta": zeros(2, 11, 2)}, "beta must have shape [B, T, n, H]"),
        ("linear_attention", {"v": zeros(2, 11, 3, 3)}, "v has 3 heads, not a multiple of the 2"),
        ("dplr_rule", {"a": zeros(2, 11, 2, 9)}, "a must have shape [B, T, G, K] = [2, 11, 2, 4]"),
        ("selective_scan", {"A": zeros(9, 8)}, "A must have shape [D, N] = [8, N]"),
        ("causal_conv", {"weight": zeros(8, 4)}, "weight must have shape [W, D] = [W, 8]"),
        ("causal_conv", {"initial_state": zeros(2, 4, 8)}, "[B, W − 1, D] = [2, 3, 8]"),
        ("linear_scan", {"a": zeros(2, 11, 2)}, "a must have shape [B, T, D1, D2] = [2, 11, 2, 4]"),
        ("linear_scan", {"b": zeros(11)}, "b must have shape [B, T], got [11]"),
        ("linear_scan", {"method": "fast"}, "method must be"),
        ("matrix_scan", {"A": zeros(2, 11, 2, 4, 3)}, "A must have shape [B, T, D1, d, d]"),
    ],
)
def test_wrong_shapes_and_values(name, change, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        getattr(scan, name)(**make(name) | change)


@pytest.mark.parametrize(
    ("name", "key", "dtype", "message"),
    [
        ("delta_rule", "q", np.int32, "q must be real floating point, got int32"),
        ("delta_rule", "v", jnp.bfloat16, "v must be float32, like q, got bfloat16"),
        ("delta_rule", "beta", np.int32, "beta must be float32, got int32"),
        ("delta_rule", "mask", np.float32, "mask must be boolean"),
        ("delta_rule", "segment_ids", np.float32, "segment_ids must be integer"),
        ("linear_scan", "a", np.int32, "a must be real or complex floating point"),
        ("linear_scan", "initial_state", np.complex64, "initial_state must be real"),
    ],
)
def test_wrong_dtypes(name, key, dtype, message):
    inputs = make(name, extras="state mask segments")
    with pytest.raises(TypeError, match=message):
        getattr(scan, name)(**inputs | {key: inputs[key].astype(dtype)})


def test_importing_loads_only_jax_and_touches_nothing():
    script = """
import sys, jax, jax.extend
packages = lambda: {name.partition(".")[0] for name in sys.modules} - set(sys.stdlib_module_names)
before, flags = packages(), dict(jax.config.values)
import ssm_hybrid.scan, ssm_hybrid.scan.reference
assert packages() - before == {"ssm_hybrid"}, packages() - before
assert jax.config.values == flags
jax.config.update("jax_num_cpu_devices", 3)  # Refused once any device has been touched.
"""
    subprocess.run([sys.executable, "-c", script], check=True)
