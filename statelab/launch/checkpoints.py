"""One seed's checkpoints, as host arrays, so that they open on any devices."""

import errno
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


class Damaged(InputError):
    """A checkpoint's files are missing or corrupt."""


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
        except Damaged as error:
            log.warning("%s; falling back to the state before it", error)
    return None


def restore_step(folder: epath.Path, step: int, like: Any) -> Any:
    return _load(folder / "checkpoints" / str(step), like)


def save_snapshot(folder: epath.Path, step: int, variables: Any) -> None:
    """Parameters that later checkpoints do not displace."""
    save(folder / f"snapshot-{step}", step, variables)


def restore_snapshot(folder: epath.Path, step: int, like: Any) -> Any:
    return restore_step(folder / f"snapshot-{step}", step, like)


def _load(path: epath.Path, like: Any) -> Any:
    state = jax.tree.map(lambda leaf: np.empty(leaf.shape, leaf.dtype), like)
    try:
        with _this_process_alone():
            saved = ocp.load(path, {"state": state, "sha256": np.empty(32, np.uint8)})
    except Exception as error:  # as many types as there are ways to damage a file
        if _is_passing(error):
            raise OSError(f"cannot read checkpoint {path}: {_cause(error)}") from error
        raise Damaged(f"checkpoint {path} is damaged ({_cause(error)})") from error
    if not np.array_equal(saved["sha256"], _checksum(saved["state"])):
        raise Damaged(f"checkpoint {path} is damaged (its checksum does not match)")
    if jax.tree.map(np.shape, saved["state"]) != jax.tree.map(np.shape, state):
        raise InputError(f"checkpoint {path} was written by a model of another shape")
    return saved["state"]


def _newest_first(folder: epath.Path) -> list[epath.Path]:
    paths = [path for path in _listing(folder / "checkpoints") if path.name.isdigit()]
    return sorted(paths, key=lambda path: -int(path.name))


def _listing(root: epath.Path) -> list[epath.Path]:
    return list(root.iterdir()) if root.exists() else []  # a bucket has no empty folders


def _checksum(state: Any) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint(state)), np.uint8)


def _errno(error: Exception) -> int | None:
    """TensorStore raises ValueError, and quotes the errno in its text."""
    quoted = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))
    return int(quoted[1] or quoted[2]) if quoted else getattr(error, "errno", None)


def _is_passing(error: Exception) -> bool:
    """Whether the storage failed, which says nothing against the checkpoint."""
    outage = re.search(
        "UNAVAILABLE|DEADLINE_EXCEEDED|PERMISSION_DENIED|UNAUTHENTICATED", str(error)
    )
    return bool(outage) or _errno(error) not in (None, errno.ENOENT)


def _cause(error: Exception) -> str:
    if code := _errno(error):
        return os.strerror(code)
    return (str(error) or type(error).__name__).splitlines()[0][:200]


def _this_process_alone() -> ocp.Context:
    context, me = ocp.Context(), jax.process_index()
    context.multiprocessing.primary_host = me
    context.multiprocessing.active_processes = {me}
    context.multiprocessing.barrier_sync_key_prefix = uuid.uuid4().hex
    return context
