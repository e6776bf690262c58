"""How many seeds, and how many examples of each, a device takes at once."""

import math
from collections.abc import Callable
from typing import NamedTuple

import humanize

from statelab.launch.errors import InputError


class Share(NamedTuple):
    seeds: int
    examples: int  # fewer than the device's part of the batch, if gradients are accumulated


def largest_share(
    wanted: Share,
    seeds: int,
    batch: int,
    memory: Callable[[Share], float],
    available: float,
    whole_batch: bool = False,
) -> tuple[Share, float]:
    """The most, up to `wanted`, of a device's `seeds` and `batch` that fits; and its bytes.

    `memory` is infinite for a share that the compiler refuses, which does not say by how much.
    """
    while True:
        even_groups = math.ceil(seeds / math.ceil(seeds / wanted.seeds))
        share = Share(even_groups, divisor_up_to(wanted.examples, batch))
        if (needed := memory(share)) <= available and needed < math.inf:
            return share, needed
        if whole_batch and share.seeds == 1:
            raise InputError(
                f"a model that keeps batch statistics takes its batch whole, which needs more than "
                f"a device's {readable(available)}; lower the batch or the model's size"
            )
        if share == (1, 1):
            raise InputError(
                f"{_too_much(needed, available)}; lower the model's or the task's size"
            )
        # Seeds give way first, since groups repeat no work, and slices add up gradients.
        field = "seeds" if share.seeds > 1 else "examples"
        part = available / needed if needed < math.inf else 1 / 2
        wanted = share._replace(**{field: max(1, int(part * getattr(share, field)))})


def divisor_up_to(most: int, n: int) -> int:
    small = [d for d in range(1, math.isqrt(n) + 1) if n % d == 0]
    return max(d for d in small + [n // d for d in small] if d <= max(most, 1))


def readable(size: float) -> str:
    return humanize.naturalsize(size, binary=True)


def _too_much(needed: float, available: float) -> str:
    if needed == math.inf:
        return "the compiler finds no room for even one example of one seed"
    return f"one example of one seed needs {readable(needed)}, of a device's {readable(available)}"
