"""How a model is optimised."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import struct
from jax import Array

from statelab.launch.errors import InputError, require_known
from statelab.launch.settings import Setting
from statelab.launch.training.soap import scale_by_soap

MAX_STEPS = 10**9


@struct.dataclass
class Recipe:
    """An optimiser and its schedule. Those of one optimiser and batch size share a compilation.

    Args:
        optimizer: "adam", "muon" or "soap"; or a function from the rate to an optax
            transformation, such as `optax.lion`; or a transformation, which has its own rate.
        batch: examples in a step, for each seed.
        steps: of training.
        lr: the highest learning rate.
        warmup: steps over which the rate rises linearly.
        decay: the last share of the steps, over which it falls to zero.
        weight_decay: decoupled, as in AdamW.
        b2: the decay of the squared gradients' average.
        clip: the limit on each seed's global gradient norm.
        decay_power: 1 falls linearly; more spends longer at the smallest rates.

    >>> float(Recipe(steps=100, lr=1.0, decay=0.5).rate(75))
    0.5
    """

    optimizer: Any = struct.field(pytree_node=False, default="adam")
    batch: int = struct.field(pytree_node=False, default=32)
    steps: int = 1000
    lr: float = 1e-3
    warmup: int = 0
    decay: float = 0.0
    weight_decay: float = 0.0
    b2: float = 0.999
    clip: float = 1.0
    decay_power: float = 1.0

    decays = True  # whether the schedule uses `decay`

    @property
    def sets_rate(self) -> bool:
        return not isinstance(self.optimizer, optax.GradientTransformation)

    def validate(self) -> None:
        if isinstance(self.optimizer, str) or (self.sets_rate and not callable(self.optimizer)):
            require_known("optimizer", str(self.optimizer), ("adam", "muon", "soap"))
        else:
            self._require_used()
        for name, holds, wanted in [
            ("batch", 1 <= self.batch < 2**31, "between 1 and 2^31 - 1"),
            ("steps", 1 <= self.steps <= MAX_STEPS, f"between 1 and {MAX_STEPS}"),
            ("lr", self.lr > 0, "positive"),
            ("warmup", 0 <= self.warmup <= MAX_STEPS, f"between 0 and {MAX_STEPS}"),
            ("decay", 0 <= self.decay <= 1, "between 0 and 1"),
            ("decay_power", self.decay_power > 0, "positive"),
            ("decay", self.decays or not self.decay, "0 unless the schedule is linear"),
            ("weight_decay", self.weight_decay >= 0, "zero or more"),
            ("b2", 0 <= self.b2 < 1, "at least 0 and below 1"),
            ("clip", self.clip > 0, "positive"),
        ]:
            if not holds:
                raise InputError(f"train.{name} must be {wanted}, not {getattr(self, name)}")

    def _require_used(self) -> None:
        scheduled = [] if self.sets_rate else ["lr", "warmup", "decay", "decay_power"]
        remedies = dict.fromkeys(scheduled, "pass a function of the rate, such as optax.lion")
        remedies |= dict.fromkeys(["weight_decay", "b2"], "give it to optax instead")
        for name, remedy in remedies.items():
            if getattr(self, name) != getattr(Recipe, name):
                raise InputError(f"train.{name} would not reach your own optimizer; {remedy}")

    def rate(self, step: Array | int) -> Array:
        rising = (step + 1) / jnp.maximum(self.warmup, 1)
        falling = (self.steps - step) / jnp.maximum(self.decay * self.steps, 1)
        return self.lr * jnp.minimum(1, jnp.minimum(rising, falling**self.decay_power))

    def b1(self, step: Array | int) -> Array | float:
        """Adam's momentum."""
        return 0.9

    def transformation(self, step: Array | int) -> optax.GradientTransformation:
        rate, b1, b2 = self.rate(step), self.b1(step), self.b2
        if not isinstance(self.optimizer, str):
            update = self.optimizer(rate) if self.sets_rate else self.optimizer
        elif self.optimizer == "muon":
            # Matrices get Muon, scaled so that Adam's rates carry over; the rest get Adam.
            update = optax.contrib.muon(
                rate, weight_decay=self.weight_decay, adam_b1=b1, adam_b2=b2, consistent_rms=0.2
            )
        elif self.optimizer == "soap":
            update = optax.chain(
                scale_by_soap(step, b1, b2),
                optax.add_decayed_weights(self.weight_decay, _matrices),
                optax.scale(-rate),
            )
        else:
            update = optax.adamw(rate, b1, b2, weight_decay=self.weight_decay)
        return optax.chain(optax.clip_by_global_norm(self.clip), update)


@struct.dataclass
class Cosine(Recipe):
    """After the warm-up, the rate follows half a cosine down to a tenth."""

    decays = False

    def rate(self, step: Array | int) -> Array:
        rising = (step + 1) / jnp.maximum(self.warmup, 1)
        falling = _ease(1, 0.1, step - self.warmup, self.steps - self.warmup)
        return self.lr * jnp.minimum(rising, falling)


@struct.dataclass
class OneCycle(Recipe):
    """PyTorch's OneCycleLR, which peaks at the end of the warm-up."""

    decays = False

    def rate(self, step: Array | int) -> Array:
        return self.lr * self._cycle(step, 1 / 25, 1, 1 / 25e4)

    def b1(self, step: Array | int) -> Array:
        return self._cycle(step, 0.95, 0.85, 0.95)

    def _cycle(self, step: Array | int, first: float, peak: float, last: float) -> Array:
        top = self.warmup - 1
        falling = _ease(peak, last, step - top, self.steps - 1 - top)
        return jnp.where(step < top, _ease(first, peak, step, top), falling)


# For a study whose `train` section holds a recipe's fields.
SETTINGS = {
    "train.optimizer": Setting("adam, muon or soap"),
    "train.batch": Setting("Examples in a step, for each seed", 1, 2**31 - 1),
    "train.steps": Setting("Steps of training", 1, MAX_STEPS),
    "train.lr": Setting("The highest learning rate"),
    "train.warmup": Setting("Steps over which the rate rises", 0, MAX_STEPS),
    "train.decay": Setting("The last share of the steps, over which the rate falls to zero"),
    "train.decay_power": Setting(
        "1 falls linearly; more spends longer at small rates",
        needs=("train.decay over more than one step", lambda c: c.train.decay * c.train.steps > 1),
    ),
    "train.weight_decay": Setting("Decoupled weight decay"),
    "train.b2": Setting("The decay of the squared gradients' average"),
    "train.clip": Setting("The limit on each seed's gradient norm"),
}
SCHEDULES = {"linear": Recipe, "cosine": Cosine, "one_cycle": OneCycle}


def _matrices(params: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.ndim == 2, params)


def _ease(first: float, last: float, done: Array | int, total: Array | int) -> Array:
    share = jnp.clip(done / jnp.maximum(total, 1), 0, 1)
    return last + (first - last) * jnp.cos(jnp.pi / 2 * share) ** 2
