"""Takes a workdir for a run: checks what it holds against the plan, and then records the plan."""

import contextlib
import dataclasses
import datetime
import shlex
from collections.abc import Collection, Sequence
from pathlib import Path

import jax

from statelab.data.files import in_parallel
from statelab.launch.planning.inheritance import new_keys, standing_for
from statelab.launch.planning.plan import Job, Plan
from statelab.launch.provenance import adoption
from statelab.launch.provenance.fingerprint import Fingerprint, Fingerprinter
from statelab.launch.provenance.guard import Comparison
from statelab.launch.workdir import kept
from statelab.launch.workdir.lock import exclusive
from statelab.launch.workdir.origins import Origin
from statelab.launch.workdir.store import Manifest, Workdir
from statelab.launch.workdir.versions import commit_of, versions


def claim(
    plan: Plan,
    workdir: Workdir,
    reader: Fingerprinter,
    fingerprints: Sequence[Fingerprint],
    held: contextlib.ExitStack,
) -> list[list[int]]:
    """Returns each job's unfinished seeds. `held` keeps the lock."""
    wanted, old = plan.manifest(), Workdir(plan.request.source) if plan.request.source else None
    # Refuse another run's folder before adding even a lock file to it.
    workdir.merged(wanted, new_keys(plan, workdir.begun()))
    if old:
        adoption.require_adoptable(plan, old, fingerprints)
    held.enter_context(exclusive(workdir.path))

    saved = workdir.begun()
    # The report will set the other cells beside these, so they must be unchanged too.
    others = [e for name, e in saved.entries.items() if name not in wanted.entries] if saved else []
    more = list(standing_for(plan.study, plan.request.preset, plan.settings, others))
    jobs, fingerprints = [*plan.jobs, *more], [*fingerprints, *reader.take(more)]
    compared = compare(plan, workdir, saved, jobs, fingerprints)
    for comparison in compared:
        if comparison.results or comparison.job.entry.seeds:
            comparison.require_same()
    for comparison in compared:
        if comparison.job.entry.seeds and comparison.changes.measuring:
            _drop_seals(workdir, comparison.job)

    # A stopped cell that is not asked for keeps its record, to be checked when it is.
    stopped = {c.saved.name for c in compared if not (c.results or c.job.entry.seeds)}
    checked = [
        (j, f) for j, f in zip(jobs, fingerprints, strict=True) if j.entry.name not in stopped
    ]
    in_parallel(lambda f: f.save(workdir), {f.name: f for _, f in checked}.values())
    entries = [
        dataclasses.replace(job.entry, fingerprint=f.name, access=_access(plan, job))
        for job, f in checked
    ]
    manifest = workdir.merged(dataclasses.replace(wanted, cells=entries), new_keys(plan, saved))
    code = kept.keep(workdir, wanted.study_file, reader.sources())
    workdir.save(
        dataclasses.replace(manifest, code=code, source=manifest.source or plan.request.source)
    )
    if old:
        for job in plan.jobs:
            adoption.adopt(job, old, workdir)
    return [workdir.seeds(job.entry, finished=False) for job in plan.jobs]


def compare(
    plan: Plan,
    workdir: Workdir,
    saved: Manifest | None,
    jobs: Sequence[Job],
    fingerprints: Sequence[Fingerprint | None],
    ignored: Collection[str] = (),
) -> list[Comparison]:
    entries = saved.entries if saved else {}
    return [
        Comparison.of(plan, workdir, entries[job.entry.name], job, fingerprint, ignored)
        for job, fingerprint in zip(jobs, fingerprints, strict=True)
        if job.entry.name in entries
    ]


def this_run(plan: Plan, workdir: Workdir) -> Origin:
    """What a seed records of the run that works on it."""
    return {
        "time": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "command": shlex.join(["statelab", "run", *plan.request.arguments()]),
        "commit": commit_of([*plan.project.folders, Path.cwd()][0]),
        "hardware": {
            "device": jax.devices()[0].device_kind,
            "devices": jax.device_count(),
            "processes": jax.process_count(),
        },
        "versions": versions(),
        "code": workdir.manifest().code,
    }


def _access(plan: Plan, job: Job) -> dict:
    access = plan.study.access(job.cell)
    return dataclasses.asdict(access) if access else {}


def _drop_seals(workdir: Workdir, job: Job) -> None:
    """No seed of the cell is measured yet, and the code that sealed these has been replaced."""
    for seal in workdir.folder(job.entry, 0).parent.glob("seed-*/seal.json"):
        seal.unlink()
