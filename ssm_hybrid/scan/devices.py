"""Running a recurrence on arrays that are split over devices."""

import functools
import math
from collections.abc import Hashable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from ssm_hybrid.scan.arguments import Axes, usual_promotion
from ssm_hybrid.scan.masks import document_starts
from ssm_hybrid.scan.states import Maps
from ssm_hybrid.scan.tiles import Tokens


class Recurrence(Protocol):
    """A recurrence that is affine in its state. It must be hashable: it keys the compile cache."""

    def prepare(self, arrays: Tokens) -> tuple[jax.Array, Tokens]:
        """Turns a caller's arrays into the initial state and the tokens."""

    def run(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """The outputs and the final state."""

    def run_from_zero(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """The same, for a state that is known to be zero."""

    def summarise(self, state: jax.Array, tokens: Tokens) -> tuple[jax.Array, jax.Array]:
        """(gain, offset) such that the tokens take any state to apply(gain, state) + offset."""

    def apply(self, gain: jax.Array, state: jax.Array) -> jax.Array:
        """The product of a gain and a state."""


def evaluate(
    recurrence: Recurrence, arrays: Tokens, axes: Mapping[str, Axes], axis_name: Hashable | None
) -> tuple[jax.Array, jax.Array]:
    """Runs `recurrence`; explicitly sharded arrays are taken apart, so each device loops locally.

    `axes` names the axes of every array, and also of "initial_state" and "outputs".
    """
    with usual_promotion():
        return _evaluate(recurrence, tuple(axes.items()), axis_name, arrays)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _evaluate(
    recurrence: Recurrence, axes: tuple[tuple[str, Axes], ...], axis_name: Hashable, arrays: Tokens
) -> tuple[jax.Array, jax.Array]:
    mesh, split = _explicit_layout(arrays, dict(axes))
    if mesh is None:
        return _evaluate_locally(recurrence, axis_name, arrays)
    specs = {name: PartitionSpec(*map(split.get, names)) for name, names in axes}
    in_specs = {name: specs[name] for name in arrays}
    local = jax.shard_map(
        functools.partial(_evaluate_locally, recurrence, split.get("T", axis_name)),
        mesh=mesh,
        in_specs=(in_specs,),
        out_specs=(specs["outputs"], specs["initial_state"]),
        axis_names=set(jax.tree.leaves(split)),
    )
    shardings = {name: NamedSharding(mesh, spec) for name, spec in in_specs.items()}
    return local(jax.sharding.reshard(arrays, shardings))


def _explicit_layout(arrays: Tokens, axes: Mapping[str, Axes]) -> tuple[Any, dict[str, Any]]:
    """The mesh (None if nothing is explicitly sharded) and the mesh axes that split each axis."""
    mesh = None
    split: dict[str, Any] = {}
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        sharding = jax.typeof(array).sharding
        sizes.update(zip(axes[name], array.shape, strict=True))
        for axis, over in zip(axes[name], sharding.spec, strict=False):
            if over is None:
                continue
            mesh, axis = sharding.mesh, "H" if axis == "G" else axis
            # The recurrence couples the entries along these axes, so they stay whole.
            coupled = "K", "n", "d", "N", "W", "W − 1"
            taken = jax.tree.leaves(split)
            if axis not in (*coupled, *split) and set(taken).isdisjoint(jax.tree.leaves(over)):
                split[axis] = over
    if mesh is not None and "H" in split and sizes["G"] > 1:
        devices = math.prod(mesh.shape[name] for name in jax.tree.leaves(split["H"]))
        split["G"] = split["H"]
        if sizes["G"] % devices:
            del split["G"], split["H"]
    return mesh, split


def _evaluate_locally(
    recurrence: Recurrence, axis_name: Hashable | None, arrays: Tokens
) -> tuple[jax.Array, jax.Array]:
    arrays = dict(arrays)
    if "segment_ids" in arrays:
        arrays["reset"] = _resets(arrays.pop("segment_ids"), arrays.get("mask"), axis_name)
    state, tokens = recurrence.prepare(_vary_together(arrays))
    if axis_name is None:
        run = recurrence.run if "initial_state" in arrays else recurrence.run_from_zero
        return run(state, tokens)

    # Each device condenses its stretch of time to one affine map, and applies the earlier ones.
    keep = ~tokens["reset"].any(1) if "reset" in tokens else None
    maps = lax.all_gather(Maps(*recurrence.summarise(state, tokens), keep), axis_name)
    _, starts = lax.scan(lambda s, m: (m.of(recurrence.apply, s), s), state, maps)
    here = lax.axis_index(axis_name)
    outputs, state = recurrence.run(starts[here], tokens)
    return outputs, lax.psum(jnp.where(here == len(starts) - 1, state, 0), axis_name)


def _resets(
    segment_ids: jax.Array, mask: jax.Array | None, axis_name: Hashable | None
) -> jax.Array:
    if axis_name is None:
        return document_starts(segment_ids, mask)
    length = segment_ids.shape[1]
    starts = document_starts(*lax.all_gather((segment_ids, mask), axis_name, axis=1, tiled=True))
    return lax.dynamic_slice_in_dim(starts, lax.axis_index(axis_name) * length, length, axis=1)


def _vary_together(arrays: Tokens) -> Tokens:
    """Inside `shard_map`, types every array as varying wherever any does, as loop carries need."""
    false = functools.reduce(jnp.logical_or, [jnp.zeros_like(x, bool, ()) for x in arrays.values()])
    return {name: x + false for name, x in arrays.items()}
