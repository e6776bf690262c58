"""Keeps an infinity or NaN inside its own document.

A chunk's products part documents by multiplying by zero, which a NaN survives. So a call that meets
one is done again token by token. Any other pays only for the check.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_batching import custom_vmap

from ssm_hybrid.scan.adjoint import vjp_of_inexact, with_backward

Function = Callable[[Any], Any]


def isolated(fast: Function, careful: Function) -> Function:
    """`fast`, but `careful` wherever that gives results or gradients that are not finite."""

    def forward(inputs: Any) -> Any:
        results, pullback = vjp_of_inexact(fast, inputs)
        return _unless_finite(results, lambda: careful(inputs)), pullback

    def backward(inputs: Any, pullback: Function, cotangents: Any) -> Any:
        return _unless_finite(
            pullback(cotangents), lambda: vjp_of_inexact(careful, inputs)[1](cotangents)
        )

    return with_backward(forward, backward)


def _unless_finite(tree: Any, again: Callable[[], Any]) -> Any:
    flags = (~jnp.isfinite(lax.stop_gradient(x)).all() for x in jax.tree.leaves(tree))
    return lax.cond(_anywhere(functools.reduce(jnp.logical_or, flags)), again, lambda: tree)


@custom_vmap
def _anywhere(flag: jax.Array) -> jax.Array:
    """One answer for all the lanes of a `vmap`, which would otherwise take both branches."""
    return flag


@_anywhere.def_vmap
def _in_any_lane(_: int, __: Any, flags: jax.Array) -> tuple[jax.Array, bool]:
    return _anywhere(flags.any()), False
