"""What a gate on subspace change must differ from."""

from typing import Any

import jax.numpy as jnp
from flax import struct
from jax import Array

from ssm_hybrid.memory import Delta, Rule
from ssm_hybrid.memory.memories import AssociativeMemory
from ssm_hybrid.memory.rules import State, Write, admit


class SizeGated(Rule):
    """The same threshold gate, on the update's Frobenius norm in place of μΔ."""

    rule: Delta
    threshold: Any
    reverse: bool = struct.field(pytree_node=False, default=False)

    def write(
        self, memory: AssociativeMemory, state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        proposed, _ = self.rule.write(memory, state, key, value)
        size = jnp.linalg.norm(proposed["weights"] - state["weights"])
        gate = ((size >= self.threshold) != self.reverse).astype(size.dtype)
        return admit(gate, state, proposed), Write(gate, size)


class Scripted(Rule):
    """A gate that is told, for each token, whether to open."""

    rule: Rule
    opens: Any

    def write(
        self, memory: AssociativeMemory, state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        proposed, _ = self.rule.write(memory, state, key, value)
        return admit(self.opens, state, proposed), Write(self.opens)
