"""Seeds and batches that do not fit a device."""

import dataclasses
import math

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import statelab
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.training import compilation, devices
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.grouping import Share, largest_share
from statelab.launch.training.objective import kept_bytes
from statelab.launch.training.progress import Monitor
from statelab.launch.training.state import state_shapes
from statelab.launch.training.step import Program
from statelab.launch.training.trees import as_arrays
from statelab.launch.training.tuning import Tuning, tuning
from tests.launch.cells import toy_cell
from tests.launch.helpers import parameters, run_toy

pytestmark = pytest.mark.usefixtures("unoptimised")

ACCELERATOR = Tuning(None, None, 2**15)


def test_a_cpus_slices_train_as_a_whole_batch(tmp_path, monkeypatch):
    run_toy(tmp_path / "whole", seeds=range(8))
    monkeypatch.setattr(compilation, "tuning", lambda: Tuning(4, 1, 1))
    monkeypatch.setattr("statelab.launch.training.step.kept_bytes", lambda *args: (0, 332))
    run_toy(tmp_path / "sliced", seeds=range(8))
    whole, sliced = (parameters(tmp_path / name, 5) for name in ("whole", "sliced"))
    assert 0 < np.abs(whole - sliced).max() < 2e-5


def test_groups_shrink_to_fit_the_memory(monkeypatch):
    cell = toy_cell()
    whole = CompiledCell(cell, 32, None, Monitor())
    needed = whole.memory(whole.program.layout, Share(4, 24))
    monkeypatch.setattr(devices, "memory_per_device", lambda: int(0.7 * needed))
    assert (whole.size, CompiledCell(cell, 32, None, Monitor()).size) == (32, 16)


def test_a_seed_too_large_for_an_accelerator_accumulates_its_gradient(tmp_path, monkeypatch):
    monkeypatch.setattr(compilation, "tuning", lambda: ACCELERATOR)
    large, cell = {"train.batch": 8 * 1500, "model.width": 128}, toy_cell()
    cell = dataclasses.replace(
        cell, model=cell.model.clone(width=128), recipe=cell.recipe.replace(batch=8 * 1500)
    )
    run_toy(tmp_path / "whole", large, seeds=[0])
    whole = CompiledCell(cell, 1, None, Monitor())
    room = whole.memory(whole.program.layout, Share(1, 1500)) / 4
    monkeypatch.setattr(devices, "memory_per_device", lambda: room)
    sliced = CompiledCell(cell, 1, None, Monitor())
    assert whole.program.examples == 1500 > 3 * sliced.program.examples > 100
    assert sliced.memory(whole.program.layout, Share(1, sliced.program.examples)) <= room
    run_toy(tmp_path / "sliced", large, seeds=[0])
    want, got = (parameters(tmp_path / name, 0) for name in ("whole", "sliced"))
    assert 0 < np.abs(got - want).max() < 1e-4


@pytest.mark.parametrize(("examples", "size", "slices"), [(2 * 24, 16, 1), (10, 8, 4)])
def test_a_compiler_that_runs_out_of_memory_gets_less(examples, size, slices, monkeypatch):
    def as_a_tpu(program, name, structure, shapes, compile_=compilation._compile):
        if shapes[0].shape[0] // 8 * program.examples > examples:
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Ran out of memory in space hbm")
        return compile_(program, name, structure, shapes)

    monkeypatch.setattr(compilation, "tuning", lambda: ACCELERATOR)
    monkeypatch.setattr(compilation, "_compile", as_a_tpu)
    cell = CompiledCell(toy_cell(), 64, None, Monitor())
    assert (cell.size, 24 // cell.program.examples) == (size, slices)


def test_a_compilers_other_errors_are_not_taken_for_a_lack_of_memory(monkeypatch):
    def broken(*_):
        raise jax.errors.JaxRuntimeError("INTERNAL: no such kernel")

    monkeypatch.setattr(compilation, "_compile", broken)
    with pytest.raises(jax.errors.JaxRuntimeError, match="no such kernel"):
        CompiledCell(toy_cell(), 8, None, Monitor())


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 300), st.integers(11, 5000), st.booleans())
def test_a_share_fits_and_divides_the_batch(seeds, batch, room, refusing):
    def memory(share):
        needed = share.seeds * (10 + share.examples)
        return math.inf if refusing and needed > room else needed

    share, needed = largest_share(Share(seeds, batch), seeds, batch, memory, room)
    assert needed == memory(share) <= room and batch % share.examples == 0
    assert (share.examples == batch) == (10 + batch <= room)
    assert (share == (seeds, batch)) == (seeds * (10 + batch) <= room)


@pytest.mark.parametrize(
    ("study", "overrides", "words"),
    [
        ("s5", {"model.width": 2**16, "train.steps": 9000}, r"to train.*; lower model\.width$"),
        ("s5", {"train.batch": 2**31 - 8, "task.T": 4000}, r"lower task\.T or train\.batch$"),
        ("s5", {"eval.lengths": (40, 2**22)}, r"attention .* measured.*; lower eval\.lengths$"),
        ("conjunction", {"eval.far": ((2**22, 64),)}, r"hybrid .* measured.*; lower eval\.far$"),
    ],
)
def test_a_config_too_large_is_refused_before_compiling(
    study, overrides, words, tmp_path, monkeypatch
):
    monkeypatch.setattr(compilation, "_compile", None)
    monkeypatch.setattr(devices, "memory_per_device", lambda: 2**33)
    arms = {"s5": "diagonal,attention", "conjunction": "hybrid"}[study]
    with pytest.raises(InputError, match=words):
        statelab.run(study, overrides, preset="smoke", arms=arms, workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_step_that_the_compiler_finds_too_large_leaves_the_workdir_usable(tmp_path, monkeypatch):
    with (
        monkeypatch.context() as patch,
        pytest.raises(InputError, match=r"one example of one seed needs"),
    ):
        patch.setattr(devices, "memory_per_device", lambda: 100)
        run_toy(tmp_path, {"train.lr": 0.5})
    assert run_toy(tmp_path).verdicts[0]["verdict"] == "PASS"


def test_weights_that_a_loop_keeps_for_each_token_do_not_cut_a_batch_into_slices():
    cell = make_plan(Request("s5", arms=["lstm"])).jobs[0].cell
    task, recipe = as_arrays((cell.task, cell.recipe))
    variables = state_shapes(cell.model, task, recipe).variables
    program = Program(cell.model, None, recipe.batch, slice_bytes=tuning().slice_bytes)
    assert sum(kept_bytes(cell.model, task, variables)) > program.slice_bytes / 2
    assert program.slice_size(variables, task, recipe.batch) == recipe.batch
