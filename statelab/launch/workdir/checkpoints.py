"""One seed's checkpoints: host arrays, so that they open on any devices, and any process may write.

Orbax works on a local disk. A bucket gets each file once, and last the list of their hashes.
"""

import contextlib
import hashlib
import json
import logging
import math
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

from statelab.data.files import file_digest, in_parallel, is_remote, write_file, write_json
from statelab.launch.errors import InputError
from statelab.launch.workdir import arrays
from statelab.launch.workdir.migrations import ADDED_TO_CHECKPOINTS
from statelab.launch.workdir.seals import fingerprint
from statelab.launch.workdir.shards import (
    REGIONS,
    Part,
    Region,
    RegionOf,
    assemble,
    complete_parts,
    cut,
    everything,
)

HASHES = "files.json"
log = logging.getLogger("statelab")


class Damaged(InputError):
    """Proof that a checkpoint is corrupt or was never finished. No other error is taken for it."""


def save(folder: epath.Path, step: int, state: Any, part: Part | None = None) -> None:
    """With a `part`, the arrays are this process's regions of them."""
    path = folder / "checkpoints" / str(step)
    with _explained(f"cannot save a checkpoint in {path.parent}"):
        if not part and path.exists():
            with contextlib.suppress(Damaged):
                _load(path, state)
                return  # a sound one is never replaced
        with _draft_of(path := path / part.name if part else path) as draft:
            arrays.write_tree(draft / "state", {"state": state, "sha256": _checksum(state)})
            if part:
                like = _by_name(part.like).items()
                regions = {n: {"is": _describe(x), "region": part.region(x.shape)} for n, x in like}
                write_json(draft / REGIONS, regions)
            hashes = {name: file_digest(draft / name) for name in _files_in(draft)}
            write_json(draft / HASHES, hashes)
            _publish(draft, path, [*hashes, HASHES])


def prune(folder: epath.Path, newest: int, previous: int) -> None:
    """Once all of the checkpoint at `newest` is saved, delete the older ones except `previous`."""
    path = folder / "checkpoints" / str(newest)
    if not ((path / HASHES).exists() or complete_parts(path, HASHES)):
        return  # the last process to finish its part will
    for path in _listing(folder):
        named = re.fullmatch(r"(\d+)(\..*tmp.*)?", path.name)  # a killed save leaves the second
        if named and (named[2] or previous != int(named[1]) < newest):
            with contextlib.suppress(FileNotFoundError):  # two may finish together
                path.rmtree()


def restore(
    folder: epath.Path, like: Any, region: RegionOf = everything, last: float = math.inf
) -> Any | None:
    """The newest sound checkpoint up to step `last`, or None. `like` gives shapes and dtypes."""
    steps = [int(path.name) for path in _listing(folder) if re.fullmatch("[0-9]+", path.name)]
    for step in sorted((step for step in steps if step <= last), reverse=True):
        try:
            return restore_step(folder, step, like, region)
        except Damaged as error:
            log.warning("%s; falling back to the state before it", error)
    return None


def restore_step(
    folder: epath.Path, step: int, like: Any, region: RegionOf = everything, field: str = ""
) -> Any:
    """A region of each array; of only one `field` of the state, if that is named."""
    path = folder / "checkpoints" / str(step)
    with _explained(f"cannot read checkpoint {path}, which is kept"):
        return _load(path, like, region, field)


def snapshots(folder: epath.Path, step: int) -> epath.Path:
    """Stands for `folder` where parameters are saved that later checkpoints do not displace."""
    return folder / f"snapshot-{step}"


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


def _load(path: epath.Path, like: Any, region: RegionOf = everything, field: str = "") -> Any:
    tree = {field: getattr(like, field)} if field else like
    wanted = {name: region(leaf.shape) for name, leaf in _by_name(tree).items()}
    if parts := complete_parts(path, HASHES):
        found = _from_parts(parts, like, wanted, field)
    else:
        whole = _from_whole(path, like, field)
        found = {name: cut(whole[name], at) for name, at in wanted.items()}
    tree = jax.tree.unflatten(jax.tree.structure(tree), [found[name] for name in wanted])
    return tree[field] if field else tree


def _from_whole(path: epath.Path, like: Any, field: str) -> dict[str, np.ndarray]:
    # Where files have hashes, the checksum of the whole state can be done without.
    field = field if field and (path / HASHES).exists() else ""
    saved = _tree_in(path, field)
    found, wanted = (
        _by_name(saved["state"]),
        _by_name({field: getattr(like, field)} if field else like),
    )
    added = {
        n: x for n, x in wanted.items() if n.startswith(ADDED_TO_CHECKPOINTS) and n not in found
    }
    _require_alike(path, {name: _describe(x) for name, x in (found | added).items()}, wanted)
    checked = [found[name] for name in wanted if name not in added]
    if not (field or np.array_equal(saved["sha256"], _checksum(checked))):
        raise Damaged(f"checkpoint {path} is damaged (its checksum does not match)")
    return found | {name: np.zeros(x.shape, x.dtype) for name, x in added.items()}


def _from_parts(
    parts: list[epath.Path], like: Any, wanted: dict[str, Region], field: str
) -> dict[str, np.ndarray]:
    def regions_in(part: epath.Path) -> dict[str, Region]:
        content = _read(part / REGIONS) or b""
        if hashlib.sha256(content).hexdigest().encode() not in (part / HASHES).read_bytes():
            raise Damaged(f"checkpoint {part} is damaged ({REGIONS} has changed)")
        listed = json.loads(content)
        _require_alike(part.parent, {name: x["is"] for name, x in listed.items()}, _by_name(like))
        return {name: x["region"] for name, x in listed.items()}

    held = dict(zip(parts, in_parallel(regions_in, parts), strict=True))
    return assemble(wanted, held, lambda part: _by_name(_tree_in(part, field)["state"]))


def _tree_in(path: epath.Path, field: str) -> Any:
    with _verified(path) as source:
        return arrays.read_tree(source / "state", *(("state", field) if field else ()))


def _require_alike(path: epath.Path, found: dict[str, str], wanted: dict[str, Any]) -> None:
    for name in {**wanted, **found}:
        there, here = found.get(name, "absent"), _describe(wanted.get(name))
        if there != here:
            raise InputError(
                f"checkpoint {path} was written by a model of another shape: "
                f"{name} is {there} there, {here} here"
            )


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
    return np.frombuffer(bytes.fromhex(fingerprint(jax.tree.leaves(state))), np.uint8)


def _by_name(tree: Any) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(at, simple=True, separator="/"): leaf for at, leaf in leaves}


def _describe(leaf: Any) -> str:
    return "absent" if leaf is None else f"{leaf.dtype}{list(leaf.shape)}"
