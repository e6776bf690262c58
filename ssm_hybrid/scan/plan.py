"""Which method and tile size to use. Every choice gives the same result; only the speed differs."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

import jax

Method = Literal["sequential", "associative"]


@dataclasses.dataclass(frozen=True)
class Plan:
    """`rows` sequences go through `chunk` tokens at a time (all rows, if associative)."""

    method: Method
    rows: int
    chunk: int


def check_choices(method: Method | None, chunk_size: int | None = None) -> None:
    if method not in (None, *get_args(Method)):
        raise ValueError(f"method must be 'sequential', 'associative' or None, got {method!r}")
    if chunk_size is not None and not (isinstance(chunk_size, numbers.Integral) and chunk_size > 0):
        raise ValueError(f"chunk_size must be a positive integer or None, got {chunk_size!r}")


def affine_method(method: Method | None) -> Method:
    """A CPU has too few cores to repay the extra arithmetic of a parallel scan."""
    return method or ("sequential" if jax.default_backend() == "cpu" else "associative")


def attention_plan(
    state_shape: tuple[int, ...],
    length: int,
    factors: int,
    per_channel: bool,
    method: Method | None,
    chunk_size: int | None,
) -> Plan:
    """The plan for `length` tokens of `factors` rank-one updates to a state [B, H, K, V]."""
    batch, heads, key_size, value_size = state_shape
    if jax.default_backend() != "cpu":
        # A large state fills the device by itself, and makes the K×K transitions dear.
        method = method or ("sequential" if math.prod(state_shape) >= 2**21 else "associative")
        return Plan(method, batch, min(chunk_size or _even_chunk(length, 64 // factors), length))
    width = math.isqrt(key_size * value_size)
    chunk = min(chunk_size or _even_chunk(length, (16 if width <= 64 else 32) // factors), length)
    floats_per_row = heads * max(chunk * factors, width) * max(chunk * factors, width)
    rows = batch if chunk == length == 1 else _largest_divisor(batch, 2**15 // floats_per_row)
    return Plan(method or "sequential", batch if method == "associative" else rows, chunk)


def _even_chunk(length: int, target: int) -> int:
    """A size near `target` that leaves the last chunk nearly full."""
    return math.ceil(length / max(1, round(length / max(1, target))))


def _largest_divisor(n: int, limit: int) -> int:
    return next(d for d in range(max(1, min(n, limit)), 0, -1) if n % d == 0)
