"""What the tasks over tokens share."""

import jax
import jax.numpy as jnp
from jax import Array, lax

PAD, SEP, QUERY = range(3)
VALUES = 256  # so a binding carries 8 bits


def distinct(key: Array, count: int, among: int, shape: tuple[int, ...] = ()) -> Array:
    """`count` different numbers below `among`, in random order, without a full sort."""
    return lax.top_k(jax.random.uniform(key, (*shape, among)), count)[1]


def cross_entropy(logits: Array, labels: Array, smoothing: Array | float = 0.0) -> Array:
    """In nats, against targets that spread the share `smoothing` evenly over all the classes."""
    classes = logits.shape[-1]
    # Comparing instead of indexing keeps a slow scatter out of the gradient.
    targets = (1 - smoothing) * (labels[..., None] == jnp.arange(classes)) + smoothing / classes
    return jax.nn.logsumexp(logits, axis=-1) - jnp.sum(targets * logits, axis=-1)


def next_token_loss(logits: Array, tokens: Array) -> Array:
    """The mean over each example's predictions, leaving out those made at or of padding."""
    counted = (tokens[:, :-1] != PAD) & (tokens[:, 1:] != PAD)
    return cross_entropy(logits[:, :-1], tokens[:, 1:]).mean(axis=1, where=counted).mean()


def correct(logits: Array, labels: Array) -> Array:
    """Whether the top logit is the label's. A diverged model, whose logits are NaN, is wrong."""
    return (logits.argmax(axis=-1) == labels) & ~jnp.isnan(logits.sum(axis=-1))
