import flax.linen as nn
import jax.numpy as jnp
import numpy as np

GAIN = 1.0


def squash(x):
    return nn.relu(x)


class MLP(nn.Module):
    last: object = jnp.positive
    dtype: object = jnp.float32
    offsets: object = np.float32(0)

    @nn.compact
    def __call__(self, x):
        hidden = squash(nn.Dense(16, dtype=self.dtype, name="hidden")(GAIN * x + self.offsets))
        return self.last(nn.Dense(1)(hidden))

    def confidence(self, x):
        return abs(x).mean()
