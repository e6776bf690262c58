"""What a backbone needs from a mixer."""

from typing import ClassVar

import flax.linen as nn
from jax import Array

State = dict[str, Array]
"""A layer's memory. Byte counts are itemised by these names."""


class Mixer(nn.Module):
    """A causal map over time. Feeding it a sequence in pieces gives the output of the whole.

    It computes in the dtype of its input. Where a backbone is given `mask` or `segment_ids`, each
    [B, T], it passes them on as keywords, with the meaning that they have for the scans.
    """

    needs_tokens: ClassVar[bool] = False  # whether calls also get the keyword `tokens`, [B, T]
    caches: ClassVar[tuple[str, ...]] = ()  # states that hold activations, in the model's dtype

    @nn.nowrap
    def empty(self, batch: int, width: int, length: int) -> State:
        """The state before any token, with room for `length` of them. Its arrays hold zeros."""
        raise NotImplementedError

    def __call__(
        self, x: Array, state: State | None = None, **packing: Array
    ) -> tuple[Array, State]:
        """Mix `x`, [B, T, width], from `state`, or from the start of a sequence if it is None."""
        raise NotImplementedError

    def last(self, x: Array, state: State | None, keep: int, **extra: Array) -> tuple[Array, State]:
        """The call, when only the last `keep` outputs are wanted."""
        y, state = self(x, state, **extra)
        return y[:, -keep:], state

    @nn.nowrap
    def check_width(self, width: int) -> None:
        """Raise ValueError if the mixer cannot work at this width."""

    @nn.nowrap
    def require_positive(self, *fields: str) -> None:
        for name in fields:
            if getattr(self, name) < 1:
                owner = type(self).__name__
                raise ValueError(f"{owner}'s {name} must be at least 1, not {getattr(self, name)}")
