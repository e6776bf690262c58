"""Draws a task's examples on the device, and writes them as a TFDS dataset."""

import functools
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array

from statelab.data import tfds
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.training.keys import derive_key
from statelab.launch.training.precision import EXACT
from statelab.tasks.base import Task, in_split

AT_ONCE = 256


def export_task(request: Request, out: Path, seed: int, counts: Mapping[str, int]) -> None:
    """The dataset appears whole or not at all. An example depends on its seed, split and index."""
    plan = make_plan(request)
    job, out = plan.jobs[0], out.expanduser().resolve()
    if (task := job.cell.task) is None:
        raise InputError(f"arm {job.cell.arm!r} of study {plan.study.name!r} has no task to export")
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} already holds something; choose another --out")
    like = _fields(jax.eval_shape(task.sample, jax.random.key(0)))
    needed = sum(counts.values()) * sum(x.size * x.dtype.itemsize for x in like.values())
    out.parent.mkdir(parents=True, exist_ok=True)
    if needed > shutil.disk_usage(out.parent).free:
        raise InputError(f"{needed / 2**30:,.0f} GiB of examples do not fit in {out.parent}")
    splits = {
        split: functools.partial(_examples, task, seed, split, count)
        for split, count in counts.items()
        if count
    }
    about = {"study": plan.study.name, "arm": job.cell.arm, "seed": seed, "config": plan.settings}
    name = "statelab_" + re.sub("[^a-z0-9]+", "_", plan.study.name.lower())
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=f".{out.name}.") as draft:
        try:
            tfds.write(Path(draft), name, like, splits, about).replace(out)
        except ValueError as error:
            raise InputError(str(error)) from error


def _examples(task: Task, seed: int, split: str, count: int) -> Iterator[dict[str, np.ndarray]]:
    key = derive_key(seed, f"export {split}")
    for first in range(0, count, AT_ONCE):
        batch = jax.device_get(_draw(in_split(task, split), key, first))
        for index in range(min(AT_ONCE, count - first)):
            yield {name: values[index] for name, values in batch.items()}


@jax.jit
@jax.default_matmul_precision(EXACT)
def _draw(task: Task, key: Array, first: int) -> dict[str, Array]:
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, first + np.arange(AT_ONCE))
    return _fields(jax.vmap(task.sample)(keys))


def _fields(example: Any) -> dict[str, Any]:
    """Named by their place in the example, such as `tokens`, or `0` and `1` for a plain pair."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="_") or "example": leaf
        for path, leaf in jax.tree.leaves_with_path(example)
    }
