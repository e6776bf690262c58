"""Every arm's step as an accelerator would get it: lowered for one, and run on the CPU."""

import re

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest

from ssm_hybrid.scan.backend import planned_for
from statelab.launch.training import devices
from statelab.launch.training.step import Program, as_arrays, initial_state
from statelab.launch.training.tuning import tuning
from statelab.tasks.cycle import KCycle
from tests.launch.cells import every_arm

pytestmark = pytest.mark.usefixtures("unoptimised", "accelerator_plans")


@pytest.mark.parametrize("cell", every_arm())
def test_every_step_lowers_exactly_and_seeds_need_no_collective(cell, monkeypatch):
    if hasattr(cell.task, "source"):  # a read on the host lowers only beside a real accelerator
        monkeypatch.setattr(jax, "pure_callback", lambda _, x, *a, **k: jnp.zeros(x.shape, x.dtype))

    def lowered(seeds, optimizer, examples):
        task, recipe = as_arrays((cell.task, cell.recipe.replace(optimizer=optimizer, batch=8)))
        mesh = devices.make_mesh(seeds, recipe.batch)
        program = Program(cell.model, mesh, examples, slice_bytes=tuning().slice_bytes)
        states = jax.eval_shape(program.start, np.arange(seeds, dtype=np.uint32), task, recipe)
        export = jax.export.export(jax.jit(program.advance), platforms=["tpu", "cuda"])
        return export(states, task, recipe, np.int32(0), np.int32(1)).mlir_module()

    by_seed = lowered(8, "soap" if isinstance(cell.task, KCycle) else "muon", examples=4)
    assert "all_reduce" in lowered(1, "adam", examples=1)
    for word in ("all_reduce", "all_gather", "all_to_all", "collective_permute", "callback"):
        assert word not in by_seed
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", by_seed)
    assert products and all("HIGHEST" in product for product in products)


@pytest.mark.parametrize("cell", [c for c in every_arm() if c.id.endswith("-all")])
def test_the_two_plans_are_different_programs_with_one_gradient(cell):
    task, keys = as_arrays(cell.task), jax.random.split(jax.random.key(0), 4)
    variables = jax.jit(lambda: initial_state(cell.model, 0, task, cell.recipe).variables)()

    def gradient(backend):
        with planned_for(backend):
            program = Program(cell.model, None, len(keys), slice_bytes=tuning().slice_bytes)
            lowered = jax.jit(program._gradient).lower(variables, task, keys)
            return lowered.as_text().count("\n"), lowered.compile()(variables, task, keys)

    (cpu_lines, want), (tpu_lines, got) = gradient("cpu"), gradient("tpu")
    assert cpu_lines != tpu_lines
    for ours, theirs in zip(*map(jax.tree.leaves, (got, want)), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, rtol=1e-3)
