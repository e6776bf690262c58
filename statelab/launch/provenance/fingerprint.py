"""All that decides what a cell's seeds compute, in a form that can be saved and compared."""

import contextlib
import dataclasses
import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

import jax

from statelab.data.files import file_digest, files_under, read_intact, write_json
from statelab.launch.planning.plan import Job
from statelab.launch.provenance.graph import Graph, fields_of
from statelab.launch.provenance.traces import SCHEDULE, Tracer
from statelab.launch.study import Study
from statelab.launch.training import compilation
from statelab.launch.usercode.project import Project, Source, module_name
from statelab.launch.workdir.store import Workdir, digest
from statelab.launch.workdir.versions import versions

_compiled_from: dict[str, set[str]] = {}  # the code whose traces JAX may hold in this process
RUNNING_STATE: set[str] = set()  # globals that a run itself changes, such as a notebook's log


@dataclasses.dataclass(frozen=True)
class Fingerprint:
    tools: dict[str, str]  # traces are comparable only where these are equal
    schedule: dict[str, Any]
    data: dict[str, str]  # the files that settings name
    code: dict[str, dict[str, str]]  # of the "model", of the rest of "training", and of "measuring"
    traces: dict[str, str]

    @property
    def name(self) -> str:
        return digest(dataclasses.asdict(self))

    @property
    def own_code(self) -> str:
        """The user's part alone."""
        parts = self.code.values()
        return digest(
            [{n: d for n, d in p.items() if ":" not in n and n not in RUNNING_STATE} for p in parts]
        )

    def save(self, workdir: Workdir) -> None:
        write_json(workdir.path / "fingerprints" / f"{self.name}.json", dataclasses.asdict(self))

    @classmethod
    def saved(cls, workdir: Workdir, name: str | None) -> Self | None:
        file = workdir.path / "fingerprints" / f"{name}.json"
        content = name and read_intact(file, "the next run writes it again")
        return cls(**content) if content else None


class Fingerprinter:
    """Takes the fingerprints of one study's cells, as its code stands now."""

    def __init__(self, study: Study, project: Project) -> None:
        self.study, self.project, self.tracer = study, project, Tracer()
        self._files: dict[str, str] = {}
        self._digests: dict[Path, str] = {}

    def take(self, jobs: Sequence[Job], measuring: bool = True) -> list[Fingerprint]:
        graphs = [self._code(job, measuring) for job in jobs]
        _forget_stale_programs([part for code in graphs for part in code.values()])
        tools = versions() | {"device": jax.local_devices()[0].device_kind}
        return [
            Fingerprint(
                tools,
                _schedule(job),
                self._data(job) if measuring else {},
                code,
                self.tracer.digests(job.cell, job.precision),
            )
            for job, code in zip(jobs, graphs, strict=True)
        ]

    def sources(self) -> dict[str, Source]:
        """The project's modules, and any other files or notebook cells that its code reaches."""
        found = dict(self.project.sources)
        for file, module in self._files.items():
            if module not in self.project.sources and (lines := linecache.getlines(file)):
                name = module_name(file) if module == "__main__" else module
                found[name] = Source(file, "".join(lines).encode())
        return found

    @contextlib.contextmanager
    def noting_state(self, job: Job) -> Iterator[None]:
        """What changes within this block was changed by the run, and not by an edit."""
        before = self._code(job, True)
        try:
            yield
        finally:
            for part, after in self._code(job, True).items():
                RUNNING_STATE.update(n for n, d in after.items() if before[part].get(n, d) != d)

    def _code(self, job: Job, measuring: bool) -> dict[str, dict[str, str]]:
        cell, study = job.cell, self.study
        stages = {":curriculum": [task for _, task in cell.curriculum]}
        roots = {
            "model": _by_field("model", cell.model),
            "training": _by_field("task", cell.task) | _by_field("recipe", cell.recipe) | stages,
            "measuring": {":measure": study.measure, ":predict": study.predict}
            if measuring
            else {},
        }
        roots["training"] |= {":train.precision": job.precision}
        roots["measuring"] |= {":scores": getattr(type(cell.task), "scores", None)}
        graphs = {part: Graph(found, self.project.portable) for part, found in roots.items()}
        for graph in graphs.values():
            self._files |= graph.files
        return {part: graph.digests for part, graph in graphs.items()}

    def _data(self, job: Job) -> dict[str, str]:
        found = {}
        for key in self.study.data_keys:
            named = [
                part
                for text in jax.tree.leaves(job.config[key])
                for part in (text, *text.split(","))
            ]
            paths = [Path(text.strip()).expanduser() for text in named if text.strip()]
            files = [file for path in paths for _, file in files_under("", path)]
            self._digests |= {
                file: file_digest(file) for file in files if file not in self._digests
            }
            found[key] = digest([self._digests[file] for file in files])
        return found


def _by_field(name: str, value: Any) -> dict[str, Any]:
    if not dataclasses.is_dataclass(value):
        return {f":{name}": value}
    fields = fields_of(value)
    own = {k: v for k, v in fields.items() if name != "recipe" or k not in SCHEDULE}
    return {f":{name}": [type(value), *own]} | {f":{name}.{k}": v for k, v in own.items()}


def _schedule(job: Job) -> dict[str, Any]:
    cell = job.cell
    found = {f"recipe.{key}": int(getattr(cell.recipe, key, 0)) for key in SCHEDULE}
    ends = [float(end) for end, _ in cell.curriculum]
    return found | {"snapshots": list(map(int, cell.snapshots)), "curriculum": ends}


def _forget_stale_programs(graphs: Sequence[dict[str, str]]) -> None:
    """JAX would reuse the trace of a function whose helper has since been redefined."""
    now: dict[str, set[str]] = {}
    for graph in graphs:
        for name, found in graph.items():
            if not name.startswith(":") and name not in RUNNING_STATE:
                now.setdefault(name, set()).add(found)
    if any(not found <= _compiled_from.get(name, found) for name, found in now.items()):
        _compiled_from.clear()
        jax.clear_caches()
        compilation.forget()
    elif any(":" not in name for name in now):
        compilation.forget()  # a user's model may read a file as it is traced
    _compiled_from.update(now)
