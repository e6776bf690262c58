"""Writes and reads a tree of host arrays with Orbax, in one process, whatever the others do.

Orbax's `save` and `load` are collective, and count their calls. Its handler underneath is not.
"""

import asyncio
import functools
import logging
import operator
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import orbax.checkpoint as ocp
import tensorstore
from etils import epath

# Orbax says these at every save of host arrays.
_ROUTINE = "No jax.Array in TypeHandlerRegistry", "Global object size logging disabled"
logging.getLogger("absl").addFilter(lambda line: not str(line.msg).startswith(_ROUTINE))


class _OwnArrays(ocp.type_handlers.NumpyHandler):
    """Orbax takes NumPy arrays to be the same everywhere, and writes them on the first process."""

    async def serialize(
        self, values: Sequence[Any], infos: Sequence[Any], args: Any = None
    ) -> list:
        async def write(value: np.ndarray, info: Any) -> None:
            spec = ocp.type_handlers.get_json_tspec_write(
                info, True, value.shape, value.shape, value.dtype
            )
            options = {"context": info.ts_context, "transaction": transaction}
            await (await tensorstore.open(spec, create=True, **options)).write(value)

        async with tensorstore.Transaction(atomic=True) as transaction:  # so, one file of data
            await asyncio.gather(*map(write, values, infos))
        return []


def write_tree(folder: epath.Path, tree: Any) -> None:
    folder.mkdir(parents=True)
    _handler().save(folder, args=ocp.args.PyTreeSave(tree))


def read_tree(folder: epath.Path, *branch: str) -> Any:
    """As nested dicts and lists. With the keys of a `branch`, nothing else is read."""
    if not branch:
        return _handler().restore(folder)
    item = functools.reduce(operator.getitem, branch, _handler().metadata(folder).tree)
    item = functools.reduce(lambda inner, key: {key: inner}, reversed(branch), item)
    each = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), item)
    return _handler().restore(folder, args=ocp.args.PyTreeRestore(item, each, partial_restore=True))


def _handler() -> ocp.PyTreeCheckpointHandler:
    registry = ocp.type_handlers.create_type_handler_registry((np.ndarray, _OwnArrays()))
    return ocp.PyTreeCheckpointHandler(
        use_zarr3=True,
        multiprocessing_options=ocp.options.MultiprocessingOptions(primary_host=None),
        type_handler_registry=registry,
    )
