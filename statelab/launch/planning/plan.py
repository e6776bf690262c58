"""Checks a request and expands it into cells, touching neither a device nor the workdir."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

from statelab.launch import settings as settings_of
from statelab.launch.errors import InputError, require_known
from statelab.launch.planning.config_file import read_config_file
from statelab.launch.planning.request import PRESETS, Request
from statelab.launch.planning.seeds import each_once
from statelab.launch.settings import Settings, flatten, overlaid, unflatten
from statelab.launch.studies import find_study
from statelab.launch.study import Cell, Study, config_for, preset_settings
from statelab.launch.training import precision
from statelab.launch.usercode.project import Project
from statelab.launch.workdir.store import Entry, Manifest, folder_name

MAX_POINTS = 10_000

Axes = dict[str, list[Any]]
Rules = Mapping[str, Callable[[ConfigDict], Any]]


@dataclasses.dataclass(frozen=True)
class Job:
    entry: Entry
    cell: Cell
    config: ConfigDict
    precision: str
    parent: Entry | None = None  # its cell in the workdir that the run starts from


@dataclasses.dataclass(frozen=True)
class Plan:
    request: Request
    study: Study
    project: Project
    settings: Settings  # what every job shares: the swept keys are in each entry's point
    jobs: Sequence[Job]
    workdir: str
    given: Collection[str]  # the keys that the user has set
    from_object: bool

    def manifest(self) -> Manifest:
        name = self.request.study
        file = str(Path(name).resolve()) if name.endswith(".py") else None
        entries = [job.entry for job in self.jobs]
        return Manifest(self.study.name, file, self.request.preset, self.settings, entries)


def make_plan(
    request: Request,
    study: Study | None = None,
    standing: Settings | None = None,
    parents: Sequence[Entry] = (),
) -> Plan:
    """`standing` values replace the preset's. `parents` give the default cells and seeds."""
    require_known("preset", request.preset, PRESETS)
    if request.group is not None and request.group < 1:
        raise InputError(f"--group must be at least 1, not {request.group}")
    seeds = None if request.seeds is None else each_once(request.seeds)
    project, from_object = Project(), study is not None
    study = study or find_study(request.study, project)
    with project.active():
        preset = overlaid(preset_settings(study, request.preset), standing or {})
        study.config("paper")  # the report needs it, so a study without one should fail now
        swept = [
            key for key in (parents[0].point if parents else ()) if key not in (standing or {})
        ]
        inherited = {key: [entry.point[key] for entry in parents] for key in swept if key in preset}
        searched = {k: list(v) for k, v in study.searched(request.preset).items() if not parents}
        settings, axes, given = _resolve(request, preset, searched | inherited, project)
        derived = _rules_in_force(study.derived(request.preset), preset)
        rules = {key: rule for key, rule in derived.items() if key not in given}
        usual = _derive(rules, preset | settings)
        jobs = []
        for values in itertools.product(*axes.values()):
            point = dict(zip(axes, values, strict=True))
            point |= {k: v for k, v in _derive(rules, settings | point).items() if v != usual[k]}
            jobs += jobs_at(study, request.preset, settings | usual, point, seeds)
        _require_effect(study, jobs, given, preset)
    jobs = _chosen([_with_parent(job, parents, inherited, seeds) for job in jobs], request)
    changed = {k: v for k, v in settings.items() if k in given and (v != preset[k] or k in derived)}
    # A search that the study does anyway is not in the name, and a value in its place is.
    changed |= {key: settings[key] for key in searched if key in settings}
    changed |= {key: "sweep" for key in axes if axes[key] != searched.get(key)}
    changed |= {"seeds": request.seed_words} if seeds else {}
    changed |= {"from": Path(request.source).name} if request.source else {}
    workdir = request.workdir or f"runs/{folder_name(f'{study.name}-{request.preset}', changed)}"
    return Plan(request, study, project, settings | usual, jobs, workdir, given, from_object)


def _require_effect(study: Study, jobs: Sequence[Job], given: set[str], preset: Settings) -> None:
    for key in sorted(given & study.settings_help.keys()):
        changed = [job.config for job in jobs if flatten(job.config)[key] != preset[key]]
        if (
            changed
            and (needs := study.settings_help[key].needs)
            and not any(map(needs[1], changed))
        ):
            raise InputError(f"{key} would change nothing: it needs {needs[0]}")


def _with_parent(
    job: Job, parents: Sequence[Entry], swept: Collection[str], seeds: Sequence[int] | None
) -> Job:
    entry, settings = job.entry, flatten(job.config) | {precision.SETTING: job.precision}
    for parent in parents:
        same_point = all(settings[key] == parent.point[key] for key in swept)
        if same_point and (parent.arm, parent.conditions) == (entry.arm, entry.conditions):
            entry = dataclasses.replace(entry, seeds=list(seeds or parent.seeds))
            return dataclasses.replace(job, entry=entry, parent=parent)
    return job


def _chosen(jobs: list[Job], request: Request) -> list[Job]:
    arms = dict.fromkeys(job.cell.arm for job in jobs)
    for arm in [*(() if request.arms is None else request.arms or [""]), *request.extra_arms]:
        require_known("arm", arm, arms)
    if request.suites is not None:
        # A cell that trains nothing belongs to every suite.
        suites = {job.cell.conditions.get("suite") for job in jobs if job.cell.recipe} - {None}
        if not suites:
            raise InputError(f"{request.study} has no suites to pick among")
        for suite in request.suites or [""]:
            require_known("suite", suite, sorted(map(str, suites)))
        left_out = suites - {*request.suites}
        jobs = [job for job in jobs if job.cell.conditions.get("suite") not in left_out]

    def wanted(job: Job) -> bool:
        if request.arms is not None:
            return job.cell.arm in request.arms
        return bool(job.parent) if request.source else not job.cell.optional

    jobs = [job for job in jobs if wanted(job) or job.cell.arm in request.extra_arms]
    if request.source and not any(job.parent for job in jobs):
        raise InputError(f"{request.source} has none of the cells that this run asks for")
    return jobs


def _rules_in_force(rules: Rules, preset: Settings) -> Rules:
    """A rule that the preset does not follow has been overruled, as by a subclass's `config`."""
    return {k: rule for k, rule in rules.items() if _derive({k: rule}, preset)[k] == preset[k]}


def _derive(rules: Rules, settings: Settings) -> Settings:
    found: Settings = {}
    for key, rule in rules.items():
        try:
            found[key] = settings_of.typed(key, rule(unflatten(settings | found)), settings)
        except (ArithmeticError, ValueError) as error:
            raise InputError(f"the default of {key} cannot be worked out: {error}") from error
    return found


def _resolve(
    request: Request, preset: Settings, inherited: Axes, project: Project
) -> tuple[Settings, Axes, set[str]]:
    """The config file, then the command line: the fixed settings, the axes, and the keys given."""
    file = request.config
    assigned, axes = read_config_file(file, preset, project) if file else ({}, {})
    axes = {key: values for key, values in inherited.items() if key not in assigned} | axes
    read = functools.partial(settings_of.requested, settings=preset)
    overrides = {key: read(key, value) for key, value in request.overrides.items()}
    axes = {key: values for key, values in axes.items() if key not in overrides}
    given = {key: [read(key, value) for value in values] for key, values in request.sweep.items()}
    for key in given.keys() & overrides.keys():
        raise InputError(f"{key} is given twice; list all its values in one --sweep")
    axes = {
        key: [value for index, value in enumerate(values) if value not in values[:index]]
        for key, values in sorted((axes | given).items())
    }
    if not 1 <= (points := math.prod(map(len, axes.values()))) <= MAX_POINTS:
        raise InputError(f"the sweep has {points} points; it must have 1 to {MAX_POINTS}")
    fixed = {
        key: value for key, value in (preset | assigned | overrides).items() if key not in axes
    }
    return fixed, axes, {*assigned, *overrides, *axes}


def jobs_at(
    study: Study, preset: str, settings: Settings, point: Settings, seeds: Sequence[int] | None
) -> list[Job]:
    config = config_for(study, preset, settings | point)
    settings_of.require_allowed(config, study.settings_help)
    products = precision.chosen(settings | point, preset_settings(study, preset))
    require_known(precision.SETTING, products, precision.PRECISIONS)
    try:
        cells = study.with_data(study.cells(config), config)
    except ValueError as error:
        raise InputError(str(error)) from error
    if not cells:
        raise InputError(f"study {study.name!r} has no cells")
    if products != precision.EXACT and not any(cell.recipe for cell in cells):
        raise InputError(f"{precision.SETTING} is the trainer's, which {study.name!r} does not use")
    jobs: list[Job] = []
    for cell in cells:
        if cell.recipe:
            cell.recipe.validate()
        chosen = seeds or each_once(cell.seeds)
        steps = cell.recipe.steps if cell.recipe else 0
        if not all(0 <= step <= steps for step in cell.snapshots):
            raise InputError(f"the snapshots of {cell.arm!r} must lie between steps 0 and {steps}")
        entry = Entry(
            cell.arm, flatten(cell.conditions), point, list(chosen), steps, definition(cell)
        )
        if any(job.entry.name == entry.name for job in jobs):
            raise InputError(f"study {study.name!r} has two cells named {entry.name!r}")
        jobs.append(Job(entry, cell, config, products))
    return jobs


def definition(cell: Cell) -> Settings:
    """The plain values that define a cell, which any later version can compare."""

    def walk(path: str, value: Any) -> Iterator[tuple[str, Any]]:
        if dataclasses.is_dataclass(value):
            # A library may gain fields between versions, so those at their defaults are left out.
            library = type(value).__module__.split(".")[0] in (
                "flax",
                "ncr",
                "ssm_hybrid",
                "statelab",
            )
            yield path, type(value).__name__
            for field in dataclasses.fields(value):
                inner = getattr(value, field.name)
                if field.name != "parent" and not (library and repr(inner) == repr(field.default)):
                    yield from walk(f"{path}.{field.name}", inner)
        elif isinstance(value, tuple | list):
            for index, item in enumerate(value):
                yield from walk(f"{path}.{index}", item)
        elif isinstance(value, int | float | str):
            yield path, value

    parts = ("model", "task", "recipe", "curriculum", "snapshots")
    return {path: value for part in parts for path, value in walk(part, getattr(cell, part))}
