"""What this user has run before. A workdir's code runs only if it is among that."""

import contextlib
import hashlib
from pathlib import Path

import platformdirs


def remember(what: bytes) -> None:
    """`what` is a file's content, or the path of a study that may since have been edited."""
    with contextlib.suppress(OSError):  # a home that cannot be written must not stop a run
        _mark(what).parent.mkdir(parents=True, exist_ok=True)
        _mark(what).touch()


def known(what: bytes) -> bool:
    return _mark(what).exists()


def _mark(what: bytes) -> Path:
    return platformdirs.user_state_path("statelab") / "trusted" / hashlib.sha256(what).hexdigest()
