"""Checks on arguments, with errors that name the argument and what it should be."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

# An array's axes by name, such as ("B", "T", "H", "K"). Equal names must have equal sizes.
Axes = tuple[str, ...]


def check_shapes(arrays: Mapping[str, Any], axes: Mapping[str, Axes]) -> dict[str, int]:
    """Returns the size of each named axis; the first array to have an axis fixes its size."""
    sizes: dict[str, int] = {}
    for name, array in arrays.items():
        names, shape = axes[name], array.shape
        seen = dict(sizes)
        if len(shape) != len(names) or any(
            seen.setdefault(axis, size) != size for axis, size in zip(names, shape, strict=True)
        ):
            known = [sizes.get(axis, axis) for axis in names]
            expected = _bracketed(names) + (f" = {_bracketed(known)}" if sizes else "")
            raise ValueError(f"{name} must have shape {expected}, got {_bracketed(shape)}")
        if 0 in shape:
            raise ValueError(f"{name} is empty: {_bracketed(names)} = {_bracketed(shape)}")
        sizes = seen
    return sizes


def check_dtype(arrays: Mapping[str, Any], name: str, allowed: Sequence[Any], wanted: str) -> None:
    """Requires `arrays[name]`, if it was given, to have one of the `allowed` kinds of dtype."""
    if name in arrays and not any(jnp.issubdtype(arrays[name].dtype, kind) for kind in allowed):
        raise TypeError(f"{name} must be {wanted}, got {arrays[name].dtype}")


def given(**arguments: Any) -> dict[str, jax.Array]:
    """The arguments that are not `None`, as arrays, with any mask and segment ids checked."""
    arrays = {name: jnp.asarray(x) for name, x in arguments.items() if x is not None}
    check_dtype(arrays, "mask", [bool], "boolean")
    check_dtype(arrays, "segment_ids", [jnp.integer], "integer")
    return arrays


@contextlib.contextmanager
def usual_promotion() -> Iterator[None]:
    """A caller's strict promotion is for its own code: here, arguments are checked first."""
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        yield


def _bracketed(items: Sequence[Any]) -> str:
    return f"[{', '.join(map(str, items))}]"
