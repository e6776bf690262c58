"""The compared models. Each writes a state from an episode, then reads it at given depths."""

from collections.abc import Callable

import einops
import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ncr.encoder import EncoderConfig, LayerNorm, OperatorEncoder, SetEncoder
from ncr.power import power_read
from ssm_hybrid.scan import delta_rule

Depths = tuple[int, ...]
TRAINED_DEPTHS = (1, 2, 3)


class Arm(nn.Module):
    """keys, values [B, K, d] and queries [B, Q, d] -> reads [B, depths, Q, d]."""

    d: int = 16
    encoder: EncoderConfig = EncoderConfig()

    def __call__(self, keys: Array, values: Array, queries: Array, depths: Depths) -> Array:
        return self.read(self.write(keys, values, queries), queries, depths)

    def setup(self) -> None:
        self.writer = OperatorEncoder(self.encoder)

    def write(self, keys: Array, values: Array, queries: Array) -> Array:
        return self.writer(jnp.concatenate([keys, values], axis=-1), (self.d, self.d))

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        raise NotImplementedError


class NCR(Arm):
    """Z^h q by repeated squaring."""

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        asked = einops.repeat(queries, "b q d -> b (h q) d", h=len(depths))
        direction, _ = power_read(state, asked, np.repeat(depths, queries.shape[1]))
        return einops.rearrange(direction, "b (h q) d -> b h q d", h=len(depths))


class DeltaNCR(NCR):
    """NCR's read of a learned delta-rule memory. Unlike the encoder, this write has a prior.

    It learns its map of the keys, and the rate of each pass over the pairs. One pass is exact only
    if the mapped keys are orthogonal; many converge whenever they are independent.
    """

    passes: int = 64

    def setup(self) -> None:
        self.features = self.param("features", nn.initializers.lecun_normal(), (self.d, self.d))
        self.rates = self.param("rates", nn.initializers.zeros, (self.passes,))

    def write(self, keys: Array, values: Array, queries: Array) -> Array:
        mapped = _apply(self.features, keys)
        size = jnp.linalg.norm(mapped, axis=-1, keepdims=True)
        k, v = (
            einops.repeat(x / size, "b k d -> b (n k) 1 d", n=self.passes) for x in (mapped, values)
        )
        beta = jnp.repeat(2 * nn.sigmoid(self.rates), keys.shape[1])
        _, memory = delta_rule(k, k, v, jnp.broadcast_to(beta[:, None], k.shape[:-1]))
        return _apply(self.features.T, memory[:, 0].mT)


class LoopedNCR(Arm):
    """NCR's weights, read in h renormalised steps: the cost control and cross-check."""

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        def step(x: Array) -> Array:
            x = _apply(state, x)
            return x * lax.rsqrt(jnp.maximum(jnp.sum(x**2, axis=-1, keepdims=True), 1e-37))

        return _iterate(step, queries, depths)


class FWM(Arm):
    """Fast-weight memory: x <- LayerNorm(Zx), h times."""

    def setup(self) -> None:
        super().setup()
        self.norm = LayerNorm()

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        if self.is_initializing():
            self.norm(queries)  # Flax cannot create parameters inside a JAX loop
        return _iterate(lambda x: self.norm(_apply(state, x)), queries, depths)


class LoopedVec(Arm):
    """A vector for each query, updated h times by one residual MLP."""

    def setup(self) -> None:
        config, d, width = self.encoder, self.d, self.encoder.width
        # The MLP gets the parameters that NCR spends on reading out rows: 529 units as published.
        hidden = max(1, round((width * (4 * width + d + 6) - d * (d + 4)) / (2 * d + 1)))
        self.tokens = SetEncoder(config)
        self.to_state = config.dense(width, d, "to_state")
        self.norm = LayerNorm()
        self.up = config.dense(d, hidden, "up")
        self.down = config.dense(hidden, d, "down")
        self.decode = config.dense(d, d, "decode")

    def write(self, keys: Array, values: Array, queries: Array) -> Array:
        pairs = jnp.concatenate([keys, values], axis=-1)
        asked = jnp.concatenate([queries, jnp.zeros_like(queries)], axis=-1)
        encoded = self.tokens(jnp.concatenate([pairs, asked], axis=1))
        return self.to_state(encoded[:, keys.shape[1] :])

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        def step(x: Array) -> Array:
            return x + self.down(_gelu(self.up(self.norm(x))))

        if self.is_initializing():
            step(state)
        return self.decode(_iterate(step, state, depths))


class CMLP(Arm):
    """An MLP on [Z; query; one-hot h]. It has no code for an untrained depth: a weak control."""

    hidden: int = 256

    def setup(self) -> None:
        super().setup()
        inputs = self.d**2 + self.d + len(TRAINED_DEPTHS)
        self.first = self.encoder.dense(inputs, self.hidden, "first")
        self.second = self.encoder.dense(self.hidden, self.hidden, "second")
        self.out = self.encoder.dense(self.hidden, self.d, "out")

    def read(self, state: Array, queries: Array, depths: Depths) -> Array:
        if self.is_initializing():
            self.first(jnp.zeros(state[0].size + self.d + len(TRAINED_DEPTHS)))
        first = self.first.variables["params"]
        # The first layer is linear, so each part of its input is multiplied only once.
        of_state, of_query, of_depth = jnp.split(first["kernel"], [self.d**2, self.d**2 + self.d])
        one_hot = np.equal.outer(depths, TRAINED_DEPTHS).astype(np.float32)
        x = (state.reshape(len(state), 1, -1) @ of_state + queries @ of_query)[:, None]
        x += (one_hot @ of_depth + first["bias"])[:, None]
        return self.out(_gelu(self.second(_gelu(x))))


def _apply(Z: Array, x: Array) -> Array:
    return jnp.matmul(x, Z.mT, precision=lax.Precision.HIGHEST)


def _gelu(x: Array) -> Array:
    return x * (1 + lax.erf(x * 0.5**0.5)) / 2


def _iterate(step: Callable[[Array], Array], x: Array, depths: Depths) -> Array:
    """x after each number of steps, visiting every depth in one pass."""
    reached, done = {}, 0
    for depth in sorted(depths):
        x = step(x) if depth == done + 1 else lax.fori_loop(done, depth, lambda _, x: step(x), x)
        reached[depth], done = x, depth
    return jnp.stack([reached[depth] for depth in depths], axis=1)
