"""A diagonal state-space model."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import linear_scan


class Diagonal(Mixer):
    """h ← a·h + (1 − a)·u in each of `size` channels, with a in (0, 1), read through a gate."""

    size: int = 256

    def __post_init__(self) -> None:
        self.require_positive("size")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        return {"vector": jnp.zeros((batch, self.size)), "tail": empty_tail(batch, width)}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state, width = state or {}, x.shape[-1]
        x, tail = ShortConvolution(name="convolution")(x, state.get("tail"), **packing)
        u, decay, gate = projections(x, *[(self.size,)] * 3)
        a = nn.sigmoid(decay + self.param("bias", nn.initializers.constant(2.0), (self.size,)))
        h, vector = linear_scan(a, (1 - a) * u, initial_state=state.get("vector"), **packing)
        return linear(h.astype(x.dtype) * nn.silu(gate), width, "output"), {
            "vector": vector,
            "tail": tail,
        }
