"""What the two Google Cloud targets share."""

import contextlib
import dataclasses
import importlib.util
import json
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from statelab.launch.clusters import data, requirements
from statelab.launch.clusters.shipment import ARCHIVE, Shipment, own_files
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Plan
from statelab.launch.workdir.versions import PYTHON

SCRIPTS = "statelab/launch/clusters"
INLINE_BYTES = 64 * 2**20  # the most data that travels with the code

Call = Callable[..., subprocess.CompletedProcess[str]]


def bucket_workdir(shipment: Shipment) -> str:
    workdir = shipment.request.workdir or ""
    if not workdir.removeprefix("gs://").strip("/") or not workdir.startswith("gs://"):
        raise InputError("pass --workdir gs://BUCKET/PATH: a cloud host's disk is lost with it")
    return workdir.rstrip("/")


def pack(
    shipment: Shipment, plan: Plan, accelerator: str, pip: Iterable[str], room: int
) -> Shipment:
    """Add what a bare host lacks: packages and data. The archive may take `room` bytes."""
    workdir = bucket_workdir(shipment)
    if (source := shipment.request.source) and not source.startswith("gs://"):
        raise InputError(f"--from {source} would be missing on the cluster; copy it to a bucket")
    extras = {extra for job in plan.jobs for extra in plan.study.extras(job.config)}
    lines = [*requirements.pinned([accelerator, "gcs", *extras]), *pip]
    own = map(Path, own_files(shipment.request).values())
    request, places = data.relocate(shipment.request, plan, [*shipment.included, *own])
    setup = {
        "requirements.txt": "".join(f"{line}\n" for line in lines),
        "python-version.txt": f"{PYTHON}\n",
    }
    shipment = dataclasses.replace(shipment, request=request).with_data(places).with_files(setup)
    if shipment.data_bytes <= INLINE_BYTES and len((whole := shipment.inlined()).archive()) <= room:
        return whole
    if shipment.data and not importlib.util.find_spec("gcsfs"):
        raise InputError('data this large goes through the bucket: pip install ".[gcs]"')
    return shipment.with_files({data.DOWNLOADS: json.dumps(data.addresses(shipment.data, workdir))})


@contextlib.contextmanager
def beside_archive(shipment: Shipment, program: str) -> Iterator[Call]:
    """Yield `subprocess.run` in a directory that holds the archive, once the data is copied."""
    if not shutil.which(program):
        raise InputError(f"{program} is not on PATH; --dry-run shows what it would be asked to do")
    data.upload(shipment.uploads)
    with tempfile.TemporaryDirectory(prefix="statelab-") as directory:
        Path(directory, ARCHIVE).write_bytes(shipment.archive())
        yield partial(subprocess.run, cwd=directory, text=True)


def flags(**values: str | None) -> list[str]:
    """Command-line flags for the values that are set."""
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items() if value]
