"""Which method and tile size to use. Every choice gives the same result; only the speed differs."""

import dataclasses
import math
import numbers
from typing import Literal, get_args

import jax

from ssm_hybrid.scan.backend import on_cpu

Method = Literal["sequential", "associative"]

# Large enough for XLA to share an operation between cores, small enough to stay in cache.
_CPU_TILE_FLOATS = 160_000
# The largest K·V for which a CPU is faster token by token.
_TINY_STATE = 32
# States of this many entries keep an accelerator busy for longer than a kernel takes to launch.
_FILLING_STATE = 2**20
# Of the keys in an accelerator's tile, by whether gates are per channel, which takes more scratch.
_TILE_ENTRIES = {False: 2**26, True: 2**21}
_SELECTIVE_STATES = 2**23  # Numbers in a chunk's states.


@dataclasses.dataclass(frozen=True)
class Plan:
    """Tiles of `rows` sequences and `span` tokens. A tile is one chunk, unless it has `pieces`."""

    rows: int
    span: int
    pieces: int = 0
    chunk: int = 0
    tiny: bool = False  # Whether to loop over a tile's tokens rather than multiply matrices.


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
    by_channel: bool = False,
) -> Plan:
    """The plan for `length` tokens that each make `factors` updates to a state [B, H, K, V]."""
    batch, heads, key_size, value_size = state_shape
    width = math.isqrt(key_size * value_size)
    if length == 1:
        return Plan(batch, 1)
    if not on_cpu():
        # Long chunks take more scratch, and pay only where launches would set the pace.
        long = width > 96 and not by_channel and math.prod(state_shape) < _FILLING_STATE
        updates = 128 if long else 64 if width > 24 else 16
        chunk = min(chunk_size or _chunk_near(updates // factors, length), length)
        chunks, entries = math.ceil(length / chunk), batch * heads * length * factors * width
        spans = min(chunks, math.ceil(entries / _TILE_ENTRIES[by_channel]))
        chunks = math.ceil(chunks / spans)
        pieces = _pieces(math.prod(state_shape), chunks, method)
        return Plan(batch, min(chunks * chunk, length), pieces, chunk)
    # Work inside a chunk grows with its size, and work on the state shrinks. Few heads need
    # longer chunks, to spread the fixed cost of starting each operation.
    updates = 64 if width > 96 else 32 if width > 32 or batch * heads <= 4 else 16
    chunk = min(chunk_size or _chunk_near(updates // factors, length), length)
    if method == "associative":
        return Plan(batch, length, math.ceil(length / chunk), chunk)
    tiny = key_size * value_size <= _TINY_STATE and method is None and chunk_size is None
    return Plan(_cpu_rows(batch, heads * max(chunk * factors, width) ** 2), chunk, tiny=tiny)


def _pieces(state_size: int, chunks: int, method: Method | None) -> int:
    """Pieces take five sweeps in place of two, so they must be many to pay.

    Under `vmap` the state is larger than it looks, so they are kept for long sequences.
    """
    if method is not None:
        return chunks if method == "associative" else 1
    wanted = min(_FILLING_STATE / state_size, chunks / 16)
    return math.ceil(chunks / math.ceil(chunks / wanted)) if wanted >= 4 else 1


def stateless_plan(state_shape: tuple[int, ...], length: int, factors: int) -> Plan | None:
    """The plan for a sequence short enough that one chunk with no state is the faster way."""
    batch, heads, key_size, value_size = state_shape
    updates, width = length * factors, math.isqrt(key_size * value_size)
    if not on_cpu():
        return Plan(batch, length) if length > 1 and updates <= 64 else None
    if length == 1 or updates > 48 or key_size * value_size <= _TINY_STATE:
        return None
    return Plan(_cpu_rows(batch, heads * updates * max(updates, width)), length)


def selective_plan(state_shape: tuple[int, ...], length: int, chunk_size: int | None) -> Plan:
    """About as many states are held within a chunk as between chunks, or on an accelerator more."""
    batch, *sizes = state_shape
    chunk = math.isqrt(length) // 2
    if not on_cpu():
        chunk = max(chunk, _SELECTIVE_STATES // math.prod(state_shape))
    chunk = min(chunk_size or _chunk_near(chunk, length), length)
    return Plan(_cpu_rows(batch, math.prod(sizes)) if on_cpu() else batch, chunk)


def _cpu_rows(batch: int, floats_per_row: int) -> int:
    """Every device that may hold a part of the batch gets some of each tile's rows."""
    mesh = jax.sharding.get_abstract_mesh()
    devices = jax.device_count() if mesh.empty else math.prod(mesh.shape[a] for a in mesh.auto_axes)
    ways = math.gcd(batch, devices)
    return ways * _divisor_near(_CPU_TILE_FLOATS / floats_per_row / ways, batch // ways)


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
