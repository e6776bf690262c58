"""The O(log h) read: Z^h q by binary exponentiation, with no overflow or underflow.

Every vector, and every column of the running power of Z, is held as a mantissa times its own
power of two. Rescaling by a power of two rounds nothing, and a scale for each column keeps a
slow-growing subspace alive beside a fast-growing one.
"""

import functools
import math
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

MAX_DEPTH = 2**63 - 1


class _Columns(NamedTuple):
    """Column n is mantissa[..., :, n] * 2**exponent[..., 0, n]."""

    mantissa: Array
    exponent: Array
    nonzero: Array


def power_read(
    Z: ArrayLike,
    q: ArrayLike,
    h: ArrayLike,
    *,
    max_depth: int | None = None,
    precision: lax.PrecisionLike = lax.Precision.HIGHEST,
) -> tuple[Array, Array]:
    """Apply Z to each query h times, in O(log h) matrix products.

        Z^h q = exp(log_gain) * direction,    |direction| = 1

    A result of zero has direction 0 and log-gain -inf. Rescaling cannot remove rounding: the
    error grows like h·ε, or like ε·(λ_out/λ_in)^h when Z has an eigenvalue outside the query's
    subspace that is larger than those inside.

    Args:
        Z: real operators, [..., d, d].
        q: queries, [..., Q, d].
        h: an int, or ints broadcastable to [..., Q]. Concrete depths may reach 2^63 - 1. Traced
            depths are limited by their dtype, and `jax.jit` narrows a NumPy int64 argument to 32
            bits before this function sees it: pass larger depths statically. A traced depth
            that is negative or above `max_depth` gives NaN.
        max_depth: a bound on traced depths. It shortens the loop that `grad` stores and `vmap`
            runs, which otherwise has a step for each bit of the dtype.
        precision: of the matrix products.

    Returns:
        direction [..., Q, d] and log_gain [..., Q], in float32 or wider.

    >>> shift = 3.0 * jnp.roll(jnp.eye(4), 1, axis=0)
    >>> direction, log_gain = power_read(shift, jnp.eye(4)[:1], 1021)
    >>> direction.round(3).tolist(), round(float(log_gain[0]) / math.log(3))
    ([[0.0, 1.0, 0.0, 0.0]], 1021)
    """
    Z, q = jnp.asarray(Z), jnp.asarray(q)
    if Z.ndim < 2 or Z.shape[-1] != Z.shape[-2]:
        raise ValueError(f"Z must have shape [..., d, d], got {Z.shape}")
    if q.ndim < 2 or q.shape[-1] != Z.shape[-1]:
        raise ValueError(f"q must have shape [..., Q, {Z.shape[-1]}], got {q.shape}")
    if jnp.iscomplexobj(Z) or jnp.iscomplexobj(q):
        raise TypeError(f"Z and q must be real, got {Z.dtype} and {q.dtype}")
    try:
        jnp.broadcast_shapes((*Z.shape[:-2], 1), q.shape[:-1], jnp.shape(h))
    except ValueError:
        shapes = f"Z {Z.shape}, q {q.shape} and h {jnp.shape(h)}"
        raise ValueError(f"{shapes} must broadcast as [..., d, d], [..., Q, d], [..., Q]") from None
    if not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(h)):
        return _read(Z, q, _concrete_bits(h, max_depth), None, precision)
    h = jnp.asarray(h)
    if not jnp.issubdtype(h.dtype, jnp.integer):
        raise TypeError(f"h must hold integers, got {h.dtype}")
    bound = min(int(jnp.iinfo(h.dtype).max), MAX_DEPTH if max_depth is None else max_depth)
    valid = (h >= 0) & (h <= np.asarray(bound, h.dtype))
    places = np.arange(max(bound.bit_length(), 1), dtype=h.dtype)
    remaining = jnp.where(valid, h, 0)[..., None] >> places
    needed = jnp.any(remaining > 0, axis=tuple(range(h.ndim)))
    direction, log_gain = _read(Z, q, remaining % 2 == 1, needed, precision)
    return jnp.where(valid[..., None], direction, jnp.nan), jnp.where(valid, log_gain, jnp.nan)


def _concrete_bits(h: ArrayLike, max_depth: int | None) -> np.ndarray:
    """The binary digits of h, lowest first, taken on the host so that JAX cannot narrow h."""
    depths = np.asarray(h)
    bound = MAX_DEPTH if max_depth is None else min(max_depth, MAX_DEPTH)
    if depths.dtype.kind not in "iuO":
        raise TypeError(f"h must hold integers, got {depths.dtype}")
    low, high = operator.index(depths.min(initial=0)), operator.index(depths.max(initial=0))
    if low < 0 or high > bound:
        raise ValueError(f"h must lie between 0 and {bound}, got {low if low < 0 else high}")
    return (depths.astype(np.int64)[..., None] >> np.arange(max(high.bit_length(), 1))) % 2 == 1


@functools.partial(jax.jit, static_argnames="precision")
def _read(
    Z: Array, q: Array, bits: Array, needed: Array | None, precision: lax.PrecisionLike
) -> tuple[Array, Array]:
    """Broadcast the arguments. Queries that share an operator share its squarings."""
    *batch, queries = jnp.broadcast_shapes((*Z.shape[:-2], 1), q.shape[:-1], bits.shape[:-1])
    Z = jnp.expand_dims(Z, range(len(batch) + 2 - Z.ndim))
    shared = [axis for axis, size in enumerate(batch) if Z.shape[axis] != size]
    Z = Z.squeeze(shared)
    beside_queries = range(Z.ndim - 2, len(batch))

    def gather(x: Array) -> Array:
        x = jnp.broadcast_to(x, (*batch, queries, x.shape[-1]))
        return lax.collapse(jnp.moveaxis(x, shared, beside_queries), Z.ndim - 2, -1).mT

    def scatter(x: Array) -> Array:
        x = x.mT.reshape(*Z.shape[:-2], *(batch[axis] for axis in shared), queries, x.shape[-2])
        return jnp.moveaxis(x, beside_queries, shared)

    direction, log_gain = _exponentiate(Z, gather(q), gather(bits), needed, precision)
    return scatter(direction), scatter(log_gain)[..., 0]


def _exponentiate(
    Z: Array, x: Array, bits: Array, needed: Array | None, precision: lax.PrecisionLike
) -> tuple[Array, Array]:
    """Z [..., d, d], x [..., d, Q] and bits [..., places, Q] -> [..., d, Q] and [..., 1, Q]."""
    dtype, d, places = jnp.result_type(Z, x, jnp.float32), Z.shape[-1], bits.shape[-2]
    # Integer exponents are faster, and serve while they cannot overflow.
    fits = 2**places * jnp.finfo(dtype).maxexp <= 2**27
    # The columns are [P | x], so one product both squares P and applies it to x.
    start = _rescale(
        jnp.concatenate([Z, x], axis=-1, dtype=dtype), jnp.zeros((), jnp.int32 if fits else dtype)
    )
    taken = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(d, 0)], constant_values=True)
    set_aside: ArrayLike = 0
    if not fits:
        # Float exponents are exact only while small, so a size shared by all of Z is kept out.
        sizes = start.exponent[..., :d]
        common = jnp.clip(0, sizes.min(-1, keepdims=True), sizes.max(-1, keepdims=True))
        start = start._replace(exponent=start.exponent - common * (np.arange(taken.shape[-1]) < d))
        set_aside = common * jnp.sum(
            bits * 2 ** np.arange(places, dtype=dtype)[:, None], -2, keepdims=True
        )

    def choose(place: ArrayLike, new: _Columns, old: _Columns) -> _Columns:
        take = lax.dynamic_index_in_dim(taken, place, axis=-2)
        return jax.tree.map(functools.partial(jnp.where, take), new, old)

    def step(place: Array, columns: _Columns) -> _Columns:
        return choose(place, _product(columns, precision), columns)

    def step_if_needed(place: Array, columns: _Columns) -> _Columns:
        return lax.cond(jnp.asarray(needed)[place], step, lambda _, same: same, place, columns)

    start = choose(0, start, start)  # under shard_map, the carry must vary wherever h does
    end = lax.fori_loop(0, places, step if needed is None else step_if_needed, start)
    mantissa, exponent, nonzero = (part[..., d:] for part in end)
    norm = jnp.sqrt(jnp.where(nonzero, jnp.sum(mantissa**2, axis=-2, keepdims=True), 1))
    log_gain = jnp.log(norm) + (exponent.astype(dtype) + set_aside) * math.log(2)
    return jnp.where(nonzero, mantissa / norm, 0), jnp.where(nonzero, log_gain, -jnp.inf)


def _product(columns: _Columns, precision: lax.PrecisionLike) -> _Columns:
    """P @ [P | x], with each right-hand column scaled so that its largest term is near one."""
    mantissa, exponent, _ = columns
    P = _Columns(*(part[..., : mantissa.shape[-2]] for part in columns))
    weight = P.exponent.mT
    # A term that is zero must not set the scale, unless every term is.
    penalty = 2**30 if exponent.dtype == jnp.int32 else 2.0**100
    size, nonzero = _log2(mantissa)
    size = jnp.where(nonzero & P.nonzero.mT, size.astype(exponent.dtype), -penalty)
    largest = (weight + size).max(axis=-2, keepdims=True)
    largest = jnp.where(largest < -penalty // 2, largest + penalty, largest)
    terms = _ldexp(mantissa, weight - largest)
    return _rescale(jnp.matmul(P.mantissa, terms, precision=precision), exponent + largest)


def _rescale(columns: Array, exponent: Array) -> _Columns:
    peak = jnp.abs(lax.stop_gradient(columns)).max(axis=-2, keepdims=True)
    size, nonzero = _log2(peak)
    shift = jnp.where(nonzero, jnp.minimum(size, jnp.finfo(peak.dtype).maxexp - 2), 0)
    return _Columns(_ldexp(columns, -shift), exponent + shift.astype(exponent.dtype), nonzero)


# jnp.frexp and jnp.ldexp would cost more than the matrix product; these two use the float's bits.
def _log2(x: Array) -> tuple[Array, Array]:
    """floor(log2 |x|), and whether x is nonzero."""
    info = jnp.finfo(x.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(x), f"int{info.bits}")
    biased = (bits >> info.nmant) & (2**info.nexp - 1)
    return biased - (info.maxexp - 1), biased > 0


def _ldexp(x: Array, n: Array) -> Array:
    """x * 2**n, where the factor is zero below the float's range and held finite above it."""
    info = jnp.finfo(x.dtype)
    biased = jnp.clip(n + (info.maxexp - 1), 0, 2**info.nexp - 3).astype(f"int{info.bits}")
    return x * lax.bitcast_convert_type(biased << info.nmant, x.dtype)
