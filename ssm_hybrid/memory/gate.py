"""The gate on subspace change, after Shen, "No state, only history", 2026."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ssm_hybrid.memory.geometry import Subspace, grassmann_distance
from ssm_hybrid.memory.rules import Delta, Rule, State, Write, admit
from ssm_hybrid.memory.tracker import Tracker

if TYPE_CHECKING:
    from ssm_hybrid.memory.memories import AssociativeMemory


class Gated(Rule):
    """M ← M + g(μΔ)·ΔM, where `rule` proposes ΔM and μΔ is how far it would turn the subspace.

    The gate opens where μΔ ≥ `threshold` radians, or below it if `reverse`. With a `sharpness` p
    it is smooth: μΔᵖ / (μΔᵖ + thresholdᵖ). If `adaptive`, each subspace ends at its widest gap
    within `rank`. A write that adds a direction to a memory with fewer than `rank` always passes.
    μΔ has no gradient, because a singular subspace has none where the gap closes.
    """

    rule: Rule = struct.field(default_factory=Delta)
    rank: int = struct.field(pytree_node=False, default=4)
    threshold: Any = 0.1
    sharpness: float | None = struct.field(pytree_node=False, default=None)
    reverse: bool = struct.field(pytree_node=False, default=False)
    adaptive: bool = struct.field(pytree_node=False, default=False)
    spare: int = struct.field(pytree_node=False, default=1)
    iterations: int = struct.field(pytree_node=False, default=2)

    def __post_init__(self) -> None:
        Tracker(self.rank, self.spare, self.iterations)
        if self.sharpness is not None and not 0 < self.sharpness < math.inf:
            raise ValueError(f"sharpness must be positive and finite, not {self.sharpness}")
        if isinstance(self.rule, Gated):
            raise ValueError("a gate cannot wrap another gate")

    @property
    def tracker(self) -> Tracker:
        return Tracker(self.rank, self.spare, self.iterations)

    def start(self, weights: Any, subspace: Callable[[Tracker], Subspace]) -> State:
        return self.rule.start(weights, subspace) | subspace(self.tracker)._asdict()

    def write(
        self, memory: "AssociativeMemory", state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        before = Subspace(state["basis"], state["spectrum"])
        proposed, _ = self.rule.write(memory, state, key, value)
        after = self.tracker.step(before, memory.linearised(proposed["weights"]), key)
        turn = jax.lax.stop_gradient(grassmann_distance(self.kept(before), self.kept(after)))
        filling = jnp.any((before.spectrum == 0)[: self.rank] & (after.spectrum > 0)[: self.rank])
        gate = jnp.where(filling, 1, self.opening(turn))
        if self.sharpness is None:
            return admit(gate, state, proposed | after._asdict()), Write(gate, turn)
        # A partial write has a subspace of its own.
        written = admit(gate, state, proposed)
        after = self.tracker.step(before, memory.linearised(written["weights"]), key)
        return written | after._asdict(), Write(gate, turn)

    def kept(self, subspace: Subspace) -> Array:
        """The basis [d, rank] of the directions that the memory keeps."""
        basis = subspace.basis[:, : self.rank]
        if not self.adaptive:
            return basis
        widest = jnp.argmax(-jnp.diff(subspace.spectrum[: self.rank + 1]))
        return basis * (jnp.arange(self.rank) <= widest)

    def opening(self, turn: Array) -> Array:
        if self.sharpness is None:
            gate = (turn >= self.threshold).astype(turn.dtype)
        else:
            gate = jax.nn.sigmoid(self.sharpness * (jnp.log(turn) - jnp.log(self.threshold)))
        return 1 - gate if self.reverse else gate
