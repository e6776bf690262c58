"""Opens a trained seed of a workdir, on any machine."""

import tempfile
from pathlib import Path
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from statelab.launch.errors import InputError, require_known
from statelab.launch.settings import Settings, flatten
from statelab.launch.studies import find_study, studies
from statelab.launch.study import Cell, Study, Trained, config_for, preset_settings
from statelab.launch.training.step import as_arrays, state_shapes
from statelab.launch.workdir import checkpoints
from statelab.launch.workdir.store import Manifest, Workdir

STUDY_COPY = "study.py"


def load(
    workdir: epath.PathLike,
    arm: str,
    seed: int = 0,
    where: dict[str, Any] | None = None,
    *,
    study: Study | None = None,
) -> Trained:
    """A trained seed, with its `model`, `variables`, `cell` and `config`.

        trained = statelab.load("runs/ncr-cpu", "ncr", seed=0)
        reads = trained(keys, values, queries, (61,))

    `where` picks among a sweep's cells, as in {"train.lr": 0.003}. `study` is needed only for a
    workdir that was run from a Study object, which leaves no file to find.
    """
    store = Workdir(workdir)
    manifest = store.manifest()
    require_known("arm", arm, dict.fromkeys(entry.arm for entry in manifest.cells))
    entries = [entry for entry in manifest.cells if entry.arm == arm]
    wanted = flatten(where or {}).items()
    matches = [e for e in entries if wanted <= (manifest.config | e.point | e.conditions).items()]
    if len(matches) != 1:
        names = "; ".join(entry.name for entry in matches or entries)
        raise InputError(
            f'`where`, a dict such as {{"train.lr": 0.003}}, must pick one of: {names}'
        )
    entry = matches[0]
    if not store.finished(entry, seed):
        raise InputError(f"seed {seed} of {entry.name} has not finished in {store.path}")
    study = study or study_of(store)
    config = config_for(study, manifest.preset, settings_at(study, manifest, entry.point))
    for cell in study.cells(config):
        if (cell.arm, flatten(cell.conditions)) == (arm, entry.conditions):
            return open_seed(cell, config, seed, store.folder(entry, seed))
    raise InputError(f"study {manifest.study!r} no longer has the cell {entry.name}")


def settings_at(study: Study, manifest: Manifest, point: Settings) -> Settings:
    """The preset fills in any keys that are newer than the workdir."""
    return preset_settings(study, manifest.preset) | manifest.config | point


def study_of(workdir: Workdir) -> Study:
    """A user's study comes from its file or, on another machine, from the workdir's copy."""
    manifest = workdir.manifest()
    if manifest.study_file is None and manifest.study not in studies():
        raise InputError(f"{workdir.path} was run from a Study object; pass it as study= in Python")
    if manifest.study_file is None or Path(manifest.study_file).exists():
        return find_study(manifest.study_file or manifest.study)
    with tempfile.TemporaryDirectory() as folder:
        copy = Path(folder, STUDY_COPY)
        copy.write_bytes((workdir.path / "cells" / STUDY_COPY).read_bytes())
        return find_study(str(copy))


def open_seed(cell: Cell, config: ConfigDict, seed: int, folder: epath.Path) -> Trained:
    variables = None
    if cell.model and cell.task and cell.recipe:
        like = state_shapes(cell.model, *as_arrays((cell.task, cell.recipe)))
        variables = checkpoints.restore_step(folder, cell.recipe.steps, like).variables
    return Trained(cell, config, seed, variables, folder)
