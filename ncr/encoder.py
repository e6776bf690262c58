"""The generic set encoder that writes an operator. Nothing in it knows the solution."""

import dataclasses
import functools
import math

import einops
import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

LayerNorm = functools.partial(nn.LayerNorm, epsilon=1e-5)


@dataclasses.dataclass(frozen=True)
class EncoderConfig:
    """The defaults are the published encoder."""

    width: int = 64
    layers: int = 3
    heads: int = 4
    input_gain: float = 1.0
    row_query_sd: float = 0.02
    torch_init: bool = True  # PyTorch's default initialisers, or else Flax's

    def __post_init__(self) -> None:
        if min(self.width, self.layers, self.heads) < 1 or self.width % self.heads:
            raise ValueError(
                f"width={self.width}, layers={self.layers} and heads={self.heads} must be "
                "positive, and heads must divide width"
            )

    def dense(self, fan_in: int, features: int, name: str) -> nn.Dense:
        if not self.torch_init:
            return nn.Dense(features, name=name)
        init = _uniform(fan_in**-0.5)
        return nn.Dense(features, kernel_init=init, bias_init=init, name=name)


def _uniform(bound: float) -> nn.initializers.Initializer:
    return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)


class Attention(nn.Module):
    config: EncoderConfig

    @nn.compact
    def __call__(self, x: Array, context: Array) -> Array:
        width, heads = self.config.width, self.config.heads
        into = out = nn.linear.default_kernel_init
        if self.config.torch_init:
            into, out = _uniform(math.sqrt(1.5 / width)), _uniform(width**-0.5)

        def project(source: Array, name: str) -> Array:
            projected = nn.Dense(width, kernel_init=into, name=name)(source)
            return einops.rearrange(projected, "... n (h c) -> ... h n c", h=heads)

        q, k, v = project(x, "query"), project(context, "key"), project(context, "value")
        weights = jax.nn.softmax(q @ k.mT * (width // heads) ** -0.5)
        mixed = einops.rearrange(weights @ v, "... h n c -> ... n (h c)")
        return nn.Dense(width, kernel_init=out, name="out")(mixed)


class SetEncoder(nn.Module):
    """Pre-LayerNorm transformer layers with no positions: [B, N, 2d] -> [B, N, width]."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        config, width = self.config, self.config.width
        x = config.dense(tokens.shape[-1], width, "embed")(tokens * config.input_gain)
        for layer in range(config.layers):
            normed = LayerNorm()(x)
            x += Attention(config)(normed, normed)
            hidden = nn.relu(config.dense(width, 4 * width, f"up_{layer}")(LayerNorm()(x)))
            x += config.dense(4 * width, width, f"down_{layer}")(hidden)
        return x


class OperatorEncoder(nn.Module):
    """Writes Z [B, d, d] from keys and values [B, K, d]; a learned query reads out each row."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, keys: Array, values: Array) -> Array:
        config, d = self.config, keys.shape[-1]
        encoded = SetEncoder(config)(jnp.concatenate([keys, values], axis=-1))
        rows = self.param("rows", nn.initializers.normal(config.row_query_sd), (d, config.width))
        read = LayerNorm()(rows + Attention(config)(rows, encoded))
        return config.dense(config.width, d, "to_row")(read)
