"""The versions of what computes a result. statelab's names its commit, or else its source."""

import functools
import hashlib
import importlib.metadata
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from statelab.launch.usercode.owners import PACKAGES

PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
ROOT = Path(__file__).parents[3]  # a checkout or site-packages
# Only what the packages are made of, so that a key or a result left among them stays behind.
_SUFFIXES = {".py", ".typed", ".sh", ".jinja"}


def versions() -> dict[str, str]:
    libraries = {
        n: importlib.metadata.version(n) for n in ("jax", "flax", "optax", "orbax-checkpoint")
    }
    return {"statelab": statelab_version(), **libraries, "python": PYTHON}


@functools.cache
def statelab_version() -> str:
    """Uncommitted edits to a clone leave it as it is, and so count as the user's own."""
    version = importlib.metadata.version("statelab")
    if "+" in version:  # a launch has shipped it
        return version
    build = (ROOT / ".git").exists() and git(ROOT, "rev-parse", "HEAD")
    build = build or hashlib.sha256(repr(sorted(package_files())).encode()).hexdigest()
    return f"{version}+{build[:12]}"


def commit_of(folder: Path) -> str | None:
    """With "-dirty" if tracked files have changed. On a cluster, the launching machine's."""
    shipped = importlib.metadata.distribution("statelab").read_text("COMMIT")
    return shipped or git(folder, "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*")


def git(folder: Path, *words: str) -> str | None:
    try:
        done = subprocess.run(["git", "-C", folder, *words], capture_output=True, text=True)
    except FileNotFoundError:
        return None
    return None if done.returncode else done.stdout.strip()


def package_files() -> Iterator[tuple[str, bytes]]:
    for package in PACKAGES:
        for path in (ROOT / package).rglob("*"):
            name = path.relative_to(ROOT).as_posix()
            if path.suffix in _SUFFIXES and "/." not in name and path.is_file():
                yield name, path.read_bytes()
