"""DeltaNet, Gated DeltaNet and DeltaProduct."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections, uniform, unit
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import delta_product


class Delta(Mixer):
    """Each token makes `factors` updates S ← S + β k (v − Sᵀk)ᵀ, then reads Sᵀq through a gate.

    With `beta_max=2` an update can reflect the state, which tracking permutations needs. With
    `gated`, each token first shrinks the state by a learned factor.
    """

    heads: int = 2
    key_size: int = 32
    value_size: int = 32
    beta_max: float = 2.0
    factors: int = 1
    gated: bool = False
    beta_gain: float = 1.0  # on β's logit: over 1, it gets nearer 0 and `beta_max` in training

    def __post_init__(self) -> None:
        self.require_positive("heads", "key_size", "value_size", "factors")
        if not 0 < self.beta_max <= 2:
            raise ValueError(f"beta_max must lie in (0, 2] for stability, not {self.beta_max}")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        matrix = jnp.zeros((batch, self.heads, self.key_size, self.value_size))
        return {"matrix": matrix, "tail": empty_tail(batch, width)}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state = state or {}
        x, tail = ShortConvolution(name="convolution")(x, state.get("tail"), **packing)
        H, K, V, n = self.heads, self.key_size, self.value_size, self.factors
        shapes = (H, K), (n * H, K), (n, H, V), (H * V,), (n + self.gated, H)
        q, k, v, gate, rates = projections(x, *shapes)
        rates += self.param("bias", uniform(x.shape[-1]), ((n + self.gated) * H,)).reshape(-1, H)
        read, matrix = delta_product(
            unit(q),
            unit(k).reshape(*v.shape[:-1], K),
            v,
            self.beta_max * nn.sigmoid(self.beta_gain * rates[:, :, :n]),
            # The offset starts the state with a life of about 150 tokens.
            log_decay=nn.log_sigmoid(5 + rates[:, :, n]) if self.gated else None,
            scale=1.0,
            initial_state=state.get("matrix"),
            **packing,
        )
        gated = read.reshape(gate.shape) * nn.silu(gate)
        return linear(gated, x.shape[-1], "output"), {"matrix": matrix, "tail": tail}
