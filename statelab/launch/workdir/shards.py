"""A checkpoint in parts, one from each process that holds some of a seed's arrays."""

import collections
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from etils import epath

REGIONS = "regions.json"

Region = list[tuple[int, int]]
"""Where a block starts and stops along each axis of its array."""

RegionOf = Callable[[tuple[int, ...]], Region]
"""The region that a process holds of an array of this shape."""


class Part(NamedTuple):
    attempt: int  # when the run began, so that two runs' parts are never mixed
    number: int
    total: int
    like: Any  # the whole arrays' shapes
    region: RegionOf

    @property
    def name(self) -> str:
        return f"part-{self.attempt}-{self.number}-of-{self.total}"


def everything(shape: tuple[int, ...]) -> Region:
    return [(0, size) for size in shape]


def complete_parts(path: epath.Path, last_file: str) -> list[epath.Path]:
    """Those of the latest attempt that wrote them all, or none."""
    attempts = collections.defaultdict(list)
    for file in path.glob(f"part-*/{last_file}"):
        if named := re.fullmatch(r"part-(\d+)-\d+-of-(\d+)", file.parent.name):
            attempts[int(named[1]), int(named[2])].append(file.parent)
    whole = [key for key, parts in attempts.items() if len(parts) == key[1]]
    return sorted(attempts[max(whole)]) if whole else []


def assemble(
    wanted: Mapping[str, Region],
    held: Mapping[epath.Path, Mapping[str, Region]],
    read: Callable[[epath.Path], Mapping[str, np.ndarray]],
) -> dict[str, np.ndarray]:
    """The wanted blocks. It reads one part at a time, and only those that add something."""
    blocks: dict[str, np.ndarray] = {}
    copied: set[tuple] = set()
    # Every part has the unsharded arrays, so start with one that is needed anyway.
    shared = {
        part: {n: _overlap(r, has[n]) for n, r in wanted.items()} for part, has in held.items()
    }
    for part in sorted(held, key=lambda part: -sum(r is not None for r in shared[part].values())):
        new = {(name, region) for name, region in shared[part].items() if region is not None}
        if new := new - copied:
            arrays = read(part)
            for name, region in new:
                if name not in blocks:
                    blocks[name] = np.empty([b - a for a, b in wanted[name]], arrays[name].dtype)
                source = arrays[name][_within(region, held[part][name])]
                blocks[name][_within(region, wanted[name])] = source
            copied |= new
    return blocks


def cut(array: np.ndarray, region: Region) -> np.ndarray:
    return np.asarray(array[tuple(slice(*span) for span in region)])


def _overlap(one: Region, other: Region) -> tuple | None:
    spans = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    empty = any(start == stop for start, stop in one)
    return spans if empty or all(start < stop for start, stop in spans) else None


def _within(region: tuple, outer: Region) -> tuple[slice, ...]:
    return tuple(slice(a - at, b - at) for (a, b), (at, _) in zip(region, outer, strict=True))
