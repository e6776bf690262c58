"""One seed's checkpoints, as host arrays, so that they open on any devices."""

import logging
import os
import re
import uuid
from typing import Any

import jax
import numpy as np
from etils import epath
from orbax.checkpoint import v1 as ocp

from statelab.launch.analysis.seals import fingerprint
from statelab.launch.devices import on_leader
from statelab.launch.errors import InputError

KEPT = 2
log = logging.getLogger("statelab")


def save(folder: epath.Path, step: int, state: Any) -> None:
    """Every process calls this together. Older checkpoints go only once the new one is complete."""
    root = folder / "checkpoints"

    def clear_the_way() -> None:
        root.mkdir(parents=True, exist_ok=True)
        for path in _listing(root):  # what a killed save left, and damaged ones passed over
            if not path.name.isdigit() or int(path.name) >= step:
                path.rmtree()

    on_leader(clear_the_way)
    try:
        ocp.save(root / str(step), {"state": state, "sha256": _checksum(state)})
    except Exception as error:  # Orbax and TensorStore report a full disk with several types
        raise OSError(f"cannot save a checkpoint in {root}: {_cause(error)}") from error
    if jax.process_index() == 0:
        for path in _newest_first(folder)[KEPT:]:
            path.rmtree()


def restore(folder: epath.Path, like: Any) -> Any | None:
    """The newest sound checkpoint, or None if there is none. `like` gives shapes and dtypes."""
    for path in _newest_first(folder):
        try:
            return _load(path, like)
        except InputError as error:
            log.warning("%s; falling back to the state before it", error)
    return None


def restore_step(folder: epath.Path, step: int, like: Any) -> Any:
    return _load(folder / "checkpoints" / str(step), like)


def _load(path: epath.Path, like: Any) -> Any:
    state = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
    try:
        with _this_process_alone():
            saved = ocp.load(path, {"state": state, "sha256": np.empty(32, np.uint8)})
    except Exception as error:  # as many types as there are ways to damage a file
        raise InputError(f"checkpoint {path} is damaged ({_cause(error)})") from error
    if not np.array_equal(saved["sha256"], _checksum(saved["state"])):
        raise InputError(f"checkpoint {path} is damaged (its checksum does not match)")
    return saved["state"]


def _newest_first(folder: epath.Path) -> list[epath.Path]:
    paths = [path for path in _listing(folder / "checkpoints") if path.name.isdigit()]
    return sorted(paths, key=lambda path: -int(path.name))


def _listing(root: epath.Path) -> list[epath.Path]:
    return list(root.iterdir()) if root.exists() else []  # a bucket has no empty folders


def _checksum(state: Any) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint(state)), np.uint8)


def _cause(error: Exception) -> str:
    """The system's own words where TensorStore quotes an errno, or else the first line."""
    if code := re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error)):
        return os.strerror(int(code[1] or code[2]))
    return (str(error) or type(error).__name__).splitlines()[0][:200]


def _this_process_alone() -> ocp.Context:
    context, me = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host = me
    context.multiprocessing.active_processes = {me}
    context.multiprocessing.barrier_sync_key_prefix = uuid.uuid4().hex
    return context
