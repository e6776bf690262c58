"""Examples for a task that reads them from files: each host reads its own, ahead of the step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding

from statelab.launch.training.layout import READ, Layout
from statelab.launch.training.trees import size_of, stacked_shapes
from statelab.tasks.base import Task, is_read

BLOCK_BYTES, MOST_STEPS = 2**18, 16  # of a seed's examples on a device, for one compiled call
THREADS, BLOCKS_AHEAD = 2, 4

Keys = Callable[[Array, Array], Array]
"""The keys of a seed's examples at a step."""


def block_shapes(task: Task, layout: Layout, seeds: int, batch: int, once: bool = False) -> Any:
    """[seeds, steps, batch, ...], or None for a task that draws its examples on the device."""
    if not is_read(task):
        return None
    example = jax.eval_shape(lambda: task.sample(jax.random.key(0)))
    steps = 1 if once else BLOCK_BYTES * layout.shards // (batch * size_of(example))
    return stacked_shapes(example, seeds, min(max(steps, 1), MOST_STEPS), batch)


class Feed:
    """A group's blocks of examples. Block b serves the steps from b × `steps`."""

    def __init__(
        self, task: Any, layout: Layout, seeds: Mapping[int, int], keys: Keys, shapes: Any
    ) -> None:
        """`seeds` has each lane that this process holds."""
        self.task, self.seeds, self.shapes = task, seeds, shapes
        self.sharding = NamedSharding(layout.mesh, READ)
        self.size, self.steps = jax.tree.leaves(shapes)[0].shape[:2]
        self.locate = jax.jit(jax.vmap(lambda s, at: jax.vmap(task.locate)(keys(s, at)), (None, 0)))
        self.ahead: Any = None
        self.index, self.current = -2, None

    def at(self, step: int) -> Any:
        """The block that holds this step. Grain's threads go on to those after it."""
        import grain  # it takes a third of a second, which most studies need not pay

        if (index := step // self.steps) not in (self.index, self.index + 1):
            self.close()
            blocks = grain.MapDataset.range(index, 2**31 // self.steps).map(self.block)
            self.ahead = iter(blocks.to_iter_dataset(grain.ReadOptions(THREADS, BLOCKS_AHEAD)))
        if index != self.index:
            self.index, self.current = index, next(self.ahead)
        return self.current

    def block(self, index: int) -> Any:
        steps = np.arange(index * self.steps, (index + 1) * self.steps, dtype=np.int32)
        places = {s: np.asarray(self.locate(np.uint32(s), steps)) for s in {*self.seeds.values()}}

        @functools.cache
        def part(lanes: slice, examples: slice) -> list[np.ndarray]:
            wanted = [places[self.seeds[lane]][:, examples] for lane in range(self.size)[lanes]]
            return jax.tree.leaves(self.task.read(np.stack(wanted)))

        def array(leaf: int, like: Any) -> Array:
            def shard(at: Any) -> np.ndarray:
                return np.asarray(part(at[0], at[2])[leaf], like.dtype)

            return jax.make_array_from_callback(like.shape, self.sharding, shard)

        leaves, structure = jax.tree.flatten(self.shapes)
        return jax.tree.unflatten(structure, [array(*leaf) for leaf in enumerate(leaves)])

    def close(self) -> None:
        if self.ahead is not None:
            self.ahead.close()
