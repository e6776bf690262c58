"""Memories that are written at test time. Each holds one head of one sequence; vmap for more."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from ssm_hybrid.memory.orthogonal import matmul
from ssm_hybrid.memory.rules import Rule, State, Write
from ssm_hybrid.scan.arguments import check_shapes


class AssociativeMemory(struct.PyTreeNode):
    rule: Rule

    def apply(self, weights: Any, query: Array) -> Array:
        """Maps queries [..., K] to values [..., V]."""
        raise NotImplementedError

    def linearised(self, weights: Any) -> Array:
        """The matrix [n, K] whose top right singular subspace is what the memory keeps."""
        raise NotImplementedError

    def start(self, weights: Any) -> State:
        """The state of a memory that already holds these weights."""
        self.rule.check()
        weights = jax.tree.map(lambda x: jnp.asarray(x, jnp.result_type(x, jnp.float32)), weights)
        return self.rule.start(weights, lambda tracker: tracker.start(self.linearised(weights)))

    def read(self, state: State, query: Array) -> Array:
        return self.apply(state["weights"], query)

    def write(self, state: State, key: Array, value: Array) -> tuple[State, Write]:
        """Offers the rule one pair, [K] and [V]."""
        return self.rule.write(self, state, key, value)

    def scan(
        self, state: State, keys: Array, values: Array, queries: Array | None = None
    ) -> tuple[State, Array | None, Write]:
        """Writes [T, K] and [T, V] in turn, reading any queries [T, ..., K] after each write.

        A coefficient of the rule may be [T], to give each token its own.
        """
        check_shapes({"keys": keys, "values": values}, {"keys": ("T", "K"), "values": ("T", "V")})

        def step(state: State, token: tuple) -> tuple[State, Any]:
            rule, key, value, query = token
            state, write = rule.write(self, state, key, value)
            return state, (None if query is None else self.read(state, query), write)

        rules = jax.tree.map(lambda x: jnp.broadcast_to(x, len(keys)), self.rule)
        state, (reads, writes) = jax.lax.scan(step, state, (rules, keys, values, queries))
        return state, reads, writes

    def gradient(
        self, weights: Any, key: Array, value: Array, influence: Callable[[Array], Array]
    ) -> Any:
        """The gradient of the loss whose derivative in the read's error is `influence`."""
        read, pullback = jax.vjp(lambda weights: self.apply(weights, key), weights)
        if key.ndim != 1 or read.shape != value.shape:
            raise ValueError(
                f"a write takes one key and one value of size {read.shape[-1]}, "
                f"not shapes {key.shape} and {value.shape}"
            )
        return pullback(influence(read - value))[0]


class MatrixMemory(AssociativeMemory):
    """M(q) = Mq, with weights [V, K]."""

    def empty(self, key_size: int, value_size: int) -> State:
        self.rule.check()
        weights = jnp.zeros((value_size, key_size))
        return self.rule.start(weights, lambda tracker: tracker.empty(weights.shape))

    def apply(self, weights: Array, query: Array) -> Array:
        if query.shape[-1:] != weights.shape[1:]:
            raise ValueError(f"keys must have size {weights.shape[1]}, not shape {query.shape}")
        return matmul(query, weights.T)

    def linearised(self, weights: Array) -> Array:
        return weights


class MLPMemory(AssociativeMemory):
    """M(q) = W₂·activation(W₁q). It keeps the directions that its Jacobians at `probes` see."""

    probes: Array  # [P, K]
    activation: Callable[[Array], Array] = struct.field(pytree_node=False, default=jax.nn.gelu)

    def empty(self, random_key: Array, hidden_size: int, value_size: int) -> State:
        """A zero output layer, behind features of unit variance for unit keys."""
        first = jax.random.normal(random_key, (hidden_size, self.probes.shape[1]))
        return self.start((first, jnp.zeros((value_size, hidden_size))))

    def apply(self, weights: tuple[Array, Array], query: Array) -> Array:
        first, second = weights
        return matmul(self.activation(matmul(query, first.T)), second.T)

    def linearised(self, weights: tuple[Array, Array]) -> Array:
        """The stacked Jacobians, scaled so that their Gram matrix is the mean of JᵀJ."""
        jacobians = jax.vmap(jax.jacfwd(self.apply, 1), (None, 0))(weights, self.probes)
        return jacobians.reshape(-1, self.probes.shape[1]) / len(self.probes) ** 0.5
