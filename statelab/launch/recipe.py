"""How a model is optimised."""

import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from statelab.launch.errors import InputError, require_known

MAX_STEPS = 10**9


@struct.dataclass
class Recipe:
    """Recipes that share an optimiser and a batch size share one compilation."""

    optimizer: str = struct.field(pytree_node=False, default="adam")
    batch: int = struct.field(pytree_node=False, default=32)
    steps: int = 1000
    lr: float = 1e-3
    warmup: int = 0  # steps over which the rate rises linearly
    decay: float = 0.0  # the last share of the steps, over which it falls linearly to zero
    weight_decay: float = 0.0
    b2: float = 0.999
    clip: float = 1.0  # of each seed's global gradient norm

    def validate(self) -> None:
        require_known("optimizer", self.optimizer, ("adam", "muon"))
        for name, holds, wanted in [
            ("batch", 1 <= self.batch < 2**31, "between 1 and 2^31 - 1"),
            ("steps", 1 <= self.steps <= MAX_STEPS, f"between 1 and {MAX_STEPS}"),
            ("lr", self.lr > 0, "positive"),
            ("warmup", 0 <= self.warmup <= MAX_STEPS, f"between 0 and {MAX_STEPS}"),
            ("decay", 0 <= self.decay <= 1, "between 0 and 1"),
            ("weight_decay", self.weight_decay >= 0, "zero or more"),
            ("b2", 0 <= self.b2 < 1, "at least 0 and below 1"),
            ("clip", self.clip > 0, "positive"),
        ]:
            if not holds:
                raise InputError(f"train.{name} must be {wanted}, not {getattr(self, name)}")

    def rate(self, step: Array | int) -> Array:
        rising = (step + 1) / jnp.maximum(self.warmup, 1)
        falling = (self.steps - step) / jnp.maximum(self.decay * self.steps, 1)
        return self.lr * jnp.minimum(1, jnp.minimum(rising, falling))

    def transformation(self, step: Array | int) -> optax.GradientTransformation:
        rate = self.rate(step)
        if self.optimizer == "muon":
            # Matrices get Muon, scaled so that Adam's rates carry over; the rest get Adam.
            update = optax.contrib.muon(
                rate, weight_decay=self.weight_decay, adam_b2=self.b2, consistent_rms=0.2
            )
        else:
            update = optax.adamw(rate, b2=self.b2, weight_decay=self.weight_decay)
        return optax.chain(optax.clip_by_global_norm(self.clip), update)
