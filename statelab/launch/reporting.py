"""Judges workdirs with their study's claims."""

import collections
import contextlib
import itertools
import os
from collections.abc import Sequence
from pathlib import Path

from etils import epath

from ssm_hybrid.access import Access
from ssm_hybrid.access.table import tabulate
from statelab.launch.analysis.report import Report, build_report
from statelab.launch.analysis.results import read_results
from statelab.launch.errors import InputError
from statelab.launch.loading import job_for, kept_study
from statelab.launch.planning.inheritance import standing_for
from statelab.launch.provenance.changes import between
from statelab.launch.provenance.fingerprint import Fingerprint, Fingerprinter
from statelab.launch.settings import overlaid
from statelab.launch.studies import find_study
from statelab.launch.study import Study, config_for, preset_settings
from statelab.launch.terminal import note
from statelab.launch.usercode.project import Project
from statelab.launch.usercode.trust import known
from statelab.launch.workdir import origins
from statelab.launch.workdir.store import (
    OUTPUTS,
    Workdir,
    describe,
    folder_name,
    without_conditions,
)


def report(
    *workdirs: epath.PathLike,
    out: epath.PathLike | None = None,
    study: Study | None = None,
    trust: bool = False,
) -> Report:
    """Judge one workdir, or several together, and write the report, as `statelab report` does.

    Args:
        workdirs: of one study.
        out: where the report goes; by default in the workdir, or beside the first of several.
        study: needed only for a workdir that was run from a `Study` object.
        trust: whether the workdir's code may run even if you have never run it.

    >>> import statelab, tempfile
    >>> _ = statelab.run("construction", preset="smoke", workdir=(folder := tempfile.mkdtemp()))
    A hybrid built by hand...
    >>> statelab.report(folder).path.name
    A hybrid built by hand...
    'report.html'
    """
    stores = list({store.path: store for store in map(Workdir, workdirs)}.values())
    names = {store.manifest().study for store in stores}
    if len(names) != 1:
        raise InputError(f"a report needs workdirs of one study, not of {sorted(names)}")
    target = stores[0].path
    if len(stores) > 1:
        target = target.parent / folder_name("+".join(store.path.name for store in stores), {})
    target = Workdir(out or target).path
    if [target] != [store.path for store in stores]:
        ours = (target / "verdict.json").exists() and not (target / "config.json").exists()
        if not ours and any((target / name).exists() for name in OUTPUTS):
            raise InputError(f"{target} holds other results; choose another --out")
    if len(stores) > 1:
        _require_poolable(stores)
    project = Project()
    if study is None:
        study, project = _as_edited(stores[0]) or kept_study(
            stores[0], stores[0].manifest().code, trust
        )
    with project.active():
        written = write_report(study, stores, target)
    written.print()
    return written


def _as_edited(workdir: Workdir) -> tuple[Study, Project] | None:
    """The user's own file may have new claims and figures, and count if nothing else is new."""
    manifest, project = workdir.manifest(), Project()
    file = manifest.study_file
    if not (file and known(os.fsencode(file)) and Path(file).is_file()):
        return None
    with contextlib.suppress(Exception):  # it is in the middle of an edit
        study = find_study(file, project)
        with project.active():
            settings = overlaid(preset_settings(study, manifest.preset), manifest.config)
            jobs = list(standing_for(study, manifest.preset, settings, manifest.cells))
            found = Fingerprinter(study, project).take(jobs)
        entries = [manifest.entries[job.entry.name] for job in jobs]
        changes = [
            between((entry, Fingerprint.saved(workdir, entry.fingerprint)), (job.entry, now))
            for entry, job, now in zip(entries, jobs, found, strict=True)
        ]
        whole = (study.name, len(jobs)) == (manifest.study, len(manifest.cells))
        if whole and not any(change.any for change in changes):
            return study, project
    note(f"{file} no longer computes these results, so the workdir's copy of it is used.")
    return None


def _require_poolable(workdirs: Sequence[Workdir]) -> None:
    """Seeds of one cell and config are judged together, so they must have been made alike."""
    seen: dict[str, list] = collections.defaultdict(list)
    for workdir, manifest in ((workdir, workdir.manifest()) for workdir in workdirs):
        for entry in manifest.cells:
            version = entry, Fingerprint.saved(workdir, entry.fingerprint)
            settings = manifest.config | entry.point
            seen[describe(entry.arm, entry.conditions)].append((workdir.path, settings, version))
    for name, cells in seen.items():
        for (a, one, first), (b, other, second) in itertools.combinations(cells, 2):
            alike = a != b and all(one[key] == other[key] for key in one.keys() & other.keys())
            if alike and (found := between(first, second).any):
                raise InputError(
                    f"{name} in {a} and in {b} was made by different code or data "
                    f"({'; '.join(found[:3])}); report the two apart"
                )


def write_report(study: Study, workdirs: Sequence[Workdir], target: epath.Path) -> Report:
    results = read_results(workdirs, study.tunable)
    return build_report(
        study,
        results,
        tabulate(access_of_arms(workdirs, study)),
        {"departures": _departures(study, workdirs), "origins": origins.differences(workdirs)},
        target,
    )


def access_of_arms(workdirs: Sequence[Workdir], study: Study | None) -> dict[str, Access]:
    """Each arm's access structure; or, where an arm's cells differ in it, each cell's.

    `study` measures those that a workdir of format 1 did not record.
    """
    found: dict[str, list[tuple[dict, Access]]] = collections.defaultdict(list)
    for manifest in (workdir.manifest() for workdir in workdirs):
        for entry in manifest.cells:
            access = Access.from_dict(entry.access) if entry.access else None
            if entry.access is None and study and (job := job_for(study, manifest, entry)):
                access = study.access(job.cell)
            if access:
                settings = without_conditions(manifest.config | entry.point, entry.conditions)
                found[entry.arm].append((entry.conditions | settings, access))
    named: dict[str, Access] = {}
    for arm, cells in found.items():
        first, same = cells[0]
        keys = [key for key in first if any(other.get(key) != first[key] for other, _ in cells)]
        keys = keys if any(access != same for _, access in cells) else []
        named |= {describe(arm, {k: other.get(k) for k in keys}): access for other, access in cells}
    return named


def _departures(study: Study, workdirs: Sequence[Workdir]) -> list[str]:
    """Each way in which the runs differ from the `paper` preset."""
    if not study.has_paper:
        return []
    paper = preset_settings(study, "paper")
    cells = study.cells(config_for(study, "paper", paper))
    registered = {cell.arm: len(cell.seeds) for cell in cells if not cell.optional}
    used: dict[str, list] = {key: [] for key in paper}
    seeds: dict[str, set[int]] = {arm: set() for arm in registered}
    for manifest in (workdir.manifest() for workdir in workdirs):
        for entry in manifest.cells:
            seeds.setdefault(entry.arm, set()).update(entry.seeds)
            for key, value in (manifest.config | entry.point).items():
                if value not in used.setdefault(key, []):
                    used[key].append(value)
    return [
        f"{key}: {', '.join(map(str, values))} (paper: {paper.get(key)})"
        for key, values in used.items()
        if any(v not in [paper.get(key), *study.also_published.get(key, ())] for v in values)
    ] + [
        f"{arm}: {len(ran)} seeds (paper: {registered.get(arm, 0)})"
        for arm, ran in seeds.items()
        if len(ran) != registered.get(arm)
    ]
