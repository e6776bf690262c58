"""The access structure of a JAX model, measured from the shapes of its state arrays."""

import functools
from typing import Any

from ssm_hybrid.access.structure import Access, Layer, Size

FAR = 2**20  # an array that still grows past this many tokens is a global cache
CACHE_NAMES = ("keys", "values")  # a window of fixed shape differs from a state only by its name


def sizes_of(state: Any, scalars: bool = True) -> dict[str, Size]:
    """Of one layer's state arrays, or their shapes, by name."""
    import jax

    return {
        jax.tree_util.keystr(path, simple=True, separator="."): Size(int(x.size), x.dtype.itemsize)
        for path, x in jax.tree.leaves_with_path(state)
        if scalars or x.ndim
    }


def from_model(model: Any) -> Access:
    """For any model whose `empty(batch, length)` gives a dict of state arrays for each layer."""
    import jax

    def sizes(length: int) -> list[dict[str, Size]]:
        states = jax.eval_shape(functools.partial(model.empty, 1, length))
        # A scalar, such as a position, holds nothing of any one sequence.
        return [sizes_of(state, scalars=False) for state in states]

    layers = list(map(_layer, sizes(1), sizes(FAR), sizes(2 * FAR)))
    mixers = dict.fromkeys(type(mixer).__name__ for mixer in getattr(model, "mixers", [model]))
    return Access("+".join(mixers), layers)


def _layer(first: dict[str, Size], far: dict[str, Size], farther: dict[str, Size]) -> Layer:
    growing = [name for name in far if farther[name] != far[name]]
    capped = [name for name in far if name not in growing]
    windows = [name for name in capped if name in CACHE_NAMES or first[name] != far[name]]
    growth = sum(farther[name].bytes - far[name].bytes for name in growing)
    return Layer(
        state={name: far[name] for name in capped if name not in windows},
        token_bytes=growth / FAR if growth % FAR else growth // FAR,
        window_bytes=sum(far[name].bytes for name in windows),
        window_token_bytes=sum(first[name].bytes for name in windows),
    )
