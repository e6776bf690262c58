"""An LSTM: the nonlinear recurrence that no scan can parallelise."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import linear, uniform
from ssm_hybrid.mixers.base import Mixer, State


class LSTM(Mixer):
    """Flax's cell, which has one bias vector where PyTorch's has two that are only ever added."""

    size: int = 256

    def __post_init__(self) -> None:
        self.require_positive("size")
        super().__post_init__()

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        return {name: jnp.zeros((batch, self.size)) for name in ("cell", "hidden")}

    @nn.compact
    def __call__(self, x: Array, state: State | None = None) -> tuple[Array, State]:
        state, start = state or self.empty(len(x), x.shape[-1], 0), uniform(self.size)
        step = nn.OptimizedLSTMCell(
            self.size, kernel_init=start, recurrent_kernel_init=start, bias_init=start, name="cell"
        )
        (cell, hidden), y = nn.RNN(step, return_carry=True)(
            x, initial_carry=(state["cell"], state["hidden"])
        )
        return linear(y, x.shape[-1], "output"), {"cell": cell, "hidden": hidden}
