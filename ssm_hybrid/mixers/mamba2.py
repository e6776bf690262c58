"""Mamba-2 (Dao and Gu, arXiv:2405.21060)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections, widened
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import linear_attention


class Mamba2(Mixer):
    """S ← exp(−Δ·A) S + Δ B uᵀ in each head, read as SᵀC + D·u. The heads share B and C."""

    heads: int = 2
    state_size: int = 32
    head_size: int = 32

    def __post_init__(self) -> None:
        self.require_positive("heads", "state_size", "head_size")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        H, N, P = self.heads, self.state_size, self.head_size
        return {"matrix": jnp.zeros((batch, H, N, P)), "tail": empty_tail(batch, H * P + 2 * N)}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state, H, N, P = state or {}, self.heads, self.state_size, self.head_size
        gate, inputs, step = projections(x, (H * P,), (H * P + 2 * N,), (H,))
        inputs, tail = ShortConvolution(name="convolution")(inputs, state.get("tail"), **packing)
        B, C, u = jnp.split(inputs[:, :, None], [N, 2 * N], axis=3)
        u = u.reshape(*step.shape, P)
        # Evenly over the range from which the paper draws, so that even two heads have a slow one.
        first_steps = np.log(np.expm1(np.geomspace(1e-3, 1e-1, H)))
        step = nn.softplus(widened(step) + self.param("bias", lambda _: jnp.float32(first_steps)))
        rate = jnp.exp(self.param("log_rate", nn.initializers.zeros, (H,)))
        read, matrix = linear_attention(
            C,
            B,
            (step[..., None] * u).astype(u.dtype),
            log_decay=-rate * step,
            scale=1.0,
            initial_state=state.get("matrix"),
            **packing,
        )
        read += self.param("skip", nn.initializers.ones, (H,))[:, None].astype(u.dtype) * u
        y = nn.RMSNorm(1e-5, x.dtype, name="norm")(read.reshape(gate.shape) * nn.silu(gate))
        return linear(y, x.shape[-1], "output"), {"matrix": matrix, "tail": tail}
