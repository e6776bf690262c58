"""A large vocabulary's loss, whose logits are made a few positions at a time and not kept."""

from typing import Any

import jax
import jax.numpy as jnp
from einops import rearrange
from jax import Array, lax

from statelab.tasks.tokens import cross_entropy

PARTS = 8


@jax.custom_vjp
def head_loss(hidden: Array, head: Array, labels: Array) -> Array:
    """The mean cross-entropy of `hidden @ head`, [B, T, vocabulary]."""
    return lax.map(lambda part: _total(head, *part), _parts(hidden, labels)).sum() / labels.size


def _parts(hidden: Array, labels: Array) -> tuple[Array, Array]:
    """Labels of −1 fill the last part."""

    def cut(x: Array, fill: int) -> Array:
        padding = [(0, 0), (0, -x.shape[1] % PARTS), *[(0, 0)] * (x.ndim - 2)]
        return rearrange(
            jnp.pad(x, padding, constant_values=fill), "b (n t) ... -> n b t ...", n=PARTS
        )

    return cut(hidden, 0), cut(labels, -1)


def _total(head: Array, hidden: Array, labels: Array) -> Array:
    logits = (hidden @ head).astype(jnp.promote_types(head.dtype, jnp.float32))
    return cross_entropy(logits, labels).sum(where=labels >= 0)


def _forward(hidden: Array, head: Array, labels: Array) -> tuple[Array, tuple[Array, Array]]:
    """Takes the gradients at once, since to recompute the logits would cost a fourth product."""

    def add(to_head: Array, part: tuple) -> tuple[Array, Any]:
        total, grads = jax.value_and_grad(_total, (0, 1))(head, *part)
        return to_head + grads[0], (total, grads[1])

    parts: Any = _parts(hidden, labels)
    to_head, (totals, to_hidden) = lax.scan(add, jnp.zeros_like(head), parts)
    to_hidden = rearrange(to_hidden, "n b t d -> b (n t) d")[:, : labels.shape[1]]
    return totals.sum() / labels.size, (to_hidden, to_head)


def _backward(grads: tuple[Array, Array], scale: Array) -> tuple:
    tokens = grads[0].shape[0] * grads[0].shape[1]
    return *((x * (scale / tokens)).astype(x.dtype) for x in grads), None


head_loss.defvjp(_forward, _backward)
