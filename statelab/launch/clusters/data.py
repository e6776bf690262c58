"""A run's local data on cloud hosts: where it goes, and its way there through the bucket.

A host runs this module to download what was too large to travel with the code.
"""

import dataclasses
import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import fsspec

from statelab.data.files import file_digest, in_parallel
from statelab.launch.errors import InputError
from statelab.launch.planning.request import Request
from statelab.launch.settings import flatten

if TYPE_CHECKING:
    from statelab.launch.planning.plan import Plan

DOWNLOADS = "downloads.json"


def relocate(
    request: Request, plan: "Plan", included: Iterable[Path]
) -> tuple[Request, dict[str, Path]]:
    """The request as a host must spell it, and the paths that it names, by their place there."""
    places: dict[str, Path] = {}
    shipped = [path.resolve() for path in included]

    def moved(key: str, value: Any) -> Any:
        if isinstance(value, list):
            return [moved(key, item) for item in value]
        if not isinstance(value, str) or not (spelled := value.strip()):
            return value
        if not (path := _existing(spelled)):
            return (
                ",".join(moved(key, part) for part in value.split(",")) if "," in value else value
            )
        if key not in plan.study.data_keys and not any(map(path.is_relative_to, shipped)):
            # A bare word that happens to name a folder is no sign of an input.
            if path.is_file() or "/" in spelled.strip("/"):
                raise InputError(f"{key}={value} would be missing on the cluster; add --include")
            return value
        if not (parts := Path(spelled).parts) or parts[0][0] in "/~" or ".." in parts:
            spelled = f"data/{hashlib.sha256(spelled.encode()).hexdigest()[:6]}/{path.name}"
        places[Path(spelled).as_posix()] = path
        return spelled

    points = [flatten(job.config) for job in plan.jobs]
    for key in points[0]:
        values = list({repr(point[key]): point[key] for point in points}.values())
        if (there := [moved(key, value) for value in values]) != values:
            request = _with_setting(request, key, there, swept=key not in plan.settings)
    return request, places


def addresses(files: Mapping[str, Path], workdir: str) -> dict[str, str]:
    """Objects are named by their content, so a second launch copies only what has changed."""

    def address(file: Path) -> str:
        return f"{workdir}/launch/data/{file_digest(file)}"

    return dict(zip(files, in_parallel(address, files.values()), strict=True))


def upload(files: Mapping[str, Path]) -> None:
    """Copy each file to its address."""

    def put(address: str) -> None:
        try:
            if not (bucket := fsspec.filesystem("gs")).exists(address):
                bucket.put_file(str(files[address]), address)
        except Exception as error:  # credentials, the network and the service each have their own
            raise OSError(f"cannot copy {files[address]} to the bucket: {error}") from error

    in_parallel(put, files)


def _download(place: str, address: str) -> None:
    if not (file := Path(place)).exists():  # or else an earlier start on this host has fetched it
        file.parent.mkdir(parents=True, exist_ok=True)
        fsspec.filesystem("gs").get_file(address, str(draft := file.with_name(f".{file.name}")))
        draft.replace(file)


def _existing(spelled: str) -> Path | None:
    try:
        return Path(spelled).expanduser().resolve(strict=True)
    except (OSError, RuntimeError, ValueError):  # most settings are no path at all
        return None


def _with_setting(request: Request, key: str, values: list[Any], swept: bool) -> Request:
    sweep, overrides = (
        {k: v for k, v in given.items() if k != key} for given in (request.sweep, request.overrides)
    )
    if swept:
        return dataclasses.replace(request, sweep=sweep | {key: values}, overrides=overrides)
    return dataclasses.replace(request, sweep=sweep, overrides=overrides | {key: values[0]})


if __name__ == "__main__":
    in_parallel(lambda pair: _download(*pair), json.loads(Path(DOWNLOADS).read_text()).items())
