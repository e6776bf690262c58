"""Files that are whole or absent, whenever the process dies."""

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from etils import epath

from statelab.launch.errors import InputError


def is_remote(path: epath.PathLike) -> bool:
    return "://" in os.fspath(path)


def write_file(path: epath.Path, content: bytes) -> None:
    if is_remote(path):
        path.write_bytes(content)  # an object store shows an upload only once it is complete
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


def to_json(content: Any) -> str:
    return json.dumps(content, indent=1, default=lambda array: array.tolist()) + "\n"


def write_json(path: epath.Path, content: Any) -> None:
    write_file(path, to_json(content).encode())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from error
