"""Files that are whole or absent, whenever the process dies."""

import contextlib
import functools
import hashlib
import json
import logging
import math
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from etils import epath

from statelab.launch.errors import InputError

REWRITE_SECONDS = 1.0  # a bucket refuses to write one object more often


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write_file(path: epath.Path, content: bytes) -> None:
    if is_remote(path):
        last = _last_write(path)
        time.sleep(max(0, last[0] + REWRITE_SECONDS - time.monotonic()))
        path.write_bytes(content)  # an object store shows an upload only once it is complete
        last[0] = time.monotonic()
        return
    draft = Path(path.parent, f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise OSError(error.errno, error.strerror, os.fspath(path)) from error


@functools.lru_cache(4096)
def _last_write(path: epath.Path) -> list[float]:
    return [-math.inf]


def in_parallel[T, R](work: Callable[[T], R], items: Iterable[T]) -> list[R]:
    """An object store takes a round trip for each file."""
    with ThreadPoolExecutor(16) as pool:
        return list(pool.map(work, items))


def to_json(content: Any) -> str:
    return json.dumps(content, indent=1, default=lambda array: array.tolist()) + "\n"


def write_json(path: epath.Path, content: Any) -> None:
    write_file(path, to_json(content).encode())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error


def read_intact(path: epath.Path, remedy: str) -> Any:
    """None for a file that is missing, or is cut short, which is logged."""
    try:
        return read_json(path) if path.exists() else None
    except InputError:
        _warn_once(f"{path} is damaged; {remedy}")
        return None


@functools.lru_cache(4096)
def _warn_once(message: str) -> None:
    logging.getLogger("statelab").warning("%s", message)


def file_digest(file: os.PathLike) -> str:
    with Path(file).open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def files_under(place: str, path: Path) -> Iterator[tuple[str, Path]]:
    """A file, or those of a folder that are the user's data, each with a name under `place`."""
    if path.is_file():
        yield place, path
    elif path.is_dir():
        found = (file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        yield from ((f"{place}/{name}".lstrip("/"), path / name) for name in only_data(found))


def only_data(names: Iterable[str]) -> list[str]:
    """Without hidden files, which may be keys or a git history, and without runs' own outputs."""
    names = sorted(names)
    marks = (re.fullmatch(r"(.+/)(cells/config.json|verdict.json)", name) for name in names)
    workdirs = tuple({mark[1] for mark in marks if mark})
    hidden = re.compile(r"(^|/)(\.|__pycache__/)")
    return [name for name in names if not (hidden.search(name) or name.startswith(workdirs))]
