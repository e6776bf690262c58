"""A group's stacked state, seen from one process. Each seed is a lane; none crosses the network.

A process holds all of a lane or, where that is sharded over several, one region of each array.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np

from statelab.launch.training.layout import Layout
from statelab.launch.workdir.shards import Region, everything


class Lanes:
    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.count, me = layout, count, jax.process_index()
        rows = [[device.process_index for device in row] for row in layout.mesh.devices]
        self._rows = [rows[lane * len(rows) // count] for lane in range(count)]
        self.holders = [sorted(set(row)) for row in self._rows]
        self.held = [lane for lane, among in enumerate(self.holders) if me in among]
        # Of the processes that share a seed's batch, one writes its files.
        self.owned = [
            lane for lane, them in enumerate(self.holders) if them[lane % len(them)] == me
        ]

    def is_split(self, lane: int) -> bool:
        return self.layout.sharded and len(self.holders[lane]) > 1

    def region(self, lane: int, shape: tuple[int, ...]) -> Region:
        """What this process holds of one of the lane's arrays. Its devices are neighbours."""
        mine = [at for at, process in enumerate(self._rows[lane]) if process == jax.process_index()]
        region = everything(shape)
        if spec := self.layout.spec(shape):
            each = shape[len(spec) - 1] // self.layout.shards
            region[len(spec) - 1] = mine[0] * each, (mine[-1] + 1) * each
        return region

    def to_host(self, stacked: Any, lanes: Iterable[int]) -> dict[int, Any]:
        """Copies of lanes that this process holds, since the next step reuses the buffers."""
        leaves, structure = jax.tree.flatten(stacked)
        blocks = [self._blocks(leaf) for leaf in leaves]

        def joined(leaf: jax.Array, found: dict[int, dict], lane: int) -> np.ndarray:
            parts = [found[lane][starts] for starts in sorted(found[lane])]
            axis = len(self.layout.spec(leaf.shape[1:])) - 1
            return np.concatenate(parts, axis) if len(parts) > 1 else np.array(parts[0])

        return {
            lane: jax.tree.unflatten(structure, map(joined, leaves, blocks, [lane] * len(leaves)))
            for lane in lanes
        }

    def to_devices(self, lanes: Mapping[int, Any], like: Any) -> Any:
        """The stacked state, from a host tree for each lane that this process holds."""

        def stack(like: Any, *leaves: Any) -> jax.Array:
            held, shape = dict(zip(lanes, leaves, strict=True)), (self.count, *like.shape)

            def part(lane: int, index: tuple[slice, ...]) -> np.ndarray:
                spans = zip(index, like.shape, self.region(lane, like.shape), strict=True)
                within = [slice(*np.subtract(at.indices(n)[:2], r[0])) for at, n, r in spans]
                return held[lane][tuple(within)]

            def block(index: Any) -> np.ndarray:
                return np.stack([part(lane, index[1:]) for lane in range(self.count)[index[0]]])

            return jax.make_array_from_callback(shape, self.layout.sharding(shape), block)

        return jax.tree.map(stack, like, *lanes.values())

    def _blocks(self, leaf: jax.Array) -> dict[int, dict[tuple, np.ndarray]]:
        """Each lane's distinct shards, by where they start."""
        found: dict[int, dict[tuple, np.ndarray]] = {}
        for shard in leaf.addressable_shards:
            span = range(self.count)[shard.index[0]]
            starts = tuple(at.start or 0 for at in shard.index[1:])
            if starts not in found.get(span[0], ()):
                for lane, row in zip(span, np.asarray(shard.data), strict=True):
                    found.setdefault(lane, {})[starts] = row
        return found
