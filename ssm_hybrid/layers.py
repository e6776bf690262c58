"""Small layers that the mixers and the backbone share, initialised as PyTorch's are.

Each has float32 weights, and computes in the dtype of its input.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from ssm_hybrid.scan import causal_conv

CONVOLUTION_TAPS = 4
LARGE = 2**23  # numbers in an activation


def uniform(fan_in: int) -> nn.initializers.Initializer:
    def initialise(key: Array, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> Array:
        return jax.random.uniform(key, shape, dtype, -1, 1) * fan_in**-0.5

    return initialise


def dense(
    inputs: int,
    outputs: int,
    bias: bool = False,
    name: str | None = None,
    dtype: DTypeLike | None = None,
) -> nn.Dense:
    start = uniform(inputs)
    return nn.Dense(
        outputs, bias, dtype, kernel_init=start, bias_init=start, dot_general=_product, name=name
    )


def linear(x: Array, features: int, name: str, bias: bool = False) -> Array:
    return dense(x.shape[-1], features, bias, name, x.dtype)(x)


def widened(x: Array) -> Array:
    """For gates and norms: bfloat16 cannot tell 0.999 from 1."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _product(x: Array, kernel: Array, *_: Any, precision: Any) -> Array:
    """As a batch of one, the kernel's gradient takes XLA's faster CPU path."""
    if x.size >= LARGE:
        # Or else XLA puts off the kernels' gradients, and keeps every layer's activations for them.
        x, kernel = jax.lax.optimization_barrier((x, kernel))
    return jax.lax.dot_general(x[None], kernel[None], (([x.ndim], [1]), ([0], [0])), precision)[0]


def projections(x: Array, *shapes: tuple[int, ...]) -> list[Array]:
    """A linear map of `x` to each shape. One wide product runs and compiles faster than several."""
    sizes = [math.prod(shape) for shape in shapes]
    parts = jax.lax.split(linear(x, sum(sizes), "projections"), sizes, axis=x.ndim - 1)
    return [part.reshape(*x.shape[:-1], *shape) for part, shape in zip(parts, shapes, strict=True)]


def gelu(x: Array) -> Array:
    """The exact GELU. JAX's own goes through erfc, which XLA expands to a far longer kernel."""
    wide = widened(x)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(x.dtype)


def unit(x: Array) -> Array:
    wide = widened(x)
    return (wide * jax.lax.rsqrt(jnp.sum(wide * wide, -1, keepdims=True) + 1e-12)).astype(x.dtype)


def token_codes(tokens: Array, size: int, family: int) -> Array:
    """A fixed random unit vector for each token, the same in every layer and every run."""
    root = jax.random.key(family, impl="threefry2x32")

    def code(token: Array) -> Array:
        return unit(jax.random.normal(jax.random.fold_in(root, token), (size,)))

    return jnp.vectorize(code, signature="()->(n)")(tokens)


def empty_tail(batch: int, channels: int) -> Array:
    return jnp.zeros((batch, CONVOLUTION_TAPS - 1, channels))


class ShortConvolution(nn.Module):
    """A causal depthwise convolution, then SiLU. Its state is the last inputs, or tail."""

    bias: bool = True

    @nn.compact
    def __call__(self, x: Array, tail: Array | None, **packing: Array) -> tuple[Array, Array]:
        channels, start = x.shape[-1], uniform(CONVOLUTION_TAPS)
        # With three axes, Muon does not take the taps for a matrix.
        taps = self.param("kernel", start, (CONVOLUTION_TAPS, 1, channels))
        bias = self.param("bias", start, (channels,)) if self.bias else None
        y, tail = causal_conv(x, taps[:, 0], bias=bias, initial_state=tail, **packing)
        return nn.silu(y), tail
