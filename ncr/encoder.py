"""The generic set encoder that writes an operator. Nothing in it knows the solution."""

import dataclasses
import functools
import math
from typing import Any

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
    silent_layers: bool = False  # whether each layer starts by adding nothing
    readout_gain: float = 1.0  # scales the first weights of what the row queries read
    mirrored_heads: bool = False  # whether the heads that read the rows start in opposite pairs

    def __post_init__(self) -> None:
        if min(self.width, self.layers, self.heads) < 1 or self.width % self.heads:
            raise ValueError(
                f"width={self.width}, layers={self.layers} and heads={self.heads} must be "
                "positive, and heads must divide width"
            )

    def dense(self, fan_in: int, features: int, name: str, gain: float = 1.0) -> nn.Dense:
        if not self.torch_init:
            return nn.Dense(features, kernel_init=_lecun(gain), name=name)
        init = _uniform(gain * fan_in**-0.5)
        return nn.Dense(features, kernel_init=init, bias_init=init, name=name)


def _uniform(bound: float) -> nn.initializers.Initializer:
    return functools.partial(jax.random.uniform, minval=-bound, maxval=bound)


def _lecun(gain: float = 1.0) -> nn.initializers.Initializer:
    return nn.initializers.variance_scaling(gain**2, "fan_in", "truncated_normal")


def _paired(
    init: nn.initializers.Initializer, heads: int, axis: int, sign: int
) -> nn.initializers.Initializer:
    """Every second head starts as `sign` times the one before it."""

    def paired(*args: Any) -> Array:
        drawn = jnp.split(init(*args), heads, axis)
        parts = [sign * drawn[h - 1] if h % 2 else drawn[h] for h in range(heads)]
        return jnp.concat(parts, axis=axis)

    return paired


class Attention(nn.Module):
    """A head learns a product of two inputs from the slope of its softmax, with either sign. Only
    a head of the other sign can cancel the curvature, and `mirrored` makes sure that there is one.
    """

    config: EncoderConfig
    gain: float  # of the output's first weights
    mirrored: bool = False

    @nn.compact
    def __call__(self, x: Array, context: Array) -> Array:
        width, heads = self.config.width, self.config.heads
        into, out = _lecun(), _lecun(self.gain)
        if self.config.torch_init:
            into, out = _uniform(math.sqrt(1.5 / width)), _uniform(self.gain * width**-0.5)

        def project(source: Array, name: str, sign: int = 1) -> Array:
            init = _paired(into, heads, 1, sign) if self.mirrored else into
            projected = nn.Dense(width, kernel_init=init, name=name)(source)
            return einops.rearrange(projected, "... n (h c) -> ... h n c", h=heads)

        q, k, v = project(x, "query", -1), project(context, "key"), project(context, "value")
        weights = jax.nn.softmax(q @ k.mT * (width // heads) ** -0.5)
        mixed = einops.rearrange(weights @ v, "... h n c -> ... n (h c)")
        out = _paired(out, heads, 0, -1) if self.mirrored else out
        return nn.Dense(width, kernel_init=out, name="out")(mixed)


class SetEncoder(nn.Module):
    """Pre-LayerNorm transformer layers with no positions: [B, N, features] -> [B, N, width]."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, tokens: Array) -> Array:
        config, width = self.config, self.config.width
        gain = 0.0 if config.silent_layers else 1.0
        x = config.dense(tokens.shape[-1], width, "embed")(tokens * config.input_gain)
        for layer in range(config.layers):
            normed = LayerNorm()(x)
            x += Attention(config, gain)(normed, normed)
            hidden = nn.relu(config.dense(width, 4 * width, f"up_{layer}")(LayerNorm()(x)))
            x += config.dense(4 * width, width, f"down_{layer}", gain)(hidden)
        return x


class OperatorEncoder(nn.Module):
    """Writes a matrix [B, rows, d] from tokens [B, N, features]; a learned query reads each row."""

    config: EncoderConfig

    @nn.compact
    def __call__(self, tokens: Array, shape: tuple[int, int]) -> Array:
        config, (count, d) = self.config, shape
        encoded = SetEncoder(config)(tokens)
        start = nn.initializers.normal(config.row_query_sd)
        rows = self.param("rows", start, (count, config.width))
        attention = Attention(config, config.readout_gain, config.mirrored_heads)
        read = LayerNorm()(rows + attention(rows, encoded))
        return config.dense(config.width, d, "to_row")(read)
