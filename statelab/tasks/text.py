"""Language modelling, on windows that each host reads for its own devices."""

import dataclasses
from typing import NamedTuple

import jax
import numpy as np
from flax import struct
from jax import Array

from statelab.data.source import BYTES, Source
from statelab.tasks.base import Model
from statelab.tasks.head_loss import head_loss
from statelab.tasks.tokens import cross_entropy


class Window(NamedTuple):
    tokens: Array  # [context + 1]


@struct.dataclass
class Text:
    """Predict each next token of a window. Which window is a function of the key alone."""

    source: Source = struct.field(pytree_node=False)
    context: int = struct.field(pytree_node=False, default=256)
    split: str = struct.field(pytree_node=False, default="train")

    @property
    def vocabulary(self) -> int:
        return self.source.vocabulary

    @property
    def tokens_per_example(self) -> int:
        return self.context

    def locate(self, key: Array) -> Array:
        return jax.random.bits(key, (3,), np.uint32)

    def read(self, places: np.ndarray) -> Window:
        return Window(self.source.windows(self.split, self.context + 1, places))  # type: ignore[arg-type]

    def sample(self, key: Array) -> Window:
        shape = Window(jax.ShapeDtypeStruct((self.context + 1,), np.int32))  # type: ignore[arg-type]
        return jax.pure_callback(self.read, shape, self.locate(key), vmap_method="expand_dims")

    def held_out(self, split: str) -> "Text":
        return dataclasses.replace(self, split=split)

    def predict(self, model: Model, batch: Window) -> Array | tuple[Array, Array]:
        """The logits; or for a larger vocabulary than bytes, a `Backbone`'s two factors of them."""
        inputs = batch.tokens[:, :-1]
        return model(inputs)[0] if self.vocabulary <= BYTES else model(inputs, method="factors")

    def loss(self, prediction: Array | tuple[Array, Array], batch: Window) -> Array:
        if isinstance(prediction, tuple):
            return head_loss(*prediction, batch.tokens[:, 1:])
        return cross_entropy(prediction, batch.tokens[:, 1:]).mean()

    def scores(self, prediction: Array | tuple[Array, Array], batch: Window) -> dict[str, Array]:
        return {self.metric: self.loss(prediction, batch) / np.log(2)}

    @property
    def metric(self) -> str:
        return "bits_per_byte" if self.source.is_bytes else "bits_per_token"

    @property
    def chance(self) -> dict[str, float]:
        return {self.metric: float(np.log2(self.vocabulary))}
