"""The workdir: what was asked for, and where each seed's files lie. It imports no JAX."""

import dataclasses
import hashlib
import importlib.metadata
import json
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from statelab.data.files import in_parallel, is_remote, read_json, write_json
from statelab.launch.errors import InputError

FORMAT = 2
PACKAGES = ("statelab", "jax", "flax", "optax", "orbax-checkpoint")
SUMMARY = "training.json"  # in a seed's folder, once it is trained
OUTPUTS = ("cells", "results.csv", "verdict.json", "report.html", "figures")


def describe(name: str, values: Mapping[str, Any]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in values.items())])


def folder_name(name: str, values: Mapping[str, Any]) -> str:
    """A name that is readable, safe as one path component, and distinct for distinct values."""
    quoted = urllib.parse.quote(describe(name, values), safe="=,+")
    if len(quoted) <= 120 and quoted.strip("."):
        return quoted
    return f"{quoted[:100]}-{hashlib.sha256(quoted.encode()).hexdigest()[:12]}"


@dataclasses.dataclass
class Entry:
    """A cell, as config.json lists it."""

    arm: str
    conditions: dict[str, Any]
    point: dict[str, Any]  # the values of the swept keys, and of any defaults that follow them
    seeds: list[int]
    steps: int
    definition: dict[str, Any]  # the fields of its model, task and recipe

    @property
    def name(self) -> str:
        return describe(self.arm, self.columns)

    @property
    def columns(self) -> dict[str, Any]:
        return self.conditions | without_conditions(self.point, self.conditions)


def without_conditions(settings: Mapping[str, Any], conditions: Mapping[str, Any]) -> dict:
    """Leave out a key such as task.K where the condition K already says the same."""
    return {k: v for k, v in settings.items() if conditions.get(k.split(".")[-1], ...) != v}


@dataclasses.dataclass
class Manifest:
    """The content of config.json."""

    study: str
    study_file: str | None
    preset: str
    config: dict[str, Any]
    cells: list[Entry]
    versions: dict[str, str] = dataclasses.field(
        default_factory=lambda: {name: importlib.metadata.version(name) for name in PACKAGES}
    )
    format: int = FORMAT


def require_plain_path(path: str) -> None:
    if unsafe := set(path) & set("\\[*?"):
        raise InputError(f"{path} holds {min(unsafe)}, which Orbax misreads in a path")


class Workdir:
    def __init__(self, path: epath.PathLike) -> None:
        self.path = epath.Path(path).expanduser()
        if not is_remote(self.path):
            self.path = self.path.resolve()  # Orbax takes only absolute paths
        require_plain_path(self.path.as_posix())
        if self.path.as_posix().startswith("gs://"):
            try:
                bucket = epath.backend.fsspec_backend.fs(self.path)
            except ImportError as error:
                raise InputError(f'{path} needs the gcs extra: pip install ".[gcs]"') from error
            # Other processes write here too, so a remembered listing would be wrong.
            bucket.dircache.use_listings_cache = False
            bucket.invalidate_cache()

    def manifest(self) -> Manifest:
        file = self.path / "config.json"
        if not file.exists():
            raise InputError(f"{self.path} is not a statelab workdir: it has no config.json")
        saved = read_json(file)
        if not isinstance(saved, dict) or not {"format", "study", "cells"} <= saved.keys():
            raise InputError(f"{file} was not written by statelab")
        if saved["format"] == 1:  # its files open as they are, and it had no such setting
            saved |= {"format": 2, "config": {"train.precision": "highest"} | saved["config"]}
        if saved["format"] != FORMAT:
            raise InputError(f"{file} has format {saved['format']}; statelab reads up to {FORMAT}")
        return Manifest(cells=[Entry(**cell) for cell in saved.pop("cells")], **saved)

    def merged(self, wanted: Manifest, unsure: Collection[str] = ()) -> Manifest:
        """The saved manifest with the wanted cells and seeds. It writes nothing.

        The settings and fields in `unsure` are not compared.
        """
        if not (self.path / "config.json").exists():
            if taken := [name for name in OUTPUTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} is not a workdir, and already holds {taken[0]}")
            return wanted
        saved = self.manifest()
        if not self.started():
            return wanted  # an earlier run was refused or stopped before it had done anything
        swept = {key: "swept" for m in (saved, wanted) for key in m.cells[0].point}
        there, here = (swept | {"study": m.study} | m.config for m in (saved, wanted))
        self._require_same(there, here, unsure)
        # What an earlier command left unfinished is withdrawn, unless this one asks for it again.
        cells = {
            entry.name: dataclasses.replace(entry, seeds=self.seeds(entry, finished=True))
            for entry in saved.cells
        }
        for entry in wanted.cells:
            known = cells.get(entry.name, entry)
            self._require_same(known.definition, entry.definition, unsure)
            cells[entry.name] = dataclasses.replace(
                known, seeds=sorted({*known.seeds, *entry.seeds})
            )
        kept = [entry for entry in cells.values() if entry.seeds]
        return dataclasses.replace(saved, cells=kept, study_file=wanted.study_file)

    def _require_same(
        self, there: Mapping[str, Any], here: Mapping[str, Any], unsure: Collection[str]
    ) -> None:
        for key in {**there, **here}:
            if key not in unsure and there.get(key, ...) != here.get(key, ...):
                was, now = (json.dumps(c[key]) if key in c else "unset" for c in (there, here))
                raise InputError(
                    f"{self.path} holds another config ({key} is {was} there, {now} here); "
                    "choose another --workdir"
                )

    def save(self, manifest: Manifest) -> None:
        write_json(self.path / "config.json", dataclasses.asdict(manifest))

    def folder(self, entry: Entry, seed: int) -> epath.Path:
        return self.path / "cells" / folder_name(entry.arm, entry.columns) / f"seed-{seed}"

    def started(self) -> bool:
        return any(self.path.glob("cells/*/seed-*"))

    def finished(self, entry: Entry, seed: int) -> bool:
        return (self.folder(entry, seed) / "result.json").exists()

    def seeds(self, entry: Entry, finished: bool) -> list[int]:
        found = in_parallel(lambda seed: self.finished(entry, seed), entry.seeds)
        return [seed for seed, done in zip(entry.seeds, found, strict=True) if done == finished]


def each_seed(cells: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
    return ((entry, seed) for entry in cells for seed in entry.seeds)
