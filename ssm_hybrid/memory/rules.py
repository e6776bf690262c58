"""Write rules. Their coefficients are pytree leaves, so they can be mapped over or learned.

Below, e = M(k) − v, and ∇ψ is the pullback of ψ(e) to the weights: ψ(e)·kᵀ for a matrix.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax import Array

from ssm_hybrid.memory.geometry import Subspace
from ssm_hybrid.memory.orthogonal import norm

if TYPE_CHECKING:
    from ssm_hybrid.memory.memories import AssociativeMemory

State = dict[str, Any]
"""A memory's `weights`, and whatever else its rule keeps."""

SHARES = ("forget", "momentum")  # the coefficients that lie in [0, 1]
HUBER: dict[str, Callable[[Array, Any], Array]] = {
    "switch": lambda e, delta: jnp.where(norm(e) <= delta, e, delta * jnp.sign(e)),
    "norm": lambda e, delta: e * delta / jnp.maximum(norm(e), delta),
    "coordinate": lambda e, delta: jnp.clip(e, -delta, delta),
}


class Write(NamedTuple):
    gate: Array | float = 1.0  # the share of the proposed update that was made
    signal: Array | float = 0.0  # what the gate saw; for `Gated`, μΔ


class Rule(struct.PyTreeNode):
    def check(self) -> None:
        """Not done on construction, because JAX also builds rules around axis numbers."""
        for path, value in jax.tree.leaves_with_path(self):
            if isinstance(value, jax.Array):
                continue
            name, low, high = path[-1].name, np.min(value), np.max(value)
            if name in SHARES and not 0 <= low <= high <= 1:
                raise ValueError(f"{name} must be from 0 to 1, not {value}")
            if not 0 <= low <= high < np.inf:
                raise ValueError(f"{name} must be finite and not negative, not {value}")
            if low == 0 and name in ("delta", "threshold"):
                raise ValueError(f"{name} must be above 0")

    def start(self, weights: Any, subspace: Callable[[Any], Subspace]) -> State:
        """The state before any write. `subspace` gives a tracker's view of these weights."""
        return {"weights": weights}

    def write(
        self, memory: "AssociativeMemory", state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        raise NotImplementedError


class Delta(Rule):
    """M ← (1 − forget)·M − step·∇e. At step 1, a matrix stores a unit key's value exactly."""

    step: Any = 1.0
    forget: Any = 0.0

    def influence(self, error: Array) -> Array:
        return error

    def write(
        self, memory: "AssociativeMemory", state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        slope = memory.gradient(state["weights"], key, value, self.influence)
        weights = _mix(1 - self.forget, state["weights"], -self.step, slope)
        return {"weights": weights}, Write()


class Yaad(Delta):
    """The delta rule under a Huber loss (arXiv:2504.13173).

    Past `delta`, the form "switch" (Yaad's own) writes delta·sign(e), "norm" shortens e to that
    length, and "coordinate" clips each component.
    """

    delta: Any = 1.0
    form: str = struct.field(pytree_node=False, default="switch")

    def __post_init__(self) -> None:
        if self.form not in HUBER:
            raise ValueError(f"form must be one of {', '.join(HUBER)}, not {self.form!r}")

    def influence(self, error: Array) -> Array:
        return HUBER[self.form](error, self.delta)


class Titans(Rule):
    """S ← momentum·S − step·∇2e, then M ← (1 − forget)·M + S (arXiv:2501.00663)."""

    step: Any = 0.1
    forget: Any = 0.01
    momentum: Any = 0.5

    def start(self, weights: Any, subspace: Callable[[Any], Subspace]) -> State:
        return {"weights": weights, "surprise": jax.tree.map(jnp.zeros_like, weights)}

    def write(
        self, memory: "AssociativeMemory", state: State, key: Array, value: Array
    ) -> tuple[State, Write]:
        slope = memory.gradient(state["weights"], key, value, lambda error: 2 * error)
        surprise = _mix(self.momentum, state["surprise"], -self.step, slope)
        weights = _mix(1 - self.forget, state["weights"], 1, surprise)
        return {"weights": weights, "surprise": surprise}, Write()


def admit(share: Array, old: State, new: State) -> State:
    """Makes this share of the change from `old` to `new`; exactly, at 0 and 1."""
    return _mix(1 - share, {name: old[name] for name in new}, share, new)


def _mix(a: Any, x: Any, b: Any, y: Any) -> Any:
    return jax.tree.map(lambda x, y: a * x + b * y, x, y)
