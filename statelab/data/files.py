"""Files that are whole or absent, whenever the process dies."""

import contextlib
import functools
import json
import math
import os
import time
from collections.abc import Callable, Iterable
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
