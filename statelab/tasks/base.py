"""What the trainer needs from a task."""

from collections.abc import Callable
from typing import Any, Protocol

from jax import Array

Model = Callable[..., Any]
"""A model with its parameters bound."""


class Task(Protocol):
    """A `flax.struct.dataclass`: fields that set a shape are static, and the rest are leaves.

    Copies that differ only in leaves, such as curriculum stages, share one compilation.

    A task whose examples are in files also has `locate(key)`, which gives a small array in JAX, and
    `read(places)`, which gives the examples for a stack of those in NumPy. The trainer then reads
    ahead of the step. With `tokens_per_example`, its pace is shown in tokens.
    """

    def sample(self, key: Array) -> Any:
        """One example, of a fixed shape. The trainer batches it with `vmap`."""

    def predict(self, model: Model, batch: Any) -> Any:
        """Call the model on a batch's inputs, keeping the labels from it."""

    def loss(self, prediction: Any, batch: Any) -> Array:
        """The mean over the batch's examples, so that shards of a batch can be averaged."""

    def scores(self, prediction: Any, batch: Any) -> dict[str, Array]:
        """Each metric's mean over the batch."""

    @property
    def chance(self) -> dict[str, float]:
        """The scores of a guess."""


def in_split(task: Task, split: str) -> Task:
    """A task on finite data has a method `held_out`. One that draws afresh needs no splits."""
    return task.held_out(split) if split != "train" and hasattr(task, "held_out") else task


def is_read(task: Task) -> bool:
    return hasattr(task, "locate") and hasattr(task, "read")
