"""Checks that a mixer is causal, keeps rows apart, and streams."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array

from ssm_hybrid.mixers.base import Mixer, State

ROWS, LENGTH = 3, 70  # longer than the usual chunk of 64, and no multiple of one
CUTS = (1, 2, 7, 32, 64, LENGTH - 1)
FIRST_PIECE = 7
# As shares of what the earlier tokens do to an output. Pieces may also round differently.
LEAK, DRIFT = 1e-3, 2e-2
ROUNDING = 2e-5  # as a share of the outputs themselves


def check(mixer: Mixer, width: int = 48) -> None:
    """Raise ValueError, saying what the mixer breaks, unless it meets the contract.

    No output may depend on a later token or on another row of the batch, and a sequence fed in
    pieces must give the outputs of the whole. The parameters are disturbed first, so that a
    projection that starts at zero hides nothing.

    >>> from ssm_hybrid.mixers import Diagonal
    >>> check(Diagonal(size=4), width=8)
    """
    if not isinstance(mixer, Mixer):
        raise ValueError(f"{mixer!r:.80} is not an instance of ssm_hybrid.mixers.Mixer")
    mixer.check_width(width)
    with jax.default_matmul_precision("highest"):
        problem = _problem(mixer, width)
    if problem:
        raise ValueError(f"{type(mixer).__name__} {problem}")


def _problem(mixer: Mixer, width: int) -> str | None:
    random = np.random.default_rng(0)

    def draw() -> dict[str, np.ndarray]:
        x = random.normal(size=(ROWS, LENGTH, width)).astype(np.float32)
        tokens = random.integers(0, 16, (ROWS, LENGTH), np.int32)
        return {"x": x} | ({"tokens": tokens} if mixer.needs_tokens else {})

    def disturbed(leaf: np.ndarray) -> np.ndarray:
        noise = random.normal(size=leaf.shape) * 0.3 / np.sqrt(max([1, *leaf.shape]))
        return (leaf + noise).astype(leaf.dtype) if leaf.dtype.kind in "fc" else leaf

    given, other = draw(), draw()
    try:
        variables = jax.device_get(_quickly(_start, mixer)(given))
        variables = variables | {"params": jax.tree.map(disturbed, variables.get("params", {}))}
        whole = functools.partial(_quickly(_call, mixer), variables)
        y = np.asarray(whole(given)[0])
    except Exception as error:
        return f"fails on inputs of shape {[ROWS, LENGTH, width]} ({_cause(error)})"
    if y.shape != given["x"].shape:
        return f"must keep its input's shape, {list(given['x'].shape)}, and gives {list(y.shape)}"
    if not np.isfinite(y).all():
        return "gives NaN or infinity on ordinary inputs"

    def change(replaced: np.ndarray) -> np.ndarray:
        """In each output, when these places [B or 1, T or 1] get other inputs."""
        mixed = {k: np.where(replaced.T, other[k].T, given[k].T).T for k in given}
        return np.abs(whole(mixed)[0] - y).max(axis=2)

    time, rounding = np.arange(LENGTH)[None], ROUNDING * np.abs(y).max()
    memory = max(change(time < cut)[:, cut:].max() for cut in CUTS)
    if not all(change(time >= cut)[:, :cut].max() <= rounding + LEAK * memory for cut in CUTS):
        return (
            "sees the future: an output changes with later tokens. A convolution needs "
            "ssm_hybrid.scan.causal_conv, and attention a causal mask"
        )
    for row in np.arange(ROWS):
        if not change(np.arange(ROWS)[:, None] != row)[row].max() <= rounding + LEAK * memory:
            return "mixes the rows of a batch: an output changes with another row's tokens"
    try:
        streams = _quickly(_in_pieces, mixer)(variables, given)
    except Exception as error:
        return f"cannot be fed in pieces, from `empty` and from its own state ({_cause(error)})"
    for start, pieces in streams.items():
        if not np.abs(pieces - y).max() <= rounding + DRIFT * memory:
            return (
                f"gives other outputs in pieces than whole, starting from {start}. "
                "Its state must hold all that later tokens need, such as a convolution's window"
            )
    return None


def _quickly(function: Callable[..., Any], mixer: Mixer) -> Callable[..., Any]:
    """Each program runs a few times at most, so optimising it would not pay."""
    options = {"xla_backend_optimization_level": 0}
    return jax.jit(functools.partial(function, mixer), compiler_options=options)


def _start(mixer: Mixer, given: dict[str, Array]) -> Any:
    return mixer.init(jax.random.key(0), given["x"], None, **_extra(given))


def _call(
    mixer: Mixer, variables: Any, given: dict[str, Array], state: State | None = None
) -> tuple[Array, State]:
    outputs: Any = mixer.apply(variables, given["x"], state, **_extra(given))
    if not (isinstance(outputs, tuple) and len(outputs) == 2):
        raise TypeError("a call must return (outputs, state)")
    return outputs


def _extra(given: dict[str, Array]) -> dict[str, Any]:
    return {name: array for name, array in given.items() if name != "x"}


def _in_pieces(mixer: Mixer, variables: Any, given: dict[str, Array]) -> dict[str, Array]:
    def fed(state: State | None, *cuts: int) -> Array:
        outputs = []
        for first, end in zip((0, *cuts), (*cuts, LENGTH), strict=True):
            y, state = _call(
                mixer, variables, {k: x[:, first:end] for k, x in given.items()}, state
            )
            outputs.append(y)
        return jax.numpy.concatenate(outputs, axis=1)

    empty = mixer.empty(ROWS, given["x"].shape[-1], LENGTH)
    return {"no state": fed(None, FIRST_PIECE), "`empty`": fed(empty, 1, FIRST_PIECE)}


def _cause(error: Exception) -> str:
    return f"{type(error).__name__}: {error}".splitlines()[0].removesuffix(": ")
