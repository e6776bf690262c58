"""A run from start to finish: train, seal, measure and report, skipping what is done."""

import contextlib
import itertools
import time
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath

from statelab.data.files import in_parallel, read_json, write_json
from statelab.launch.analysis.report import Report
from statelab.launch.claiming import claim, this_run
from statelab.launch.errors import InputError
from statelab.launch.planning.inheritance import plan_to_run
from statelab.launch.planning.mixers import require_sound_mixers
from statelab.launch.planning.plan import Job, Plan
from statelab.launch.planning.request import Request
from statelab.launch.planning.seeds import MAX_SEEDS, parse_seeds
from statelab.launch.planning.sizing import require_room
from statelab.launch.provenance.fingerprint import Fingerprinter
from statelab.launch.provenance.guard import files_read
from statelab.launch.reporting import write_report
from statelab.launch.settings import flatten, plain
from statelab.launch.study import Study, open_seed, restored
from statelab.launch.terminal import note
from statelab.launch.training import devices, processes
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.loop import train
from statelab.launch.training.processes import Cluster
from statelab.launch.training.progress import Monitor
from statelab.launch.training.startup import jax_started
from statelab.launch.workdir import origins, seals
from statelab.launch.workdir.checkpoints import Damaged
from statelab.launch.workdir.origins import Origin
from statelab.launch.workdir.store import SUMMARY, Workdir, summary_in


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
    source: epath.PathLike | None = None,
    extra_arms: Iterable[str] | str = (),
    suites: Iterable[str] | str | None = None,
) -> Report | None:
    """Train, measure and judge a study, as `statelab run` does. Calling it again resumes.

    Args:
        study: a name from `studies()`, the path of a Python file, or a `Study`.
        overrides: settings by their dotted keys, such as {"task.K": 12}.
        preset: "smoke" takes seconds, "cpu" takes minutes, and "paper" is as published.
        workdir: where results go; by default a folder under runs/.
        seeds: for every arm; by default each arm's own.
        arms: the arms to run; by default all that are not optional.
        sweep: a list of values for each key of a grid.
        config: a Python file that defines `configure(config)`, `SWEEP`, or both.
        group: the most seeds that a device trains at once.
        source: a workdir whose trained seeds to start from, as `--from` is.
        extra_arms: optional arms to add, as `--with` does.
        suites: of a comparison, by default all.

    Returns:
        The report. Of several processes, only the first gets it.

    >>> import statelab, tempfile
    >>> statelab.run("construction", preset="smoke", workdir=tempfile.mkdtemp()).pending
    A hybrid built by hand...
    0
    """
    if isinstance(seeds, str):
        chosen: Any = parse_seeds(seeds)
    else:
        chosen = None if seeds is None else list(itertools.islice(_each(seeds), MAX_SEEDS + 1))
    request = Request(
        study=study.name if isinstance(study, Study) else str(study),
        preset=preset,
        workdir=str(workdir) if workdir else None,
        seeds=chosen,
        arms=None if arms is None else list(_each(arms)),
        overrides={key: plain(value) for key, value in (overrides or {}).items()},
        sweep={key: list(map(plain, _each(values))) for key, values in (sweep or {}).items()},
        config=str(config) if config else None,
        group=group,
        source=str(source) if source else None,
        extra_arms=list(_each(extra_arms)),
        suites=None if suites is None else list(_each(suites)),
    )
    return execute(request, study=study if isinstance(study, Study) else None)


def _each(items: Any) -> Iterable[Any]:
    """One string may list several, with commas."""
    if isinstance(items, str):
        return [item.strip() for item in items.split(",")]
    return map(plain, items) if np.iterable(items) else [plain(items)]


def execute(
    request: Request, cluster: Cluster | None = None, study: Study | None = None
) -> Report | None:
    began, plan, monitor = time.perf_counter(), plan_to_run(request, study), Monitor()
    workdir, preset = Workdir(plan.workdir), flatten(plan.study.config(plan.request.preset))
    most_seeds = max(len(job.entry.seeds) for job in plan.jobs)
    batch = max(job.cell.recipe.batch if job.cell.recipe else 1 for job in plan.jobs)
    reader = Fingerprinter(plan.study, plan.project)
    with (
        plan.project.active(),
        jax_started(most_seeds, batch, cluster),
        contextlib.ExitStack() as held,
        processes.in_lockstep(),  # so the others wait for the report, however long it takes
    ):
        available = devices.memory_per_device()
        with monitor.timing("compiling"):
            require_sound_mixers(job.cell.model for job in plan.jobs)
        for job in plan.jobs:
            require_room(job, preset, available, jax.device_count())
            plan.study.rehearse(job.cell, job.config)
        if plan.from_object:
            held.enter_context(reader.noting_state(plan.jobs[0]))
        with monitor.timing("compiling"):
            fingerprints = reader.take(plan.jobs)
        pending = processes.on_leader(lambda: claim(plan, workdir, reader, fingerprints, held))
        if not (workdir.path / "config.json").exists():
            raise InputError(f"{workdir.path} must be on storage that every process shares")
        origin = this_run(plan, workdir)
        for job, found, seeds in zip(plan.jobs, fingerprints, pending, strict=True):
            if seeds:
                made = origin | {"fingerprint": found.name, "own code": found.own_code}
                _complete(plan, job, seeds, workdir, made, monitor)
        if not processes.is_leader():
            return None
        report = write_report(plan.study, [workdir], workdir.path)
    phases = "".join(f", {seconds:.1f} s {phase}" for phase, seconds in monitor.seconds.items())
    hardware = f"{jax.device_count()} × {jax.devices()[0].device_kind}"
    note(f"Took {time.perf_counter() - began:.1f} s on {hardware}{phases}.")
    report.print()
    return report


def _complete(
    plan: Plan, job: Job, seeds: Sequence[int], workdir: Workdir, origin: Origin, monitor: Monitor
) -> None:
    folders = {seed: workdir.folder(job.entry, seed) for seed in seeds}
    monitor.label = job.entry.name
    processes.on_leader(lambda: in_parallel(lambda f: origins.record(f, origin), folders.values()))
    # All of a cell trains before any of it is measured, so a resumed run forms the same groups.
    if job.cell.recipe and not processes.on_leader(lambda: _all_trained(job, folders.values())):
        group = plan.request.group
        train(CompiledCell(job.cell, len(seeds), group, monitor, job.precision), folders)
    for seed in seeds[jax.process_index() :: jax.process_count()]:
        with monitor.timing("measuring"):
            _measure(plan, job, seed, workdir)
    processes.wait_for_all()


def _all_trained(job: Job, folders: Collection[epath.Path]) -> bool:
    """If so, no training step need be compiled."""
    try:
        summed_up = all(map(summary_in, folders))
        return summed_up and all(restored(job.cell, folder) for folder in folders)
    except Damaged:
        return False


def _checked(row: Any) -> dict[str, Any]:
    try:
        if not {"arm", "seed"} & row.keys() and isinstance(row["metric"], str):
            return {**row, "value": float(row["value"])}
    except (AttributeError, KeyError, TypeError, ValueError):
        pass
    raise InputError(
        f"measure must yield dicts with a `metric`, one number as `value`, and no `arm` or `seed`; "
        f"it gave {row!r:.200}. The trained seeds are kept"
    )


def _measure(plan: Plan, job: Job, seed: int, workdir: Workdir) -> None:
    study, folder = plan.study, workdir.folder(job.entry, seed)
    trained = open_seed(job.cell, job.config, seed, folder)
    with files_read(plan.project, workdir, __file__) as files:
        if (prediction := study.predict(trained)) is not None:
            seals.seal(folder / "seal.json", prediction, trained.fingerprint)
        rows = [_checked(row) for row in study.measure(trained)]
    summary = read_json(folder / SUMMARY) if job.cell.recipe else {"rows": [], "loss": []}
    result = {"rows": summary["rows"] + rows, "loss": summary["loss"], "files": files}
    write_json(folder / "result.json", result | {"sealed": prediction is not None})
