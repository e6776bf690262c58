"""What happens between chunks: a sequential sweep, or an associative scan of their affine maps."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from ssm_hybrid.scan.affine import associative_states
from ssm_hybrid.scan.algebra import Algebra
from ssm_hybrid.scan.chunk import advance
from ssm_hybrid.scan.decay import log_decay_of
from ssm_hybrid.scan.plan import Method, Plan, attention_plan
from ssm_hybrid.scan.tiles import Tokens, tiled_scan


@dataclasses.dataclass(frozen=True)
class Chunked:
    """The recurrence behind `linear_attention`, `delta_rule` and `delta_product`."""

    scale: float
    method: Method | None
    chunk_size: int | None
    algebra: Algebra

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        tokens = dict(arrays)
        if arrays["k"].ndim == 4:
            tokens |= {
                name: arrays[name][:, :, None] for name in ("k", "v", "beta") if name in arrays
            }
        if "log_decay" in arrays and arrays["log_decay"].ndim == 3:
            tokens["log_decay"] = arrays["log_decay"][..., None]
        v = tokens["v"]
        dtype = jnp.promote_types(v.dtype, jnp.float32)
        empty = jnp.zeros_like(v, dtype, (len(v), v.shape[3], tokens["k"].shape[-1], v.shape[-1]))
        return tokens.pop("initial_state", empty).astype(dtype), tokens

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        length, factors = tokens["k"].shape[1:3]
        per_channel = "log_decay" in tokens and tokens["log_decay"].shape[-1] > 1
        plan = attention_plan(
            state.shape, length, factors, per_channel, self.method, self.chunk_size
        )
        if plan.method == "associative" and plan.chunk < length:
            return jax.checkpoint(functools.partial(self._all_chunks_at_once, plan))(state, tokens)
        step = functools.partial(advance, scale=self.scale, algebra=self.algebra)
        return tiled_scan(step, state, tokens, plan.rows, plan.chunk)[::-1]

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """The gain is [B, H, K, K], or for linear attention just its diagonal, [B, H, 1 or K, 1]."""
        zero = jnp.zeros_like(state)
        if "beta" not in tokens:
            log_decay = log_decay_of(tokens, state.dtype)
            total = zero[:, :, :1, 0] if log_decay is None else log_decay.sum(1)
            return jnp.exp(total)[..., None], self.run(zero, tokens)[1]
        # Columns of the state evolve apart, so K more that start as I and get no values end as
        # the gain. This shares the work on keys between gain and offset.
        size = state.shape[2]
        identity = jnp.eye(size, dtype=state.dtype) + zero[..., :1]
        v = jnp.pad(tokens["v"], [(0, 0)] * 4 + [(size, 0)])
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
        ends = associative_states(self.apply, gains, offsets, state)
        starts = jnp.concatenate([state[:, None], ends[:, :-1]], axis=1)
        outputs, _ = jax.vmap(one.run, 1, 1)(starts, chunks)
        return outputs.reshape(batch, -1, *outputs.shape[3:])[:, :length], ends[:, -1]
