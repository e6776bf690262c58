import flax.linen as nn
import jax.numpy as jnp

from ssm_hybrid.mixers import Mixer
from ssm_hybrid.scan import linear_scan


class Signed(Mixer):
    """A diagonal recurrence whose gains may be negative."""

    def empty(self, batch, width, length):
        return {"vector": jnp.zeros((batch, width))}

    @nn.compact
    def __call__(self, x, state=None, **packing):
        a, b = jnp.split(nn.Dense(2 * x.shape[-1])(x), 2, axis=-1)
        h, last = linear_scan(jnp.tanh(a), b, initial_state=state and state["vector"], **packing)
        return h, {"vector": last}


MIXERS = {"signed": Signed()}
