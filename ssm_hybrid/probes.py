"""What a linear readout can tell from a layer's features."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

STEPS, RATE, TRAINING_SHARE = 60, 3e-3, 0.8


@functools.partial(jax.jit, static_argnames="classes")
def linear_probe(key: Array, features: Array, labels: Array, classes: int) -> Array:
    """The held-out accuracy of softmax regression on `features` [rows, width], unstandardised.

    It starts from zero and takes 60 full-batch Adam steps on a random 80% of the rows.
    """
    fitted, held = jnp.split(
        jax.random.permutation(key, len(labels)), [int(TRAINING_SHARE * len(labels))]
    )
    features = jnp.pad(features, [(0, 0), (0, 1)], constant_values=1)  # for the bias
    x, targets, optimizer = (
        features[fitted],
        jax.nn.one_hot(labels[fitted], classes),
        optax.adam(RATE),
    )

    def step(_: Array, carry: Any) -> Any:
        weights, state = carry
        grads = jax.grad(lambda w: optax.softmax_cross_entropy(x @ w, targets).mean())(weights)
        updates, state = optimizer.update(grads, state)
        return weights + updates, state

    zero = jnp.zeros((features.shape[1], classes))
    weights, _ = lax.fori_loop(0, STEPS, step, (zero, optimizer.init(zero)))
    return jnp.mean((features[held] @ weights).argmax(axis=1) == labels[held])
