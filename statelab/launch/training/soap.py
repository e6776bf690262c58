"""SOAP (Vyas et al., arXiv:2409.11321): Adam in the eigenbases of each matrix's gradients.

The bases follow the statistics by Jacobi rotations, where the paper takes a QR step. That needs
only matrix products, which batch over seeds on any backend and cannot hang in LAPACK.
"""

import collections
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

REFRESH_STEPS = 10
SHORT_SIDE, LONGEST_SIDE = 128, 2048
EPSILON = 1e-12  # far below Adam's usual one, since these gradients get very small


class Moments(NamedTuple):
    """Of a stack of parameters with one shape. Those that are not matrices have no bases."""

    first: Array  # in the bases
    second: Array
    covariances: dict[str, Array]  # for the sides "rows" and "columns"
    bases: dict[str, Array]


def scale_by_soap(step: Array | int, b1: Array | float, b2: float) -> optax.GradientTransformation:
    """The step is given, not counted, so that under `vmap` all seeds refresh together."""

    def init(params: Any) -> dict[str, Moments]:
        return {name: _start(stack) for name, stack in _stacks(params).items()}

    def update(grads: Any, state: Any, params: Any = None) -> tuple[Any, dict[str, Moments]]:
        directions, after = {}, {}
        for name, gradient in _stacks(grads).items():
            first, second, covariances, bases = state[name]
            rotated = _rotate(gradient, bases)
            first += (1 - b1) * (rotated - first)
            second += (1 - b2) * (rotated**2 - second)
            mean, square = first / (1 - b1 ** (step + 1)), second / (1 - b2 ** (step + 1))
            back = {side: basis.mT for side, basis in bases.items()}
            directions[name] = iter(_rotate(mean / (jnp.sqrt(square) + EPSILON), back))
            covariances = {
                side: b2 * old + (1 - b2) * _outer(gradient if side == "rows" else gradient.mT)
                for side, old in covariances.items()
            }
            after[name] = Moments(first, second, covariances, bases)
        after = lax.cond(
            step % REFRESH_STEPS == 0,
            lambda: {name: _refresh(moments) for name, moments in after.items()},
            lambda: after,
        )

        def direction(leaf: Array) -> Array:
            parts = [next(directions[_name(leaf)]).astype(part.dtype) for part in _real_parts(leaf)]
            return lax.complex(*parts) if len(parts) == 2 else parts[0]

        return jax.tree.map(direction, grads), after

    return optax.GradientTransformation(init, update)


def _name(leaf: Array) -> str:
    return "x".join(map(str, leaf.shape)) or "scalar"


def _real_parts(leaf: Array) -> list[Array]:
    return [leaf.real, leaf.imag] if jnp.iscomplexobj(leaf) else [leaf]


def _stacks(tree: Any) -> dict[str, Array]:
    """Leaves of one shape share their products, which shortens compilation."""
    groups = collections.defaultdict(list)
    for leaf in jax.tree.leaves(tree):
        groups[_name(leaf)].extend(_real_parts(leaf))
    return {name: jnp.stack(leaves, dtype=float) for name, leaves in groups.items()}


def _start(stack: Array) -> Moments:
    count, *shape = stack.shape
    sides = dict(zip(("rows", "columns"), shape, strict=True)) if len(shape) == 2 else {}
    # The long side of an MLP or an embedding would cost the most, and gains little.
    longest = min(max(SHORT_SIDE, 3 * min(shape, default=0)), LONGEST_SIDE)
    bases = {
        side: jnp.tile(jnp.eye(n), (count, 1, 1)) for side, n in sides.items() if 0 < n <= longest
    }
    zeros = jnp.zeros_like(stack)
    return Moments(zeros, zeros, optax.tree.zeros_like(bases), bases)


def _outer(x: Array) -> Array:
    return x @ x.mT


def _rotate(x: Array, bases: dict[str, Array]) -> Array:
    x = bases["rows"].mT @ x if "rows" in bases else x
    return x @ bases["columns"] if "columns" in bases else x


def _refresh(moments: Moments) -> Moments:
    first, second, covariances, old = moments
    new = {side: _nearer_eigenbasis(covariances[side], basis) for side, basis in old.items()}
    turns = {side: old[side].mT @ new[side] for side in old}
    squares = {side: turn**2 for side, turn in turns.items()}
    return Moments(_rotate(first, turns), _rotate(second, squares), covariances, new)


def _nearer_eigenbasis(covariance: Array, basis: Array) -> Array:
    """Every pair's Jacobi rotation at once, each shrunk by how much else turns its two vectors."""
    inner = basis.mT @ covariance @ basis
    diagonal = jnp.diagonal(inner, axis1=-2, axis2=-1)
    gap = diagonal[..., None, :] - diagonal[..., None]
    angles = jnp.triu(jnp.arctan2(jnp.where(gap < 0, -2, 2) * inner, jnp.abs(gap)) / 2, 1)
    angles -= angles.mT
    load = jnp.maximum(2 * jnp.linalg.norm(angles, axis=-1), 1)
    angles /= jnp.maximum(load[..., None], load[..., None, :])
    # Scaled by this bound on the singular values, Newton-Schulz cannot diverge.
    bound = jnp.sqrt(1 + jnp.abs(_outer(angles)).sum(axis=-1).max(axis=-1))
    turned = (basis + basis @ angles) / jnp.maximum(bound / 1.4, 1)[..., None, None]
    return lax.fori_loop(0, 5, lambda _, x: 1.5 * x - 0.5 * _outer(x) @ x, turned)
