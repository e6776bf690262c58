"""What happens between chunks: a sequential sweep, or an associative scan of their affine maps."""

import dataclasses

import jax
import jax.numpy as jnp

from ssm_hybrid.scan.algebra import Algebra
from ssm_hybrid.scan.chunk import ChunkStep
from ssm_hybrid.scan.heads import factors_in, split_heads, state_dtype
from ssm_hybrid.scan.plan import Method, Plan, attention_plan, stateless_plan
from ssm_hybrid.scan.states import associative_states
from ssm_hybrid.scan.tiles import Tokens, tiled_scan, zeros_beside
from ssm_hybrid.scan.tiny import TinyStep


@dataclasses.dataclass(frozen=True)
class Chunked:
    """The recurrence behind `linear_attention`, `delta_rule` and `delta_product`."""

    scale: float
    method: Method | None
    chunk_size: int | None
    algebra: Algebra

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens = dict(arrays)
        v, dtype = tokens["v"], state_dtype(tokens)
        empty = zeros_beside(
            tokens, dtype, (len(v), v.shape[-2], tokens["k"].shape[-1], v.shape[-1])
        )
        return tokens.pop("initial_state", empty).astype(dtype), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        length, factors = tokens["q"].shape[1], factors_in(tokens)
        plan = attention_plan(state.shape, length, factors, self.method, self.chunk_size)
        if plan.method == "associative" and plan.chunk < length:
            return self._all_chunks_at_once(plan, state, tokens)
        step = TinyStep(self.scale) if plan.tiny else ChunkStep(self.scale, self.algebra)
        return tiled_scan(step, state, tokens, plan.rows, plan.chunk)[::-1]

    def run_from_zero(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """A short sequence is one chunk that reads no state, and seldom needs to write one."""
        outputs, last = self.run(state, tokens)
        length = tokens["q"].shape[1]
        plan = stateless_plan(state.shape, length, factors_in(tokens))
        if plan is not None and self.method is None and self.chunk_size is None:
            # XLA keeps the run above only if the caller uses the final state.
            step = ChunkStep(self.scale, self.algebra)
            nothing = zeros_beside(tokens, state.dtype, (*state.shape[:2], 0, state.shape[3]))
            _, outputs = tiled_scan(step, nothing, tokens, plan.rows, length)
        return outputs, last

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """The gain is [B, H, K, K], or for linear attention just its diagonal, [B, H, K, 1]."""
        zero = jnp.zeros_like(state)
        if "beta" not in tokens:
            log_decay = split_heads(tokens, self.scale).log_decay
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
        return gain * state if gain.shape[-1] == 1 else self.algebra.dot(gain, state)

    def _all_chunks_at_once(
        self, plan: Plan, state: jax.Array, tokens: Tokens
    ) -> tuple[jax.Array, jax.Array]:
        batch, length = tokens["q"].shape[:2]
        padding = -length % plan.chunk
        if padding and "mask" not in tokens:
            tokens = tokens | {"mask": jnp.ones_like(tokens["q"], bool, (batch, length))}

        def cut(x: jax.Array) -> jax.Array:
            x = jnp.pad(x, [(0, 0), (0, padding)] + [(0, 0)] * (x.ndim - 2))
            return x.reshape(batch, -1, plan.chunk, *x.shape[2:])

        chunks = jax.tree.map(cut, tokens)
        one = dataclasses.replace(self, method="associative", chunk_size=plan.chunk)
        gains, offsets = jax.vmap(one.summarise, (None, 1), 1)(state, chunks)
        ends, last = associative_states(self.apply, gains, offsets, state)
        starts = jnp.concatenate([state[:, None], ends[:, :-1]], axis=1)
        outputs, _ = jax.vmap(one.run, 1, 1)(starts, chunks)
        return outputs.reshape(batch, -1, *outputs.shape[3:])[:, :length], last
