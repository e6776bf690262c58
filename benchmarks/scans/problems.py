"""The shapes that are timed, their seeded inputs, and the least time that each could take."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.timing import median_ms

Shape = tuple[int, ...]
Problem = tuple[dict[str, jax.Array], jax.Array]

# B, T, H and the head size. The defaults in `ssm_hybrid.scan.plan` were tuned on these eight.
DELTA_SHAPES = [
    (256, 40, 2, 32),
    (64, 512, 1, 8),
    (32, 224, 1, 64),
    (1, 4096, 4, 128),
    (64, 40, 2, 16),
    (16, 256, 4, 32),
    (8, 1024, 4, 64),
    (4, 2048, 2, 16),
]
# As in language models. The accelerator's chunks were tuned on these.
LARGE = [
    (16, 1024, 8, 64),
    (8, 2048, 16, 64),
    (4, 4096, 16, 128),
    (1, 4096, 8, 128),
    (2, 16384, 8, 128),
    (1, 65536, 8, 128),
]
# Awkward and extreme sizes. The defaults were tuned on the first two only.
OTHER_DELTA_SHAPES = [
    (512, 6, 2, 16),
    (128, 300, 1, 4),
    (37, 101, 3, 24),
    (2, 777, 12, 48),
    (1, 8192, 1, 32),
    (3, 500, 2, 192),
]
# B, T and the number of channels.
DIAGONAL_SHAPES = [(8, 2048, 256), (256, 40, 64), (1, 16384, 64), (32, 512, 1024), (2, 4096, 4)]
DECODE_SHAPES = [(1, 1, 2, 16), (64, 1, 2, 32), (1, 1, 16, 128), (32, 1, 8, 64)]


def delta_problem(shape: Shape, gated: bool) -> Problem:
    """Unit keys, β uniform on [0, 2], log-decay uniform on [−0.1, 0], and a cotangent."""
    rng = np.random.default_rng(0)
    q, k, v, cotangent = rng.standard_normal((4, *shape), np.float32)
    beta, gate = rng.random((2, *shape[:3]), np.float32)
    inputs = {"q": q, "k": k / np.linalg.norm(k, axis=-1, keepdims=True), "v": v, "beta": 2 * beta}
    if gated:
        inputs["log_decay"] = -0.1 * gate
    return jax.tree.map(jnp.asarray, (inputs, cotangent))


def diagonal_problem(shape: Shape) -> Problem:
    """`a` uniform on [0.9, 1], normal `b`, and a cotangent."""
    rng = np.random.default_rng(0)
    b, cotangent = rng.standard_normal((2, *shape), np.float32)
    inputs = {"a": 1 - 0.1 * rng.random(shape, np.float32), "b": b}
    return jax.tree.map(jnp.asarray, (inputs, cotangent))


def selective_problem(shape: Shape) -> Problem:
    """Mamba's initial A, steps uniform on [0, 0.1], and a cotangent."""
    rng, (batch, length, channels, size) = np.random.default_rng(0), shape
    x, cotangent = rng.standard_normal((2, batch, length, channels), np.float32)
    B, C = rng.standard_normal((2, batch, length, size), np.float32)
    A = -np.tile(np.arange(1, size + 1, dtype=np.float32), (channels, 1))
    inputs = {"x": x, "dt": 0.1 * rng.random(x.shape, np.float32), "A": A, "B": B, "C": C}
    return jax.tree.map(jnp.asarray, (inputs, cotangent))


def delta_floor_ms(shape: Shape) -> float:
    """Each token reads, writes and reads a K×V state: 6KV flops, and twice that going backward."""
    return 18 * np.prod(shape) * shape[-1] / peak_flops_per_ms()


def diagonal_floor_ms(shape: Shape) -> float:
    """Five flops an element. In practice memory traffic sets the limit long before this does."""
    return 5 * np.prod(shape) / peak_flops_per_ms()


@functools.cache
def peak_flops_per_ms() -> float:
    """The rate of one large float32 matrix product on this device."""
    size = 2048 if jax.default_backend() == "cpu" else 8192
    x, product = jnp.ones((size, size)), jax.jit(functools.partial(jnp.dot, precision="highest"))
    return 2 * size**3 / median_ms({"": lambda: product(x, x)}, rounds=3)[""]
