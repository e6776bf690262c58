"""A seed whose state is split over devices and processes."""

import signal

import chex
import jax
import numpy as np
import pytest

import statelab
from benchmarks.pod import hosts
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.training import compilation, devices, layout
from statelab.launch.training.compilation import CompiledCell
from statelab.launch.training.progress import Monitor
from statelab.launch.training.state import state_shapes
from statelab.launch.training.step import Program
from statelab.launch.training.trees import as_arrays, size_of, stacked_shapes
from statelab.launch.training.tuning import Tuning
from statelab.launch.workdir import arrays
from tests.launch.helpers import TOY, finish, parameters, run_toy, start_pod, wait_until
from tests.launch.test_any_model import Normalised, trained
from tests.launch.test_processes import SLOW

pytestmark = [pytest.mark.usefixtures("unoptimised"), pytest.mark.xdist_group("sharding")]

SHARDED = """
import jax
jax.config.update("jax_disable_most_optimizations", True)
from statelab.launch.training import devices, layout
devices.STATE_SHARE, layout.SMALLEST_SHARDED = 0, 1
"""


def shard_everything(monkeypatch):
    monkeypatch.setattr(devices, "STATE_SHARE", 0)
    monkeypatch.setattr(layout, "SMALLEST_SHARDED", 1)


def test_a_state_too_large_for_a_device_is_sharded_with_no_setting(tmp_path, monkeypatch):
    large = {"model.width": 2**16, "train.steps": 3, "train.batch": 8, "train.lr": 1e-4}
    run_toy(tmp_path / "whole", large, seeds=[0, 1])
    cell = make_plan(Request(TOY, overrides=large)).jobs[0].cell
    whole = size_of(state_shapes(cell.model, *as_arrays((cell.task, cell.recipe))))
    monkeypatch.setattr(devices, "memory_per_device", lambda: 2 * whole)
    compiled = CompiledCell(cell, 2, None, Monitor())
    held = [x.addressable_shards[0].data for x in jax.tree.leaves(compiled.start([0]))]
    assert size_of(held) < whole / 7.9
    run_toy(tmp_path / "sharded", large, seeds=[0, 1])
    got, want = (parameters(tmp_path / name, 1) for name in ("sharded", "whole"))
    np.testing.assert_allclose(got, want, atol=1e-6)


def test_seeds_on_separate_rows_accumulate_sharded_gradients(tmp_path, monkeypatch):
    want = run_toy(tmp_path / "whole", {"train.batch": 12}, seeds=range(3)).rows
    shard_everything(monkeypatch)
    monkeypatch.setattr(compilation, "tuning", lambda: Tuning(4, 1, 1))
    monkeypatch.setattr("statelab.launch.training.step.kept_bytes", lambda *args: (0, 10**6))
    got = run_toy(tmp_path / "sharded", {"train.batch": 12}, seeds=range(3)).rows
    np.testing.assert_allclose(got["value"], want["value"], atol=1e-5)


@pytest.mark.parametrize("optimizer", ["muon", "soap"])
def test_optimisers_of_whole_matrices_train_alike_when_sharded(tmp_path, monkeypatch, optimizer):
    parts = Normalised(), None, statelab.Recipe(optimizer, 16, 4, 0.02)
    want = trained(tmp_path / "whole", *parts, seeds=8).variables
    shard_everything(monkeypatch)
    got = trained(tmp_path / "sharded", *parts).variables
    chex.assert_trees_all_close(got, want, atol=1e-4)


def complete(workdir):
    found = [file.parents[1] for file in workdir.glob("cells/*/seed-0/checkpoints/*/*/files.json")]
    return sorted({int(step.name) for step in found if found.count(step) == 2})


def test_two_processes_save_their_shards_in_a_bucket_and_one_opens_them(tmp_path, bucket):
    workdir = "gs://bucket/pod"
    words = "--seeds=0", "train.steps=3"
    for process in start_pod(2, workdir, *words, devices=2, setup=SHARDED):
        finish(process)
    run_toy(tmp_path / "whole", {"train.steps": 3}, seeds=[0])
    np.testing.assert_allclose(parameters(workdir, 0), parameters(tmp_path / "whole", 0), atol=1e-6)


def test_a_sharded_run_survives_a_kill_and_a_damaged_shard_and_moves_to_other_meshes(tmp_path):
    workdir = tmp_path / "pod"

    def killed_at(step, count, devices):
        pod = start_pod(count, workdir, "--seeds=0", devices=devices, setup=SHARDED + SLOW)
        wait_until(lambda: max(complete(workdir), default=0) >= step, pod[0])
        for process in pod:
            process.kill()
        return "".join(finish(process, -signal.SIGKILL) for process in pod)

    killed_at(10, 2, devices=2)
    *_, before, last = complete(workdir)
    assert len(complete(workdir)) <= 3
    *_, part = parts = sorted(workdir.glob(f"cells/*/seed-0/checkpoints/{last}/part-*"))
    saved = [arrays.read_tree(p / "state")["state"]["variables"]["params"] for p in parts]
    assert [params["Dense_1"]["kernel"].shape for params in saved] == [(2, 4)] * 2
    max((f for f in part.rglob("d/*") if f.is_file()), key=lambda f: f.stat().st_size).write_text(
        ""
    )
    assert f"resuming seed 0 from step {before}" in killed_at(30, 2, devices=1)
    run_toy(workdir, seeds=[0])  # on eight devices, unsharded
    run_toy(tmp_path / "whole", seeds=[0])
    np.testing.assert_allclose(parameters(workdir, 0), parameters(tmp_path / "whole", 0), atol=2e-5)


def test_a_hybrid_on_files_of_tokens_trains_alike_sharded_over_two_processes(tmp_path):
    np.save(tmp_path / "tokens.npy", np.random.default_rng(0).integers(0, 512, 5000))
    settings = {"task.tokens": f"{tmp_path}/tokens.npy", "task.vocabulary": 512, "train.batch": 4}
    settings |= {"model.remat": True, "train.steps": 18}
    words = ["text", "--preset=smoke", "--arms=hybrid", "--seeds=0", f"--workdir={tmp_path}/pod"]
    pod = hosts.start_pod(2, [*words, *(f"{k}={v}" for k, v in settings.items())], SHARDED)
    for process in pod:
        finish(process)
    options = {"preset": "smoke", "arms": "hybrid", "seeds": [0]}
    want = statelab.run("text", settings, workdir=tmp_path / "whole", **options).rows
    np.testing.assert_allclose(statelab.report(tmp_path / "pod").rows["value"], want["value"], 1e-5)
    variables = (statelab.load(tmp_path / name, "hybrid").variables for name in ("pod", "whole"))
    chex.assert_trees_all_close(*variables, atol=1e-4)


@pytest.mark.usefixtures("accelerator_plans")
@pytest.mark.parametrize("size", ["340m", "1.3b"])
def test_the_large_configs_lower_for_a_tpu_with_no_callback(size, monkeypatch):
    monkeypatch.setattr("statelab.data.source.Source.opened", lambda source: source)
    file = f"{TOY.rpartition('/tests/')[0]}/configs/hybrid-{size}.py"
    cell = make_plan(Request("text", "paper", arms=["hybrid"], config=file)).jobs[0].cell
    task, recipe = as_arrays((cell.task, cell.recipe))
    state = state_shapes(cell.model, task, recipe)
    parameters = sum(x.size for x in jax.tree.leaves(state.variables))
    assert parameters == pytest.approx({"340m": 340e6, "1.3b": 1.3e9}[size], rel=0.02)
    placed = devices.make_layout(jax.devices(), 1, recipe.batch, state, 12 * 2**30, False)
    program = Program(cell.model, placed, recipe.batch // 8)
    shapes = compilation.advance_shapes(program, stacked_shapes(state, 1), task, recipe)
    step = compilation.placed(program, Program.advance, *shapes)
    text = jax.export.export(step, platforms=["tpu"])(*shapes).mlir_module()
    assert placed.sharded and "callback" not in text
    assert "256x2048x50304x" not in text and "x256x50304xf32" in text
