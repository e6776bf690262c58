"""Which seeds a run has."""

import numbers
import re
from collections.abc import Iterable
from typing import Any

from statelab.launch.errors import InputError

MAX_SEED = 2**32 - 1  # jax.random.key wraps beyond this
MAX_SEEDS = 10_000


def parse_seeds(text: str) -> list[int | range]:
    """From words such as 0-4 or 7,9."""
    seeds: list[int | range] = []
    for part in text.split(","):
        match = re.fullmatch(r"\s*(\d{1,30})(?:-(\d{1,30}))?\s*", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise _bad_seeds(part)
        seeds.append(range(int(match[1]), int(match[2]) + 1) if match[2] else int(match[1]))
    return seeds


def each_once(seeds: Iterable[Any]) -> tuple[int, ...]:
    """In order, with the stretches written out."""
    found: set[int] = set()
    for part in seeds:
        if not isinstance(part, range | numbers.Integral):
            raise _bad_seeds(part)
        for seed in part if isinstance(part, range) else [int(part)]:
            if not 0 <= seed <= MAX_SEED:
                raise _bad_seeds(seed)
            found.add(seed)
            if len(found) > MAX_SEEDS:
                raise InputError(f"the seeds are too many: the limit is {MAX_SEEDS}")
    if not found:
        raise _bad_seeds("")
    return tuple(sorted(found))


def _bad_seeds(given: Any) -> InputError:
    return InputError(
        f"bad seeds {given!r}: give whole numbers from 0 to {MAX_SEED}, as in 0-4 or 7,9"
    )
