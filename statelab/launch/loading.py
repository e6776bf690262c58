"""Opens a trained seed of a workdir, on any machine, with the code that trained it."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from etils import epath

from statelab.launch.errors import InputError, require_known
from statelab.launch.planning.plan import Job, definition
from statelab.launch.provenance import trials
from statelab.launch.provenance.changes import between
from statelab.launch.provenance.fingerprint import Fingerprint, Fingerprinter
from statelab.launch.settings import flatten, overlaid
from statelab.launch.studies import find_study, studies
from statelab.launch.study import Study, Trained, config_for, open_seed, preset_settings
from statelab.launch.training import precision
from statelab.launch.usercode.project import Project
from statelab.launch.workdir import origins
from statelab.launch.workdir.kept import kept
from statelab.launch.workdir.store import Entry, Manifest, Workdir


def load(
    workdir: epath.PathLike,
    arm: str,
    seed: int = 0,
    where: dict[str, Any] | None = None,
    *,
    study: Study | None = None,
    trust: bool = False,
) -> Trained:
    """A finished seed, with its `model`, `variables`, `cell` and `config`.

    Args:
        workdir, arm, seed: which one.
        where: picks among a sweep's cells, as in {"train.lr": 0.003}.
        study: needed only for a workdir that was run from a `Study` object. It is refused if its
            model has changed.
        trust: whether the workdir's code may run even if you have never run it.

    >>> import statelab, tempfile
    >>> _ = statelab.run("construction", preset="smoke", workdir=(folder := tempfile.mkdtemp()))
    A hybrid built by hand...
    >>> statelab.load(folder, "hybrid", seed=1).config.task.planted
    8
    """
    store = Workdir(workdir)
    manifest = store.manifest()
    entry = _pick(manifest, arm, where or {})
    if not store.finished(entry, seed):
        raise InputError(f"seed {seed} of {entry.name} has not finished in {store.path}")
    folder = store.folder(entry, seed)
    origin = origins.history(folder)[-1]
    project = Project()
    if study is None:
        study, project = kept_study(store, origin.get("code", manifest.code), trust)
    with project.active(), _all_there(store):
        if (job := job_for(study, manifest, entry)) is None:
            raise InputError(f"study {manifest.study!r} no longer has the cell {entry.name}")
        (now,) = Fingerprinter(study, project).take([job], measuring=False)
        then = Fingerprint.saved(store, origin.get("fingerprint", entry.fingerprint))
        changes = between((entry, then), (job.entry, now))
        # A task that lacks its data, which loading does without, cannot be tried.
        untried = changes.unsure_training and job.entry.definition == entry.definition
        if found := changes.model or (untried and trials.training(job, seed, folder)):
            raise InputError(
                f"seed {seed} of {entry.name} in {store.path} was trained with another model "
                f"({'; '.join(found[:3])}); undo the change, or train it in a new workdir"
            )
        return open_seed(job.cell, job.config, seed, folder)


def _pick(manifest: Manifest, arm: str, where: dict[str, Any]) -> Entry:
    require_known("arm", arm, dict.fromkeys(entry.arm for entry in manifest.cells))
    entries = [entry for entry in manifest.cells if entry.arm == arm]
    wanted = flatten(where).items()
    matches = [e for e in entries if wanted <= (manifest.config | e.point | e.conditions).items()]
    if len(matches) != 1:
        names = "; ".join(entry.name for entry in matches or entries)
        raise InputError(
            f'`where`, a dict such as {{"train.lr": 0.003}}, must pick one of: {names}'
        )
    return matches[0]


def job_for(study: Study, manifest: Manifest, entry: Entry) -> Job | None:
    """A saved cell as `study` builds it, with no outside data."""
    # The preset fills in any keys that are newer than the workdir.
    preset = preset_settings(study, manifest.preset)
    settings = overlaid(preset, manifest.config | entry.point)
    config = config_for(study, manifest.preset, settings)
    for cell in study.cells(config):
        if (cell.arm, flatten(cell.conditions)) == (entry.arm, entry.conditions):
            rebuilt = dataclasses.replace(entry, definition=definition(cell))
            return Job(rebuilt, cell, config, precision.chosen(settings, preset))
    return None


def kept_study(workdir: Workdir, code: str | None, trust: bool) -> tuple[Study, Project]:
    """A built-in study, or a user's from the copy named `code`."""
    file, sources = kept(workdir, code)
    name, project = workdir.manifest().study, Project(sources, trust)
    if file is None and name not in studies():
        raise InputError(f"{workdir.path} was run from a Study object; pass it as study= in Python")
    with _all_there(workdir):
        return find_study(file or name, project), project


@contextlib.contextmanager
def _all_there(workdir: Workdir) -> Iterator[None]:
    try:
        yield
    except (ImportError, FileNotFoundError) as error:
        raise InputError(f"the study of {workdir.path} needs more than it kept: {error}") from error
