"""What differs on a pod, imitated on a CPU. Both reach into private parts of JAX 0.10."""

from typing import Any

import jax
import numpy as np
from jax import lax
from jax._src.distributed import global_state
from jax._src.interpreters import mlir
from jax._src.lax import lax as lax_rules
from jax._src.lib.mlir.dialects import hlo

MANTISSA_BITS = {"tpu": 7, "gpu": 10}  # of bfloat16 and TF32


def round_products(like: str) -> None:
    """Round the operands of each float32 product that asks for no precision."""

    def lower(context: Any, *operands: Any, precision: Any, **rest: Any) -> Any:
        unasked = precision in (None, (lax.Precision.DEFAULT,) * 2)
        if unasked and all(x.dtype == np.float32 for x in context.avals_in):
            bits = mlir.i32_attr(8), mlir.i32_attr(MANTISSA_BITS[like])
            operands = tuple(hlo.reduce_precision(x, *bits) for x in operands)
        rule = lax_rules._dot_general_lower
        return rule(context, *operands, precision=precision, platform="cpu", **rest)

    mlir.register_lowering(lax.dot_general_p, lower, platform="cpu")


def reverse_process_ids() -> None:
    """On a TPU slice, `jax.process_index()` is not the id that a process joined with."""
    join = jax.distributed.initialize

    def join_reversed(*args: Any, **kwargs: Any) -> None:
        join(*args, **kwargs)
        joined_as = global_state.process_id
        global_state.process_id = global_state.num_processes - 1 - joined_as
        jax.devices()
        global_state.process_id = joined_as

    jax.distributed.initialize = join_reversed
