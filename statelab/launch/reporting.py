"""Judges workdirs with their study's claims."""

import collections
import itertools
from collections.abc import Sequence

from etils import epath

from ssm_hybrid.access import Access
from ssm_hybrid.access.table import tabulate
from statelab.launch.analysis.report import Report, build_report
from statelab.launch.analysis.results import read_results
from statelab.launch.errors import InputError
from statelab.launch.loading import settings_at, study_of
from statelab.launch.settings import flatten
from statelab.launch.study import Study, config_for, preset_settings
from statelab.launch.workdir.store import (
    OUTPUTS,
    Workdir,
    describe,
    folder_name,
    without_conditions,
)


def report(
    *workdirs: epath.PathLike, out: epath.PathLike | None = None, study: Study | None = None
) -> Report:
    """Do what `statelab report` does: judge one workdir, or several together."""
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
    written = write_report(study or study_of(stores[0]), stores, target)
    written.print()
    return written


def write_report(study: Study, workdirs: Sequence[Workdir], target: epath.Path) -> Report:
    results = read_results(workdirs)
    return build_report(
        study.title or study.name,
        results,
        study.claims,
        study.figures,
        study.compared,
        tabulate(access_of_arms(study, workdirs)),
        _departures(study, workdirs),
        target,
    )


def access_of_arms(study: Study, workdirs: Sequence[Workdir]) -> dict[str, Access]:
    """Each arm's access structure; or, where an arm's cells differ in it, each cell's."""
    found: dict[str, list[tuple[dict, Access]]] = collections.defaultdict(list)
    for manifest in (workdir.manifest() for workdir in workdirs):
        for point, entries in itertools.groupby(manifest.cells, lambda entry: entry.point):
            settings = settings_at(study, manifest, point)
            wanted = [(entry.arm, entry.conditions) for entry in entries]
            for cell in study.cells(config_for(study, manifest.preset, settings)):
                conditions = flatten(cell.conditions)
                if (cell.arm, conditions) in wanted and (access := study.access(cell)):
                    columns = conditions | without_conditions(settings, conditions)
                    found[cell.arm].append((columns, access))
    named: dict[str, Access] = {}
    for arm, cells in found.items():
        first, same = cells[0]
        keys = [key for key in first if any(other.get(key) != first[key] for other, _ in cells)]
        keys = keys if any(access != same for _, access in cells) else []
        named |= {describe(arm, {k: other.get(k) for k in keys}): access for other, access in cells}
    return named


def _departures(study: Study, workdirs: Sequence[Workdir]) -> list[str]:
    """Each way in which the runs differ from the `paper` preset."""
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
