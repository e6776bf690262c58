"""Linear attention and the delta rule: recurrences whose state is a K×V matrix for each head."""

from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from ssm_hybrid.scan.algebra import Algebra
from ssm_hybrid.scan.arguments import Axes, check_dtype, check_shapes, given, usual_promotion
from ssm_hybrid.scan.chunked import Chunked
from ssm_hybrid.scan.devices import evaluate
from ssm_hybrid.scan.heads import state_dtype
from ssm_hybrid.scan.plan import Method, check_choices


def linear_attention(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Linear attention; with scalar decay this is Mamba-2, and with per-channel decay GLA.

        S_t = exp(g_t) S_{t-1} + k_t v_tᵀ,    o_t = S_tᵀ (scale · q_t)

    The state stays bounded if g = `log_decay` stays below zero, and otherwise grows with T.

    Args:
        q, k: [B, T, G, K]. G divides H; each key head serves H / G consecutive value heads.
        v: [B, T, H, V], with the dtype of `q` and `k`.
        log_decay: [B, T, H], or [B, T, H, K] for one gate a channel. −inf empties the state.
        scale: a scalar; K^−0.5 by default.
        initial_state: [B, H, K, V]; zero by default.
        mask: boolean [B, T]. Where false the state passes through and the output is zero.
        segment_ids: integer [B, T]. The state resets to zero where the id changes.
        method: how chunks are joined, "sequential" or "associative".
        chunk_size: tokens in a chunk. It and `method` follow the backend and shape by default.
        precision: of the matrix products. By default it follows the inputs: bfloat16 ones give
            bfloat16 operands with float32 sums, and others give exact float32 products. Any
            `lax.Precision`, such as "highest", gives float32 operands at that precision.
        axis_name: the `shard_map` or `pmap` axis over which time is split, if any.

    Returns:
        The outputs [B, T, H, V] in the dtype of `v`, and the final state in at least float32.

    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> linear_attention(ones, ones, ones)[0].ravel().tolist()
    [1.0, 2.0, 3.0]
    """
    arrays = given(q=q, k=k, v=v, log_decay=log_decay, initial_state=initial_state)
    arrays |= given(mask=mask, segment_ids=segment_ids)
    return _attend(arrays, (), scale, method, chunk_size, precision, axis_name)


def delta_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """DeltaNet; with scalar decay this is Gated DeltaNet, and with per-channel decay KDA.

        S ← exp(g_t) S,    S ← S + β_t k_t (v_t − Sᵀ k_t)ᵀ,    o_t = Sᵀ (scale · q_t)

    `beta` is [B, T, H]. The other arguments and the results are as in `linear_attention`.

    Keys are not normalised here. The recurrence is stable when g ≤ 0 and 0 ≤ β‖k‖² ≤ 2, so unit
    keys allow any β in [0, 2]; beyond that the state can grow exponentially.

    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> delta_rule(ones, ones, ones, jnp.full((1, 3, 1), 0.5))[0].ravel().tolist()
    [0.5, 0.75, 0.875]
    """
    arrays = given(q=q, k=k, v=v, beta=beta, log_decay=log_decay, initial_state=initial_state)
    arrays |= given(mask=mask, segment_ids=segment_ids)
    return _attend(arrays, (), scale, method, chunk_size, precision, axis_name)


def delta_product(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    beta: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """DeltaProduct: each token decays the state once, takes n delta-rule steps, and then reads.

        S ← exp(g_t) S,    S ← S + β_ti k_ti (v_ti − Sᵀ k_ti)ᵀ for i ≤ n,    o_t = Sᵀ (scale · q_t)

    `k` is [B, T, n, G, K], `v` is [B, T, n, H, V] and `beta` is [B, T, n, H]. The other arguments,
    the results and the condition for stability are as in `delta_rule`.

    >>> twice = jnp.ones((1, 2, 2, 1, 1))
    >>> delta_product(twice[:, :, 0], twice, twice, jnp.full((1, 2, 2, 1), 0.5))[0].ravel().tolist()
    [0.75, 0.9375]
    """
    arrays = given(q=q, k=k, v=v, beta=beta, log_decay=log_decay, initial_state=initial_state)
    arrays |= given(mask=mask, segment_ids=segment_ids)
    return _attend(arrays, ("n",), scale, method, chunk_size, precision, axis_name)


def dplr_rule(
    q: ArrayLike,
    k: ArrayLike,
    v: ArrayLike,
    a: ArrayLike,
    b: ArrayLike,
    *,
    log_decay: ArrayLike | None = None,
    scale: ArrayLike | None = None,
    initial_state: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    method: Method | None = None,
    chunk_size: int | None = None,
    precision: lax.PrecisionLike = None,
    axis_name: Hashable | None = None,
) -> tuple[jax.Array, jax.Array]:
    """A diagonal-plus-low-rank transition, as in RWKV-7, Comba and Gated DeltaNet-2.

        S_t = exp(g_t) S_{t-1} + b_t (a_tᵀ S_{t-1}) + k_t v_tᵀ,    o_t = S_tᵀ (scale · q_t)

    `a` and `b` have the shape and dtype of `k`. The other arguments and the results are as in
    `linear_attention`. The recurrence is stable when every ‖diag(exp g) + b aᵀ‖₂ ≤ 1.

    >>> ones = jnp.ones((1, 3, 1, 1))
    >>> dplr_rule(ones, ones, ones, -ones, ones / 2)[0].ravel().tolist()
    [1.0, 1.5, 1.75]
    """
    arrays = given(q=q, k=k, v=v, a=a, b=b, log_decay=log_decay, initial_state=initial_state)
    arrays |= given(mask=mask, segment_ids=segment_ids)
    return _attend(arrays, (), scale, method, chunk_size, precision, axis_name)


@usual_promotion()
def _attend(
    arrays: dict[str, jax.Array],
    factor_axis: Axes,
    scale: Any,
    method: Method | None,
    chunk_size: int | None,
    precision: lax.PrecisionLike,
    axis_name: Hashable | None,
) -> tuple[jax.Array, jax.Array]:
    check_choices(method, chunk_size)
    per_channel = "log_decay" in arrays and arrays["log_decay"].ndim > 3
    axes = {
        "q": ("B", "T", "G", "K"),
        "k": ("B", "T", *factor_axis, "G", "K"),
        "v": ("B", "T", *factor_axis, "H", "V"),
        "a": ("B", "T", "G", "K"),
        "b": ("B", "T", "G", "K"),
        "beta": ("B", "T", *factor_axis, "H"),
        "log_decay": ("B", "T", "H", "K") if per_channel else ("B", "T", "H"),
        "initial_state": ("B", "H", "K", "V"),
        "mask": ("B", "T"),
        "segment_ids": ("B", "T"),
        "outputs": ("B", "T", "H", "V"),
    }
    sizes = check_shapes(arrays, axes)
    if sizes["H"] % sizes["G"]:
        raise ValueError(f"v has {sizes['H']} heads, not a multiple of the {sizes['G']} of q and k")
    _check_dtypes(arrays)
    if scale is None:
        scale = sizes["K"] ** -0.5
    if jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got shape {list(jnp.shape(scale))}")

    # A known scale costs nothing inside the chunk; a traced one may need a gradient.
    known = not isinstance(scale, jax.Array)
    dtype = arrays["v"].dtype
    # One token's time is all in moving the state, so rounding would gain nothing.
    rounds = precision is None and dtype == jnp.bfloat16 and sizes["T"] > 1
    algebra = Algebra(precision or "highest", rounds)
    inside = (float(scale), dtype) if known else (1.0, state_dtype(arrays))  # or it may overflow
    recurrence = Chunked(inside[0], method, chunk_size, algebra, inside[1])
    outputs, state = evaluate(recurrence, arrays, axes, axis_name)
    return outputs if known else (outputs * scale.astype(outputs.dtype)).astype(dtype), state


def _check_dtypes(arrays: dict[str, jax.Array]) -> None:
    check_dtype(arrays, "q", [jnp.floating], "real floating point")
    dtype = arrays["q"].dtype
    for name in ("k", "v", "a", "b"):
        check_dtype(arrays, name, [dtype], f"{dtype}, like q")
    wanted = "float32" if dtype == jnp.float32 else f"float32 or, like q, {dtype}"
    for name in ("beta", "log_decay", "initial_state"):
        check_dtype(arrays, name, [dtype, jnp.float32], wanted)
