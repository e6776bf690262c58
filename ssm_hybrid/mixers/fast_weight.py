"""The constant-memory recall paper's mixers: a fast-weight matrix, and its vector ablation."""

from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import (
    ShortConvolution,
    empty_tail,
    linear,
    projections,
    token_codes,
    unit,
    widened,
)
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.scan import delta_rule, linear_scan


class FastWeight(Mixer):
    """One head of DeltaNet, with β below 1. It convolves after projecting, and normalises its read.

    A key is mixed with a fixed random code of the current token, in the share `anchor`.
    """

    size: int = 64
    anchor: float = 0.0

    needs_tokens: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.require_positive("size")
        if not 0 <= self.anchor <= 1:
            raise ValueError(f"anchor must lie in [0, 1], not {self.anchor}")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        matrix = jnp.zeros((batch, 1, self.size, self.size))
        return {"matrix": matrix, "tail": empty_tail(batch, 3 * self.size)}

    @nn.compact
    def __call__(  # type: ignore[override]
        self, x: Array, state: State | None = None, *, tokens: Array, **packing: Any
    ) -> tuple[Array, State]:
        state = state or {}
        qkv, beta = projections(x, (3 * self.size,), (1,))
        qkv, tail = ShortConvolution(bias=False, name="convolution")(
            qkv, state.get("tail"), **packing
        )
        q, k, v = jax.lax.split(qkv[:, :, None], [self.size] * 3, axis=3)
        if self.anchor:
            codes = token_codes(tokens, self.size, 0)[:, :, None].astype(k.dtype)
            k = (1 - self.anchor) * k + self.anchor * codes
        self.sow("intermediates", "query", unit(q)[:, :, 0])
        read, matrix = delta_rule(
            unit(q),
            unit(k),
            v,
            nn.sigmoid(widened(beta)),
            initial_state=state.get("matrix"),
            **packing,
        )
        return _output(read[:, :, 0], x.shape[-1]), {"matrix": matrix, "tail": tail}

    @nn.nowrap
    def read(self, state: State, query: Array) -> Array:
        return jnp.einsum("bkv,bk->bv", state["matrix"][:, 0], query)


class FastVector(Mixer):
    """s ← g⊙s + v, read as s⊙q: `FastWeight` without the outer product."""

    size: int = 64

    def __post_init__(self) -> None:
        self.require_positive("size")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        return {"vector": jnp.zeros((batch, self.size)), "tail": empty_tail(batch, 2 * self.size)}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None, **packing: Any) -> tuple[Array, State]:
        state = state or {}
        qv, gate = projections(x, (2 * self.size,), (self.size,))
        qv, tail = ShortConvolution(bias=False, name="convolution")(
            qv, state.get("tail"), **packing
        )
        q, v = jnp.split(qv, 2, axis=2)
        self.sow("intermediates", "query", q)
        s, vector = linear_scan(
            nn.sigmoid(widened(gate)), v, initial_state=state.get("vector"), **packing
        )
        return _output(s * q, x.shape[-1]), {"vector": vector, "tail": tail}

    @nn.nowrap
    def read(self, state: State, query: Array) -> Array:
        return state["vector"] * query


def _output(read: Array, width: int) -> Array:
    return linear(nn.RMSNorm(1e-5, read.dtype, name="norm")(read), width, "output")
