"""A checkpoint goes only when it is proven corrupt, or a newer sound one exists."""

import errno
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from etils import epath
from orbax.checkpoint import v1 as ocp

import statelab
from statelab.launch.errors import InputError, Preempted
from statelab.launch.training import loop
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.workdir import arrays, checkpoints
from tests.launch import toy_study
from tests.launch.helpers import interrupt_after, parameters, run_toy, saved_steps, snapshot

# Written by version 0.1.0: the toy's `narrow` arm, with seed 0 finished and seed 1 stopped at 15.
FORMAT_1 = Path(__file__).with_name("format_1.zip")


def checkpoint(workdir, seed=1):
    return next(workdir.glob(f"cells/*/seed-{seed}/checkpoints/{saved_steps(workdir, seed)[-1]}"))


def damage(folder, how):
    for file in [path for path in folder.rglob("d/*") if path.is_file()]:
        data = bytearray(file.read_bytes())
        data[len(data) // 3] ^= 1
        file.write_bytes(data if how == "one byte" else data[:10])
    if how == "emptied":
        shutil.rmtree(folder)
        folder.mkdir()


def failing(error):
    def fail(*_):
        raise error

    return fail


@pytest.fixture
def released(tmp_path):
    shutil.unpack_archive(FORMAT_1, tmp_path / "old")
    return tmp_path / "old"


@pytest.mark.parametrize("how", ["truncated", "one byte", "emptied"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(half_done, clean, how, caplog):
    sound, _ = saved_steps(half_done, 1)
    damage(newest := checkpoint(half_done), how)
    run_toy(half_done)
    assert f"{newest} is damaged" in caplog.text and saved_steps(half_done, 1) == [sound, 60]
    for seed in range(3):
        np.testing.assert_array_equal(parameters(half_done, seed), parameters(clean, seed))


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.EIO, os.strerror(errno.EIO)),
        FileNotFoundError(errno.ENOENT, "a library's own file"),
        ValueError("the process was not present in the provided list"),
        ValueError("DATA_LOSS, although every file has its hash"),
        MemoryError(),
    ],
)
def test_an_error_that_proves_nothing_stops_the_run_with_all_kept(half_done, monkeypatch, error):
    checkpoints = list(half_done.glob("cells/*/*/checkpoints"))
    before = list(map(snapshot, checkpoints))
    monkeypatch.setattr(arrays, "read_tree", failing(error))
    with pytest.raises(OSError, match=r"cannot read checkpoint.*which is kept"):
        run_toy(half_done)
    assert len(before) == 3 and list(map(snapshot, checkpoints)) == before


def test_a_renamed_layer_is_named_and_is_no_damage(half_done):
    file = half_done / "renamed.py"
    file.write_text(Path(toy_study.__file__).read_text().replace("(self.width)", "(8, name='a')"))
    before = snapshot(half_done / "cells")
    with pytest.raises(InputError, match=r"MLP\.__call__ has changed"):
        statelab.run(file, workdir=half_done, arms="narrow")
    assert snapshot(half_done / "cells") == before


def test_saving_logs_nothing(tmp_path, caplog):
    arrays.write_tree(epath.Path(tmp_path / "tree"), {"a": np.ones(2)})
    assert caplog.text == ""


def test_a_full_disk_loses_nothing(half_done, clean, monkeypatch):
    before = saved_steps(half_done)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"cannot save.*No space"):
        patch.setattr(arrays, "write_tree", failing(OSError(errno.ENOSPC, "")))
        run_toy(half_done)
    assert saved_steps(half_done) == before
    run_toy(half_done)
    assert (half_done / "results.csv").read_text() == (clean / "results.csv").read_text()


def test_saving_spares_sound_checkpoints_and_other_files(tmp_path):
    folder, like = epath.Path(tmp_path), {"x": np.zeros(2)}
    for step in 1, 2, 9, 5:
        checkpoints.save(folder, step, {"x": np.full(2, float(step))})
    checkpoints.save(folder, 9, like)
    for name in "notes", "3.tmpab12":
        (tmp_path / "checkpoints" / name).mkdir()
    checkpoints.prune(folder, newest=5, previous=2)
    assert {path.name for path in tmp_path.glob("checkpoints/*")} == {"2", "5", "9", "notes"}
    assert checkpoints.restore(folder, like)["x"].tolist() == [9, 9]


def test_training_goes_on_during_a_save(tmp_path, monkeypatch):
    finished, advance, save = threading.Event(), CompiledCell.advance, checkpoints.save

    def advance_and_tell(cell, states, task, first, stop):
        if stop == 60:
            finished.set()
        return advance(cell, states, task, first, stop)

    monkeypatch.setattr(loop, "SAVE_SECONDS", 0)
    monkeypatch.setattr(CompiledCell, "advance", advance_and_tell)
    monkeypatch.setattr(checkpoints, "save", lambda *args: finished.wait(60) and save(*args))
    run_toy(tmp_path, seeds=[0])
    assert saved_steps(tmp_path) == [1, 60]


def test_orbax_alone_opens_a_checkpoint(clean):
    saved = ocp.load(checkpoint(clean))["state"]["variables"]["params"]
    trained = statelab.load(clean, "narrow", 1).variables["params"]
    np.testing.assert_array_equal(saved["Dense_0"]["kernel"], trained["Dense_0"]["kernel"])


def test_a_released_workdir_reports_loads_resumes_and_takes_more_seeds(released, clean, capsys):
    study, before = toy_study.STUDY, snapshot(released / "cells/narrow,n=2/seed-0")
    assert [(s.state, s.step) for s in statelab.status(released)] == [("done", 60), ("stopped", 15)]
    assert statelab.report(released, study=study).pending == 1
    assert statelab.load(released, "narrow", study=study)(np.ones((4, 2))).shape == (4,)
    with pytest.raises(InputError, match=r'train\.precision is "highest" there'):
        statelab.run(study, {"train.precision": "default"}, workdir=released)
    rows = statelab.run(study, workdir=released, arms="narrow").rows
    assert "resuming seed 1 from step 15" in capsys.readouterr().err
    want = statelab.report(clean).rows
    np.testing.assert_allclose(rows["value"], want["value"], atol=2e-5)
    assert snapshot(released / "cells/narrow,n=2/seed-0") == before
    assert json.loads((released / "config.json").read_text())["format"] == 2


def test_a_released_checkpoint_is_passed_over_only_on_proof(released, monkeypatch, caplog):
    run = {"workdir": released, "arms": "narrow", "seeds": [1]}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="which is kept"):
        patch.setattr(arrays, "read_tree", failing(ValueError("something new")))
        statelab.run(toy_study.STUDY, **run)
    damage(newest := checkpoint(released), "truncated")
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 16)
        statelab.run(toy_study.STUDY, **run)
    assert f"{newest} is damaged" in caplog.text
