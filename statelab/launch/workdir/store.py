"""The workdir: what was asked for, and where each seed's files lie. It imports no JAX."""

import dataclasses
import hashlib
import json
import re
import urllib.parse
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from etils import epath

from statelab.data.files import in_parallel, is_remote, read_intact, read_json, write_json
from statelab.launch.errors import InputError
from statelab.launch.workdir.migrations import from_format_1
from statelab.launch.workdir.versions import versions

FORMAT = 2
SUMMARY = "training.json"  # in a seed's folder, once it is trained
SPARE_MANIFEST = "cells/config.json"
OUTPUTS = (
    "cells",
    "results.csv",
    "verdict.json",
    "report.html",
    "figures",
    "summary.csv",
    "summary.md",
    "summary.tex",
)


def describe(name: str, values: Mapping[str, Any]) -> str:
    return ",".join([name, *(f"{key}={value}" for key, value in values.items())])


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def differing(
    there: Mapping[str, Any], here: Mapping[str, Any], ignored: Collection[str] = ()
) -> dict[str, str]:
    """Each key whose values differ, with words that say so."""
    keys = [k for k in {**there, **here} if there.get(k, ...) != here.get(k, ...)]
    shown = {k: [json.dumps(c[k]) if k in c else "unset" for c in (there, here)] for k in keys}
    return {k: f"{k} is {a} there, {b} here" for k, (a, b) in shown.items() if k not in ignored}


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
    fingerprint: str | None = None  # the name of its file; format 1 has none
    access: dict[str, Any] | None = None  # empty where there is no state, and None if not known

    @property
    def name(self) -> str:
        return describe(self.arm, self.columns)

    @property
    def stage_ends(self) -> list[int]:
        ends = (v for k, v in self.definition.items() if re.fullmatch(r"curriculum\.\d+\.0", k))
        return [round(end * self.steps) for end in ends if 0 < end < 1]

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
    versions: dict[str, str] = dataclasses.field(default_factory=versions)  # that began it
    format: int = FORMAT
    code: str | None = None  # the folder that keeps the user's modules, as last run
    source: str | None = None  # the workdir that its seeds started from
    withdrawn: list[Entry] = dataclasses.field(default_factory=list)  # may have checkpoints

    @property
    def entries(self) -> dict[str, Entry]:
        return {entry.name: entry for entry in (*self.cells, *self.withdrawn)}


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
        spare = self.path / SPARE_MANIFEST
        remedy = f"{spare} stands in for it, and the next run writes it again"
        saved = (
            (read_intact(file, remedy) or read_json(spare)) if spare.exists() else read_json(file)
        )
        if not isinstance(saved, dict) or not {"format", "study", "cells"} <= saved.keys():
            raise InputError(f"{file} was not written by statelab")
        if saved["format"] not in (1, FORMAT):
            raise InputError(f"{file} has format {saved['format']}; statelab reads up to {FORMAT}")
        try:
            saved = from_format_1(saved) if saved["format"] == 1 else saved
            cells: Any = {k: [Entry(**e) for e in saved.get(k, ())] for k in ("cells", "withdrawn")}
            return Manifest(**saved | cells)
        except (TypeError, KeyError) as error:
            cause = str(error).partition("__init__() ")[2] or f"it lacks a sound {error}"
            raise InputError(f"{file} is not as statelab wrote it: {cause}") from error

    def begun(self) -> Manifest | None:
        """The manifest, unless every earlier run was refused or stopped before it did anything."""
        if not (self.path / "config.json").exists():
            if taken := [name for name in OUTPUTS if (self.path / name).exists()]:
                raise InputError(f"{self.path} is not a workdir, and already holds {taken[0]}")
            return None
        saved, patterns = self.manifest(), ("result.json", "checkpoints")
        made = any(any(self.path.glob(f"cells/*/seed-*/{name}")) for name in patterns)
        return saved if made or self.has_only_its_table() else None

    def merged(self, wanted: Manifest, ignored: Collection[str] = ()) -> Manifest:
        """The saved manifest with the wanted cells and seeds. It writes nothing.

        A setting that the study has dropped, or one in `ignored`, is not compared.
        """
        if (saved := self.begun()) is None:
            return wanted
        swept = {key: "swept" for m in (saved, wanted) for key in m.cells[0].point}
        there, here = (swept | {"study": m.study} | m.config for m in (saved, wanted))
        if found := differing(there, here, [*ignored, *there.keys() - here.keys()]):
            raise InputError(
                f"{self.path} holds another config ({next(iter(found.values()))}); "
                "choose another --workdir"
            )
        # What an earlier command left unfinished is withdrawn, unless this one asks for it again.
        seeds = {entry.name: self.seeds(entry, finished=True) for entry in saved.cells}
        entries = [
            dataclasses.replace(entry, seeds=sorted({*seeds.get(name, ()), *asked}))
            for name, entry in (saved.entries | wanted.entries).items()
            for asked in [entry.seeds if name in wanted.entries else ()]
        ]
        return dataclasses.replace(
            saved,
            study_file=wanted.study_file,
            config=wanted.config | saved.config,
            cells=[entry for entry in entries if entry.seeds],
            withdrawn=[entry for entry in entries if not entry.seeds],
        )

    def save(self, manifest: Manifest) -> None:
        for name in "config.json", SPARE_MANIFEST:
            write_json(self.path / name, dataclasses.asdict(manifest))

    def folder(self, entry: Entry, seed: int) -> epath.Path:
        return self.path / "cells" / folder_name(entry.arm, entry.columns) / f"seed-{seed}"

    def has_checkpoints(self, entry: Entry) -> bool:
        return any(self.folder(entry, 0).parent.glob("seed-*/checkpoints"))

    def has_only_its_table(self) -> bool:
        """As a copy without `cells` has."""
        table = self.path / "results.csv"
        bare = table.exists() and not any(self.path.glob("cells/*/seed-*"))
        return bare and len(table.read_bytes().splitlines()) > 1

    def finished(self, entry: Entry, seed: int) -> bool:
        return result_in(self.folder(entry, seed)) is not None

    def seeds(self, entry: Entry, finished: bool) -> list[int]:
        found = in_parallel(lambda seed: self.finished(entry, seed), entry.seeds)
        return [seed for seed, done in zip(entry.seeds, found, strict=True) if done == finished]


def summary_in(folder: epath.Path) -> dict[str, Any] | None:
    return read_intact(folder / SUMMARY, "it is worked out again")


def result_in(folder: epath.Path) -> dict[str, Any] | None:
    """A seed is finished once its result, and any seal, can be read."""
    remedy = "run the same command again, which measures that seed afresh"
    result = read_intact(folder / "result.json", remedy)
    seal = folder / "seal.json"
    broken = result and result["sealed"] and seal.exists() and not read_intact(seal, remedy)
    return None if broken else result


def each_seed(cells: Sequence[Entry]) -> Iterator[tuple[Entry, int]]:
    return ((entry, seed) for entry in cells for seed in entry.seeds)
