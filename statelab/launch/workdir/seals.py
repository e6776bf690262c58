"""Predictions that are hashed and stored before the data that will judge them is looked at."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from etils import epath

from statelab.data.files import read_intact, read_json, to_json, write_json
from statelab.launch.errors import InputError


class SealError(InputError):
    """A seal is missing, edited, or was made for something else."""


def seal(path: epath.Path, prediction: Any, subject: str) -> None:
    """Store a JSON prediction about `subject`. An existing seal is checked, never replaced."""
    if read_intact(path, "the prediction is sealed again"):
        unseal(path, subject)
        return
    content = json.loads(to_json({"subject": subject, "prediction": prediction}))
    write_json(path, content | {"sha256": _digest(content)})


def unseal(path: epath.Path, subject: str | None = None) -> Any:
    if not path.exists():
        raise SealError(f"there is no sealed prediction at {path}")
    content = read_json(path)
    if not isinstance(content, dict) or content.pop("sha256", None) != _digest(content):
        raise SealError(f"{path} was edited after it was sealed")
    if subject is not None and content["subject"] != subject:
        raise SealError(f"{path} was sealed for other parameters")
    return content["prediction"]


def fingerprint(tree: Any) -> str:
    """The SHA-256 of the arrays in nested mappings and sequences."""
    digest = hashlib.sha256()
    for array in _arrays(tree):
        digest.update(f"{array.dtype}{array.shape}".encode() + array.tobytes())
    return digest.hexdigest()


def _arrays(tree: Any) -> Iterator[np.ndarray]:
    if isinstance(tree, Mapping):
        tree = [tree[key] for key in sorted(tree)]
    if isinstance(tree, list | tuple):
        for branch in tree:
            yield from _arrays(branch)
    elif tree is not None:
        yield np.asarray(tree)


def _digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
