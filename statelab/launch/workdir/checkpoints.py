"""One seed's checkpoints: host arrays, so that they open on any devices, and any process may write.

Orbax works on a local disk. A bucket gets each file once, and last the list of their hashes.
"""

import contextlib
import json
import logging
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from statelab.data.files import file_digest, is_remote, write_file, write_json
from statelab.launch.errors import InputError
from statelab.launch.workdir import arrays
from statelab.launch.workdir.seals import fingerprint

HASHES = "files.json"
log = logging.getLogger("statelab")


class Damaged(InputError):
    """Proof that a checkpoint is corrupt or was never finished. No other error is taken for it."""


def save(folder: epath.Path, step: int, state: Any) -> None:
    path = folder / "checkpoints" / str(step)
    with _explained(f"cannot save a checkpoint in {path.parent}"):
        if path.exists():
            with contextlib.suppress(Damaged):
                _load(path, state)
                return  # a sound one is never replaced
        with _draft_of(path) as draft:
            arrays.write_tree(draft / "state", {"state": state, "sha256": _checksum(state)})
            hashes = {name: file_digest(draft / name) for name in _files_in(draft)}
            write_json(draft / HASHES, hashes)
            _publish(draft, path, [*hashes, HASHES])


def prune(folder: epath.Path, newest: int, previous: int) -> None:
    """Once the checkpoint at `newest` is saved, delete the older ones except `previous`."""
    for path in _listing(folder):
        named = re.fullmatch(r"(\d+)(\..*tmp.*)?", path.name)  # a killed save leaves the second
        if named and (named[2] or previous != int(named[1]) < newest):
            path.rmtree()


def restore(folder: epath.Path, like: Any) -> Any | None:
    """The newest sound checkpoint, or None if there is none. `like` gives shapes and dtypes."""
    steps = [int(path.name) for path in _listing(folder) if re.fullmatch("[0-9]+", path.name)]
    for step in sorted(steps, reverse=True):
        try:
            return restore_step(folder, step, like)
        except Damaged as error:
            log.warning("%s; falling back to the state before it", error)
    return None


def restore_step(folder: epath.Path, step: int, like: Any) -> Any:
    path = folder / "checkpoints" / str(step)
    with _explained(f"cannot read checkpoint {path}, which is kept"):
        return _load(path, like)


def save_snapshot(folder: epath.Path, step: int, variables: Any) -> None:
    """Parameters that later checkpoints do not displace."""
    save(folder / f"snapshot-{step}", step, variables)


def restore_snapshot(folder: epath.Path, step: int, like: Any) -> Any:
    return restore_step(folder / f"snapshot-{step}", step, like)


def _draft_of(path: epath.Path) -> contextlib.AbstractContextManager[epath.Path]:
    if is_remote(path):
        return _scratch()
    path.parent.mkdir(parents=True, exist_ok=True)
    return _scratch(dir=path.parent, prefix=f"{path.name}.tmp")


@contextlib.contextmanager
def _scratch(**where: Any) -> Iterator[epath.Path]:
    with tempfile.TemporaryDirectory(**where) as folder:
        yield epath.Path(folder) / "checkpoint"  # made anew, with the usual permissions


def _publish(draft: epath.Path, path: epath.Path, names: list[str]) -> None:
    if is_remote(path):
        for name in names:
            write_file(path / name, (draft / name).read_bytes())
        return
    if path.exists():
        shutil.rmtree(path)
    draft.rename(path)


def _load(path: epath.Path, like: Any) -> Any:
    with _verified(path) as source:
        saved = arrays.read_tree(source / "state")
    found, wanted = _by_name(saved["state"]), _by_name(like)
    for name in {**wanted, **found}:
        there, here = (_describe(leaves.get(name)) for leaves in (found, wanted))
        if there != here:
            raise InputError(
                f"checkpoint {path} was written by a model of another shape: "
                f"{name} is {there} there, {here} here"
            )
    state = jax.tree.unflatten(jax.tree.structure(like), [found[name] for name in wanted])
    if not np.array_equal(saved["sha256"], _checksum(state)):
        raise Damaged(f"checkpoint {path} is damaged (its checksum does not match)")
    return state


@contextlib.contextmanager
def _verified(path: epath.Path) -> Iterator[epath.Path]:
    """A folder for Orbax to read, whose files are the ones that were saved."""

    def damaged(reason: str) -> Damaged:
        return Damaged(f"checkpoint {path} is damaged ({reason})")

    if (listed := _read(path / HASHES)) is None:
        try:
            yield path  # of format 1, or unfinished
        except Exception as error:
            if _read(path / "commit_success.txt") is None:
                raise damaged("it is incomplete") from error
            if re.match("DATA_LOSS|OUT_OF_RANGE", str(error)):  # a wrong checksum, a short file
                raise damaged(_cause(error)) from error
            raise
        return
    try:
        hashes = json.loads(listed)
    except ValueError as error:
        raise damaged(f"{HASHES} is not JSON") from error
    with _scratch() if is_remote(path) else contextlib.nullcontext(path) as source:
        for name, expected in hashes.items():
            if not re.fullmatch(r"(\w[\w.]*/)*\w[\w.]*", name):
                raise damaged(f"{HASHES} lists {name!r}")
            try:
                if source != path:
                    write_file(source / name, (path / name).read_bytes())
                if file_digest(source / name) != expected:
                    raise damaged(f"{name} has changed")
            except FileNotFoundError as error:
                raise damaged(f"{name} is missing") from error
        yield source


@contextlib.contextmanager
def _explained(what: str) -> Iterator[None]:
    """Orbax, TensorStore and the storage clients each fail with types of their own."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise OSError(f"{what}: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    quoted = re.search(r"os_error_code='(\d+)'|OS error (\d+)", str(error))  # by TensorStore
    if code := int(quoted[1] or quoted[2]) if quoted else getattr(error, "errno", None):
        return os.strerror(code)
    return (str(error) or type(error).__name__).splitlines()[0][:200]


def _listing(folder: epath.Path) -> list[epath.Path]:
    try:
        return list((folder / "checkpoints").iterdir())
    except Exception:  # with TensorFlow installed, a missing folder is an error of its own kind
        if (folder / "checkpoints").exists():
            raise
        return []


def _read(file: epath.Path) -> bytes | None:
    """`exists` would also say no for a file that it may not, or cannot, reach."""
    try:
        return file.read_bytes()
    except FileNotFoundError:
        return None


def _files_in(folder: epath.Path) -> list[str]:
    return [p.relative_to(folder).as_posix() for p in Path(folder).rglob("*") if p.is_file()]


def _checksum(state: Any) -> np.ndarray:
    return np.frombuffer(bytes.fromhex(fingerprint(state)), np.uint8)


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(at, simple=True, separator="/"): leaf for at, leaf in leaves}


def _describe(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
