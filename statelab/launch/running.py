"""A run from start to finish: train, seal, measure and report, skipping what is done."""

import contextlib
import functools
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
from etils import epath

from statelab.data.files import read_json, write_file, write_json
from statelab.launch.analysis.report import Report
from statelab.launch.errors import InputError
from statelab.launch.loading import STUDY_COPY, open_seed
from statelab.launch.planning.plan import Job, Plan, make_plan
from statelab.launch.planning.request import Request
from statelab.launch.planning.sizing import require_room
from statelab.launch.reporting import write_report
from statelab.launch.settings import flatten
from statelab.launch.study import Study
from statelab.launch.terminal import note
from statelab.launch.training import devices, processes
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.loop import train
from statelab.launch.training.processes import Cluster
from statelab.launch.training.progress import Monitor
from statelab.launch.training.startup import jax_started
from statelab.launch.workdir import seals
from statelab.launch.workdir.lock import exclusive
from statelab.launch.workdir.store import SUMMARY, Workdir


def run(
    study: str | Path | Study,
    overrides: Mapping[str, Any] | None = None,
    *,
    preset: str = "cpu",
    workdir: epath.PathLike | None = None,
    seeds: Iterable[int] | int | str | None = None,
    arms: Iterable[str] | str | None = None,
    sweep: Mapping[str, Iterable[Any]] | None = None,
    config: str | Path | None = None,
    group: int | None = None,
) -> Report | None:
    """Do what `statelab run` does. Of several processes, the first gets the report.

    report = statelab.run("ncr", {"task.K": 12}, seeds=range(5))
    report.verdicts, report.rows, report.path
    """

    def listed(items: Any) -> str | None:
        several = isinstance(items, Iterable) and not isinstance(items, str)
        return ",".join(map(str, items)) if several else None if items is None else str(items)

    request = Request(
        study=study.name if isinstance(study, Study) else str(study),
        preset=preset,
        workdir=str(workdir) if workdir else None,
        seeds=listed(seeds),
        arms=listed(arms),
        overrides=tuple(f"{key}={value}" for key, value in (overrides or {}).items()),
        sweep=tuple(f"{key}={listed(values)}" for key, values in (sweep or {}).items()),
        config=str(config) if config else None,
        group=group,
    )
    return execute(request, study=study if isinstance(study, Study) else None)


def execute(
    request: Request, cluster: Cluster | None = None, study: Study | None = None
) -> Report | None:
    began, plan, monitor = time.perf_counter(), make_plan(request, study), Monitor()
    workdir, preset = Workdir(plan.workdir), flatten(plan.study.config(request.preset))
    most_seeds = max(len(job.entry.seeds) for job in plan.jobs)
    batch = max(job.cell.recipe.batch if job.cell.recipe else 1 for job in plan.jobs)
    with (
        jax_started(most_seeds, batch, cluster),
        contextlib.ExitStack() as held,
        processes.in_lockstep(),  # so the others wait for the report, however long it takes
    ):
        available = devices.memory_per_device()
        for job in plan.jobs:
            require_room(job, preset, available)
        pending = processes.on_leader(functools.partial(_claim, plan, request, workdir, held))
        if not (workdir.path / "config.json").exists():
            raise InputError(f"{workdir.path} must be on storage that every process shares")
        for job, seeds in zip(plan.jobs, pending, strict=True):
            if seeds:
                _complete(plan.study, job, seeds, workdir, request.group, monitor)
        if not processes.is_leader():
            return None
        report = write_report(plan.study, [workdir], workdir.path)
    phases = "".join(f", {seconds:.1f} s {phase}" for phase, seconds in monitor.seconds.items())
    hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    note(f"Took {time.perf_counter() - began:.1f} s on {hardware}{phases}.")
    report.print()
    return report


def _claim(plan: Plan, request: Request, workdir: Workdir, held: contextlib.ExitStack) -> list:
    """Lock the workdir and record the plan in it. Returns each job's unfinished seeds."""
    wanted = plan.manifest(request)
    workdir.merged(wanted)  # refuse another run's folder before adding even a lock file to it
    held.enter_context(exclusive(workdir.path))
    workdir.save(workdir.merged(wanted))
    if file := wanted.study_file:
        copy, code = workdir.path / "cells" / STUDY_COPY, Path(file).read_bytes()
        if not copy.exists() or not workdir.started():
            write_file(copy, code)
        elif copy.read_bytes() != code:
            note(f"{file} differs from {copy}, which began this workdir; finished seeds are kept.")
    return [workdir.seeds(entry, finished=False) for entry in wanted.cells]


def _complete(
    study: Study,
    job: Job,
    seeds: Sequence[int],
    workdir: Workdir,
    group: int | None,
    monitor: Monitor,
) -> None:
    folders = {seed: workdir.folder(job.entry, seed) for seed in seeds}
    monitor.label = job.entry.name
    # All of a cell trains before any of it is measured, so a resumed run forms the same groups.
    if job.cell.recipe:
        train(CompiledCell(job.cell, len(seeds), group, monitor, job.precision), folders)
    for seed in seeds[jax.process_index() :: jax.process_count()]:
        with monitor.timing("measuring"):
            _measure(study, job, seed, folders[seed])
    processes.wait_for_all()


def _measure(study: Study, job: Job, seed: int, folder: epath.Path) -> None:
    trained = open_seed(job.cell, job.config, seed, folder)
    if (prediction := study.predict(trained)) is not None:
        seals.seal(folder / "seal.json", prediction, trained.fingerprint)
    rows = [{**row, "value": float(row["value"])} for row in study.measure(trained)]
    summary = read_json(folder / SUMMARY) if job.cell.recipe else {"rows": [], "loss": []}
    result = {"rows": summary["rows"] + rows, "loss": summary["loss"]}
    write_json(folder / "result.json", result | {"sealed": prediction is not None})
