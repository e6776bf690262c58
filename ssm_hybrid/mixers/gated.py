"""Gated DeltaNet, KDA and GLA, which are one layer around three recurrences."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections, unit, widened
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import delta_product, delta_rule, linear_attention

RANK = 8  # of the map to a gate for each channel
SLOW = 5.0  # as a gate's logit, it starts the state with a life of about 150 tokens


class _Gated(Mixer):
    """Projects, convolves q, k and v, runs the recurrence, and normalises and gates its read."""

    heads: int = 2
    key_size: int = 32
    value_size: int = 32

    def __post_init__(self) -> None:
        self.require_positive("heads", "key_size", "value_size")
        super().__post_init__()

    @property
    def _sizes(self) -> list[int]:
        """Of a head's q, k and v."""
        return [self.key_size, self.key_size, self.value_size]

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        matrix = jnp.zeros((batch, self.heads, self.key_size, self.value_size))
        return {"matrix": matrix, "tail": empty_tail(batch, self.heads * sum(self._sizes))}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state, H = state or {}, self.heads
        qkv, gate = projections(x, (H * sum(self._sizes),), (H, self.value_size))
        convolution = ShortConvolution(bias=False, name="convolution")
        qkv, tail = convolution(qkv, state.get("tail"), **packing)
        q, k, v = jax.lax.split(qkv.reshape(*x.shape[:2], H, -1), self._sizes, axis=3)
        read, matrix = self._recur(x, q, k, v, initial_state=state.get("matrix"), **packing)
        y = nn.RMSNorm(1e-5, x.dtype, name="norm")(read) * nn.silu(gate)
        return linear(jax.lax.collapse(y, 2), x.shape[-1], "output"), {
            "matrix": matrix,
            "tail": tail,
        }

    def _recur(self, x: Array, q: Array, k: Array, v: Array, **given: Any) -> tuple[Array, Array]:
        raise NotImplementedError

    def _channel_logits(self, x: Array) -> Array:
        logits = linear(linear(x, RANK, "decay_in"), self.heads * self.key_size, "decay", bias=True)
        return widened(logits).reshape(*x.shape[:2], self.heads, -1)


class GatedDeltaNet(_Gated):
    """S ← αS, then `factors` updates S ← S + β k (v − Sᵀk)ᵀ (arXiv:2412.06464).

    β reaches `beta_max`: 1 as first published, or 2 to allow reflections (arXiv:2411.12537).
    With several factors it is DeltaProduct (arXiv:2502.10297).
    """

    beta_max: float = 2.0
    factors: int = 1
    gain: float = 4.0  # on the logits of α and β, so that they can get near their limits

    def __post_init__(self) -> None:
        self.require_positive("factors")
        super().__post_init__()

    @property
    def _sizes(self) -> list[int]:
        return [self.key_size, self.factors * self.key_size, self.factors * self.value_size]

    def _recur(self, x: Array, q: Array, k: Array, v: Array, **given: Any) -> tuple[Array, Array]:
        n, H = self.factors, self.heads
        rates = widened(linear(x, (n + 1) * H, "rates", bias=True)).reshape(*x.shape[:2], n + 1, H)
        k, v = (y.reshape(*q.shape[:3], n, -1).swapaxes(2, 3) for y in (k, v))
        rates *= self.gain
        beta, g = self.beta_max * nn.sigmoid(rates[:, :, :n]), nn.log_sigmoid(SLOW + rates[:, :, n])
        return delta_product(unit(q), unit(k), v, beta, log_decay=g, **given)


class KDA(_Gated):
    """Gated DeltaNet with β below 1, and an α for each key channel (arXiv:2510.26692)."""

    def _recur(self, x: Array, q: Array, k: Array, v: Array, **given: Any) -> tuple[Array, Array]:
        beta = nn.sigmoid(widened(linear(x, self.heads, "rates", bias=True)))
        g = nn.log_sigmoid(SLOW + self._channel_logits(x))
        return delta_rule(unit(q), unit(k), v, beta, log_decay=g, **given)


class GLA(_Gated):
    """S ← diag(α) S + k vᵀ, with the paper's temperature of 16 on α (arXiv:2312.06635)."""

    def _recur(self, x: Array, q: Array, k: Array, v: Array, **given: Any) -> tuple[Array, Array]:
        g = nn.log_sigmoid(self._channel_logits(x)) / 16
        return linear_attention(q, k, v, log_decay=g, **given)
