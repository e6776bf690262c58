"""A group's stacked state, seen from one process. Each seed is a lane; none crosses the network."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec


class Lanes:
    def __init__(self, mesh: Mesh, count: int) -> None:
        self.count, self.sharding = count, NamedSharding(mesh, PartitionSpec("seed"))
        rows = [sorted({device.process_index for device in row}) for row in mesh.devices]
        holders = [rows[lane * len(rows) // count] for lane in range(count)]
        me = jax.process_index()
        self.held = [lane for lane, among in enumerate(holders) if me in among]
        # Of the processes that share a seed's batch, one writes its files.
        self.owned = [lane for lane, among in enumerate(holders) if among[lane % len(among)] == me]

    def to_host(self, stacked: Any, lanes: Iterable[int]) -> dict[int, Any]:
        """Copies of lanes that this process holds, since the next step reuses the buffers."""
        leaves, structure = jax.tree.flatten(stacked)
        rows = [self._rows(leaf) for leaf in leaves]
        return {
            lane: jax.tree.unflatten(
                structure, (np.array(shard[at]) for shard, at in (r[lane] for r in rows))
            )
            for lane in lanes
        }

    def to_devices(self, lanes: Mapping[int, Any]) -> Any:
        """The stacked state, from a host tree for each lane that this process holds."""

        def stack(*leaves: Any) -> jax.Array:
            rows = dict(zip(lanes, leaves, strict=True))

            def block(index: Any) -> np.ndarray:
                return np.stack([rows[lane] for lane in range(self.count)[index[0]]])

            shape = (self.count, *np.shape(leaves[0]))
            return jax.make_array_from_callback(shape, self.sharding, block)

        return jax.tree.map(stack, *lanes.values())

    def _rows(self, leaf: jax.Array) -> dict[int, tuple[np.ndarray, int]]:
        rows: dict[int, tuple[np.ndarray, int]] = {}
        for shard in leaf.addressable_shards:
            span = range(self.count)[shard.index[0]]
            if span[0] not in rows:  # the other devices along the data axis hold the same
                block = np.asarray(shard.data)
                rows |= {lane: (block, at) for at, lane in enumerate(span)}
        return rows
