"""RWKV-7's time mixing (Peng et al., arXiv:2503.14456)."""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from ssm_hybrid.layers import linear, unit, widened
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import causal_conv, dplr_rule

RANK = 8


class RWKV7(Mixer):
    """S ← (diag(w) − (a⊙κ) κᵀ) S + k vᵀ, where each input is a blend of this token and the last.

    A layer sees no other, so it lacks the paper's residual from the first layer's values.
    """

    heads: int = 2
    head_size: int = 32

    def __post_init__(self) -> None:
        self.require_positive("heads", "head_size")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        matrix = jnp.zeros((batch, self.heads, self.head_size, self.head_size))
        return {"matrix": matrix, "tail": jnp.zeros((batch, 1, width))}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state, width, size = state or {}, x.shape[-1], self.heads * self.head_size
        shift = jnp.stack([jnp.ones(width), jnp.zeros(width)])
        last, tail = causal_conv(x, shift, initial_state=state.get("tail"), **packing)

        def vector(name: str, start: Any, size: int = size) -> Array:
            return self.param(name, lambda _: jnp.full(size, start, jnp.float32)).astype(x.dtype)

        def blended(name: str, features: int) -> Array:
            share = vector(f"{name}_shift", np.linspace(1, 0, width), width)
            return linear(x + share * (last - x), features, name)

        def by_head(y: Array) -> Array:
            return y.reshape(*x.shape[:2], self.heads, self.head_size)

        r, k, v = (blended(name, size) for name in "rkv")
        w = linear(jnp.tanh(blended("w", RANK)), size, "decay")
        w += vector("decay_bias", np.tile(np.linspace(-6.5, -1.5, self.head_size), self.heads))
        a = nn.sigmoid(linear(blended("a", RANK), size, "rate", bias=True))
        kappa = unit(by_head(k * vector("removal", 0.85)))
        k *= 1 + (a - 1) * vector("replacement", 1.0)
        read, matrix = dplr_rule(
            by_head(r),
            by_head(k),
            by_head(v),
            -kappa,
            by_head(a) * kappa,
            log_decay=by_head(-np.exp(-0.5) * nn.sigmoid(widened(w))),
            scale=1.0,
            initial_state=state.get("matrix"),
            **packing,
        )
        read = nn.LayerNorm(64e-5, x.dtype, feature_axes=(-2, -1), name="norm")(read)
        read += by_head(r * k * vector("bonus", 0.0)).sum(-1, keepdims=True) * by_head(v)
        gate = linear(nn.sigmoid(blended("g", 2 * RANK)), size, "gate")
        y = linear(read.reshape(gate.shape) * gate, width, "output")
        return y, {"matrix": matrix, "tail": tail}
