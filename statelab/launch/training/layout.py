"""Where a group's states and batches lie on a ("seed", "data") mesh, and who joins their parts."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

SMALLEST_SHARDED = 2**14  # numbers in an array; smaller ones are not worth a collective
READ = P("seed", None, "data")  # of examples from the host, [seeds, steps, batch, ...]


@dataclasses.dataclass(frozen=True)
class Layout:
    """By default each device runs alone on its part of the batch, and gradients are averaged."""

    mesh: Mesh
    joint: bool = False  # XLA divides one program for the whole batch, as batch statistics need
    sharded: bool = False  # with `joint`: so are the parameters and the optimiser's state

    @property
    def shards(self) -> int:
        return self.mesh.shape["data"]

    def spec(self, shape: tuple[int, ...]) -> tuple[str | None, ...]:
        """For an array of one seed's state: its longest axis that divides, if it is sharded."""
        if not self.sharded or math.prod(shape) < SMALLEST_SHARDED:
            return ()
        axes = [axis for axis, size in enumerate(shape) if size % self.shards == 0]
        return (*[None] * max(axes, key=shape.__getitem__), "data") if axes else ()

    def sharding(self, shape: tuple[int, ...]) -> NamedSharding:
        """For a stack of such arrays."""
        return NamedSharding(self.mesh, P("seed", *self.spec(shape[1:])))

    def over_seeds(
        self, function: Callable[..., Any], stacked: Any, read: Any, *shared: Any
    ) -> Any:
        """`function(one, read, *shared)` for each seed."""

        def each(stacked: Any, read: Any, shared: tuple) -> Any:
            if len(jax.tree.leaves(stacked)[0]) > 1:
                axis = "seed" if self.joint else None
                return jax.vmap(lambda *a: function(*a, *shared), spmd_axis_name=axis)(
                    stacked, read
                )
            # XLA's CPU sums run several times slower under an axis of length one.
            alone = function(*jax.tree.map(lambda x: x[0], (stacked, read)), *shared)
            return jax.tree.map(lambda x: x[None], alone)

        if self.joint:
            return each(stacked, read, shared)
        # Unchecked, so that users' models need not mark which of their values vary by device.
        specs: Any = {"in_specs": (P("seed"), READ, P()), "out_specs": P("seed")}
        return jax.shard_map(each, mesh=self.mesh, check_vma=False, **specs)(stacked, read, shared)

    def own(self, whole: Array) -> Array:
        """What the program sees of an array that has a row for each example."""
        return whole if self.joint else whole.reshape(self.shards, -1)[lax.axis_index("data")]

    def in_slices(self, tree: Any, slices: int) -> Any:
        """[slices, examples, ...], so that each device has a part of each slice."""

        def cut(x: Array) -> Array:
            parts = x.reshape(self.shards if self.joint else 1, slices, -1, *x.shape[1:])
            return self._placed(lax.collapse(parts.swapaxes(0, 1), 1, 3), None, "data")

        return jax.tree.map(cut, tree)

    def by_example(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: self._placed(x, "data"), tree)

    def like_weights(self, tree: Any) -> Any:
        return jax.tree.map(lambda x: self._placed(x, *self.spec(x.shape)), tree)

    def mean(self, tree: Any) -> Any:
        """Of what each device has found on its own examples."""
        return tree if self.joint or self.shards == 1 else lax.pmean(tree, "data")

    def _placed(self, x: Array, *spec: str | None) -> Array:
        if not self.joint:
            return x
        return lax.with_sharding_constraint(x, NamedSharding(self.mesh, P(*spec)))
