"""Masks and packed documents, for a mixer that takes its tokens one at a time."""

from collections.abc import Callable
from typing import NamedTuple

import jax
from jax import Array

from ssm_hybrid.mixers.base import State
from ssm_hybrid.scan.masks import blank, document_starts


class Flags(NamedTuple):
    """Each is [B, T], or [B] for one token; None stands for all true."""

    real: Array | None
    continues: Array | None  # the document of the token before

    def around(
        self, update: Callable[[State], tuple[State, Array]], state: State, empty: State
    ) -> tuple[State, Array]:
        """One token's update: from `empty` at a document's start, and undone for padding."""

        def where(flags: Array | None, chosen: State, other: State) -> State:
            return jax.tree.map(lambda x, fill: blank(x, flags, fill), chosen, other)

        after, output = update(where(self.continues, state, empty))
        return where(self.real, after, state), output


def flags_of(mask: Array | None = None, segment_ids: Array | None = None) -> Flags:
    return Flags(mask, None if segment_ids is None else ~document_starts(segment_ids, mask))
