"""An LSTM: the nonlinear recurrence that no scan can parallelise."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from ssm_hybrid.layers import linear, uniform
from ssm_hybrid.mixers.base import Mixer, State
from ssm_hybrid.mixers.packing import Flags, flags_of
from ssm_hybrid.scan.masks import blank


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
    def __call__(
        self, x: Array, state: State | None = None, **packing: Array
    ) -> tuple[Array, State]:
        state, start = state or self.empty(len(x), x.shape[-1], 0), uniform(self.size)
        starts = dict.fromkeys(["kernel_init", "recurrent_kernel_init", "bias_init"], start)
        cell = nn.OptimizedLSTMCell(self.size, dtype=x.dtype, name="cell", **starts)  # type: ignore[arg-type]

        def step(cell: nn.Module, state: State, x: Array, flags: Flags) -> tuple[State, Array]:
            def update(state: State) -> tuple[State, Array]:
                (memory, hidden), y = cell((state["cell"], state["hidden"]), x)
                return {"cell": memory, "hidden": hidden}, y.astype(x.dtype)

            return flags.around(update, state, jax.tree.map(jnp.zeros_like, state))

        over_time = nn.scan(step, {}, "params", split_rngs={"params": False}, in_axes=1, out_axes=1)
        state, y = over_time(cell, state, blank(x, packing.get("mask")), flags_of(**packing))
        return linear(y, x.shape[-1], "output"), state
