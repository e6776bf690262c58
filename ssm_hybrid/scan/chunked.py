"""The recurrences whose state is a matrix: which plan takes them through their chunks."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from ssm_hybrid.scan.algebra import Algebra
from ssm_hybrid.scan.at_once import ManyChunks
from ssm_hybrid.scan.chunk import ChunkStep
from ssm_hybrid.scan.heads import factors_in, split_heads, state_dtype
from ssm_hybrid.scan.isolation import isolated
from ssm_hybrid.scan.plan import Method, Plan, attention_plan, stateless_plan
from ssm_hybrid.scan.tiles import Step, Tokens, tiled_scan, zeros_beside
from ssm_hybrid.scan.tiny import TinyStep


@dataclasses.dataclass(frozen=True)
class Chunked:
    """The recurrence behind `linear_attention`, `delta_rule`, `delta_product` and `dplr_rule`."""

    scale: float
    method: Method | None
    chunk_size: int | None
    algebra: Algebra
    output_dtype: Any

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens = dict(arrays)
        v, dtype = tokens["v"], state_dtype(tokens)
        empty = zeros_beside(
            tokens, dtype, (len(v), v.shape[-2], tokens["k"].shape[-1], v.shape[-1])
        )
        return tokens.pop("initial_state", empty).astype(dtype), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        length, factors = tokens["q"].shape[1], factors_in(tokens)
        by_channel = "log_decay" in tokens and tokens["log_decay"].ndim == 4
        plan = attention_plan(
            state.shape, length, factors, self.method, self.chunk_size, by_channel
        )
        return self._follow(plan, state, tokens)

    def run_from_zero(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """A short sequence is one chunk that reads no state, and seldom needs to write one."""
        outputs, last = self.run(state, tokens)
        length = tokens["q"].shape[1]
        plan = stateless_plan(state.shape, length, factors_in(tokens))
        if plan and self.method is None and self.chunk_size is None and "reset" not in tokens:
            # XLA keeps the run above only if the caller uses the final state.
            nothing = zeros_beside(tokens, state.dtype, (*state.shape[:2], 0, state.shape[3]))
            outputs, _ = self._follow(plan, nothing, tokens)
        return outputs, last

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """The gain is [B, H, K, K], or for linear attention just its diagonal, [B, H, K, 1]."""
        zero = jnp.zeros_like(state)
        if "beta" not in tokens and "a" not in tokens:
            log_decay = split_heads(tokens).log_decay
            total = zero[..., 0] + (0 if log_decay is None else log_decay.sum(2))
            return jnp.exp(total)[..., None], self.run(zero, tokens)[1]
        # Columns of the state evolve apart, so K more that start as I and get no values end as
        # the gain. This shares the work on keys between gain and offset.
        size = state.shape[2]
        identity = jnp.eye(size, dtype=state.dtype) + zero[..., :1]
        v = jnp.pad(tokens["v"], [(0, 0)] * (tokens["v"].ndim - 1) + [(size, 0)])
        both = self.run(jnp.concatenate([identity, zero], -1), tokens | {"v": v})[1]
        return both[..., :size], both[..., size:]

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        return self.algebra.apply(gain, state)

    def _follow(self, plan: Plan, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        by_chunk = ChunkStep(self.scale, self.algebra, self.output_dtype)
        by_token = TinyStep(self.scale, self.output_dtype)
        step: Step = by_token if plan.tiny else by_chunk
        if plan.pieces:
            step = ManyChunks(by_chunk, plan.pieces, plan.chunk)

        def fast(inputs: Any) -> tuple[jax.Array, jax.Array]:
            return tiled_scan(step, inputs[0], inputs[1], plan.rows, plan.span)

        def careful(inputs: Any) -> tuple[jax.Array, jax.Array]:
            span = math.isqrt(tokens["q"].shape[1])
            return tiled_scan(by_token, inputs[0], inputs[1], plan.rows, span)

        run = isolated(fast, careful) if "reset" in tokens and not plan.tiny else fast
        return run((state, tokens))[::-1]
