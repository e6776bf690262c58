"""What the two Google Cloud targets share."""

import contextlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from statelab.launch.clusters.shipment import ARCHIVE, Shipment
from statelab.launch.errors import InputError

SCRIPTS = "statelab/launch/clusters"

Call = Callable[..., subprocess.CompletedProcess[str]]


def bucket_workdir(shipment: Shipment) -> str:
    workdir = shipment.request.workdir or ""
    if not workdir.removeprefix("gs://").strip("/") or not workdir.startswith("gs://"):
        raise InputError("pass --workdir gs://BUCKET/PATH: a cloud host's disk is lost with it")
    return workdir.rstrip("/")


@contextlib.contextmanager
def beside_archive(shipment: Shipment, program: str) -> Iterator[Call]:
    """Yield `subprocess.run` in a directory that holds the shipment's archive."""
    if not shutil.which(program):
        raise InputError(f"{program} is not on PATH; --dry-run shows what it would be asked to do")
    with tempfile.TemporaryDirectory(prefix="statelab-") as directory:
        Path(directory, ARCHIVE).write_bytes(shipment.archive())
        yield partial(subprocess.run, cwd=directory, text=True)


def flags(**values: str | None) -> list[str]:
    """Command-line flags for the values that are set."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]
