"""Plans a request in the light of the workdir that it resumes, or starts from."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator

from statelab.launch.errors import InputError
from statelab.launch.planning.plan import Job, Plan, jobs_at, make_plan
from statelab.launch.planning.request import Request
from statelab.launch.settings import Settings
from statelab.launch.study import Study
from statelab.launch.terminal import note
from statelab.launch.workdir.store import Entry, Manifest, Workdir, differing
from statelab.launch.workdir.versions import statelab_version


def first_plan(request: Request, study: Study | None = None) -> Plan:
    """With `--from`, the other workdir gives the preset, settings, cells and seeds."""
    if not request.source:
        return make_plan(request, study)
    source = Workdir(request.source)
    old = source.manifest()
    if request.preset not in (old.preset, Request.preset):
        raise InputError(f"{source.path} has the preset {old.preset}, which --from keeps")
    request = dataclasses.replace(request, preset=old.preset, source=str(source.path))
    return make_plan(request, study, old.config, old.cells)


def plan_to_run(request: Request, study: Study | None = None) -> Plan:
    plan = first_plan(request, study)
    if not (standing := standing_values(plan, Workdir(plan.workdir).begun())):
        return plan
    note(f"The workdir's own values stand: {', '.join(f'{k}={v}' for k, v in standing.items())}")
    request = dataclasses.replace(request, workdir=plan.workdir)
    return make_plan(request, study, plan.settings | standing)


def standing_values(plan: Plan, saved: Manifest | None) -> Settings:
    """What the user has not set, where another statelab or `--from` gave it another default."""
    if (
        not saved
        or plan.request.source
        or (saved.study, saved.preset) != (plan.study.name, plan.request.preset)
    ):
        return {}
    if saved.versions["statelab"] == statelab_version() and not saved.source:
        return {}
    keys = differing(saved.config, plan.settings, plan.given)
    return {key: saved.config[key] for key in keys if key in saved.config and key in plan.settings}


def new_keys(plan: Plan, saved: Manifest | None) -> set[str]:
    """Settings that the study has gained since, and that the user has left at their defaults."""
    known = {*saved.config, *saved.cells[0].point} if saved else set()
    return plan.settings.keys() - known - set(plan.given)


def standing_for(
    study: Study, preset: str, settings: Settings, entries: Iterable[Entry]
) -> Iterator[Job]:
    """The jobs that stand today for saved cells, with no seeds. Some may have none."""
    names, points = set(), {}
    for entry in entries:
        names.add(entry.name)
        points[repr(entry.point)] = entry.point
    for point in points.values():
        with contextlib.suppress(InputError):
            for job in jobs_at(study, preset, settings, point, None):
                if job.entry.name in names:
                    yield dataclasses.replace(job, entry=dataclasses.replace(job.entry, seeds=[]))
