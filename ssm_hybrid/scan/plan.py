"""Which method and tile size to use. Every choice gives the same result; only the speed differs."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

from ssm_hybrid.scan.backend import on_cpu

Method = Literal["sequential", "associative"]

# Large enough for XLA to share an operation between cores, small enough to stay in cache.
_CPU_TILE_FLOATS = 160_000
# The largest K·V for which a CPU is faster token by token.
_TINY_STATE = 32


@dataclasses.dataclass(frozen=True)
class Plan:
    """`rows` sequences go through `chunk` tokens at a time (all rows, if associative)."""

    method: Method
    rows: int
    chunk: int
    tiny: bool = False  # Whether to loop over a chunk's tokens rather than multiply matrices.


def check_choices(method: Method | None, chunk_size: int | None = None) -> None:
    if method not in (None, *get_args(Method)):
        raise ValueError(f"method must be 'sequential', 'associative' or None, got {method!r}")
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, got {chunk_size!r}")


def affine_method(method: Method | None) -> Method:
    """A CPU has too few cores to repay the extra arithmetic of a parallel scan."""
    return method or ("sequential" if on_cpu() else "associative")


def attention_plan(
    state_shape: tuple[int, ...],
    length: int,
    factors: int,
    method: Method | None,
    chunk_size: int | None,
) -> Plan:
    """The plan for `length` tokens that each make `factors` updates to a state [B, H, K, V]."""
    batch, heads, key_size, value_size = state_shape
    width = math.isqrt(key_size * value_size)
    if on_cpu():
        # Work inside a chunk grows with its size, and work on the state shrinks. Few heads need
        # longer chunks, to spread the fixed cost of starting each operation.
        updates = 64 if width > 96 else 32 if width > 32 or batch * heads <= 4 else 16
        chunk = min(chunk_size or _chunk_near(updates // factors, length), length)
        rows = _cpu_rows(batch, heads * max(chunk * factors, width) ** 2)
        tiny = key_size * value_size <= _TINY_STATE and length > 1
        if tiny and method is None and chunk_size is None:
            return Plan("sequential", rows, chunk, tiny=True)
        method = method or "sequential"
    else:
        chunk, rows = min(chunk_size or max(1, 64 // factors), length), batch
        # A large state fills the device by itself, and makes the K×K transitions dear.
        method = method or ("sequential" if math.prod(state_shape) >= 2**21 else "associative")
    return Plan(method, rows if method == "sequential" else batch, chunk)


def stateless_plan(state_shape: tuple[int, ...], length: int, factors: int) -> Plan | None:
    """The plan for a sequence short enough that one chunk with no state is the faster way."""
    batch, heads, key_size, value_size = state_shape
    updates, width = length * factors, math.isqrt(key_size * value_size)
    if not on_cpu():
        return Plan("sequential", batch, length) if length > 1 and updates <= 64 else None
    if length == 1 or updates > 48 or key_size * value_size <= _TINY_STATE:
        return None
    return Plan("sequential", _cpu_rows(batch, heads * updates * max(updates, width)), length)


def _cpu_rows(batch: int, floats_per_row: int) -> int:
    return _divisor_near(_CPU_TILE_FLOATS / floats_per_row, batch)


def _chunk_near(target: int, length: int) -> int:
    """A divisor of `length` if one is close to `target`; else a size that wastes few tokens."""
    target = max(1, target)
    divisor = _divisor_near(target, length)
    if 0.7 * target <= divisor <= 1.5 * target:
        return divisor
    return math.ceil(length / math.ceil(length / target))


def _divisor_near(target: float, n: int) -> int:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return min(small + [n // d for d in small], key=lambda d: abs(math.log(d / target)))
