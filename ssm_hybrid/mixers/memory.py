"""A matrix memory under any write rule of `ssm_hybrid.memory`."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.special import logit

from ssm_hybrid.layers import ShortConvolution, empty_tail, linear, projections, unit, widened
from ssm_hybrid.memory import Delta, Gated, MatrixMemory, Rule
from ssm_hybrid.memory.rules import SHARES
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.mixers.packing import flags_of


class Memory(Mixer):
    """Each token offers `rule` a pair, then reads Mq through a gate.

    Every coefficient of the rule is a learned function of the token, centred on its given value:
    `forget` and `momentum` stay within [0, 1], and the rest between 0 and twice that value. The
    default gate is smooth, and its forgetting above 0, so that both have a gradient.
    """

    heads: int = 2
    key_size: int = 16
    value_size: int = 16
    rule: Rule = Gated(Delta(forget=0.01), sharpness=2.0)

    def __post_init__(self) -> None:
        self.require_positive("heads", "key_size", "value_size")
        jax.eval_shape(lambda: self.empty(1, 1, 1))  # checks the rule against the sizes
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        head = MatrixMemory(self.rule).empty(self.key_size, self.value_size)
        heads = jax.tree.map(lambda x: jnp.broadcast_to(x, (batch, self.heads, *x.shape)), head)
        return heads | {"tail": empty_tail(batch, width)}

    @nn.compact
    def __call__(
        self, x: Array, state: State | None = None, **packing: Array
    ) -> tuple[Array, State]:
        batch, length, width = x.shape
        heads = dict(state or self.empty(batch, width, length))
        x, tail = ShortConvolution(name="convolution")(x, heads.pop("tail"), **packing)
        centres, layout = jax.tree.flatten_with_path(self.rule)
        H, K, V = self.heads, self.key_size, self.value_size
        q, k, v, gate, shifts = projections(x, (H, K), (H, K), (H, V), (H * V,), (len(centres), H))
        shifts += self.param("bias", nn.initializers.zeros, (len(centres) * H,)).reshape(-1, H)
        coefficients = [
            nn.sigmoid(logit(float(centre)) + shift)
            if path[-1].name in SHARES
            else 2 * centre * nn.sigmoid(shift)
            for (path, centre), shift in zip(centres, jnp.unstack(shifts, axis=2), strict=True)
        ]

        memory = jax.vmap(jax.vmap(_write_and_read))  # over rows and heads
        empty = {name: y for name, y in self.empty(batch, width, 1).items() if name in heads}

        def step(heads: State, token: tuple) -> tuple[State, Array]:
            flags, *inputs = token
            return flags.around(lambda heads: memory(heads, *inputs), heads, empty)

        rule = jax.tree.unflatten(layout, coefficients)
        tokens = flags_of(**packing), rule, unit(widened(k)), widened(v), unit(widened(q))
        heads, read = jax.lax.scan(step, heads, jax.tree.map(lambda y: y.swapaxes(0, 1), tokens))
        gated = read.swapaxes(0, 1).reshape(gate.shape).astype(x.dtype) * nn.silu(gate)
        return linear(gated, width, "output"), heads | {"tail": tail}


def _write_and_read(state: State, rule: Rule, k: Array, v: Array, q: Array) -> tuple[State, Array]:
    memory = MatrixMemory(rule)
    state, _ = memory.write(state, k, v)
    return state, memory.read(state, q)
