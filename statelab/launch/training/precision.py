"""The precision of float32 products. Left to JAX, a TPU rounds operands to 8 bits, a GPU to 11."""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax

SETTING = "train.precision"
EXACT = "highest"
PRECISIONS = (EXACT, "high", "default", "float32", "tensorfloat32", "bfloat16")  # JAX's names


def exact(model: nn.Module) -> nn.Module:
    """An equal model whose `apply` is exact, unless its caller has chosen a precision."""
    copy = model.clone()
    object.__setattr__(copy, "apply", functools.partial(_exactly, model.apply))  # it is frozen
    return copy


def _exactly(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    chosen = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
    with jax.default_matmul_precision(chosen or EXACT):
        return function(*args, **kwargs)
