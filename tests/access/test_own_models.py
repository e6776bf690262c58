"""Sizes of this project's models against the arrays of a real call, and in workdirs' reports."""

import json

import jax
import jax.numpy as jnp
import pytest

import statelab
from ssm_hybrid.access import from_model
from ssm_hybrid.mixers import LSTM, Attention, Delta, Diagonal, Mixer
from ssm_hybrid.model import Backbone
from statelab.launch.errors import InputError
from statelab.launch.studies import find_study

STUDY_FILE = """
from ml_collections import ConfigDict
import statelab
from ssm_hybrid.mixers import Attention, Delta
from ssm_hybrid.model import Backbone

class Sizes(statelab.Study):
    name = "sizes"
    def config(self, preset):
        return ConfigDict({"width": 8})
    def cells(self, config):
        hybrid, fixed = Backbone(5, config.width, [Delta(), Attention()]), Backbone(5, 8, [Delta()])
        models = {"<b>hybrid": hybrid, "fixed": fixed, "none": None}
        return [statelab.Cell(arm, model, seeds=[0]) for arm, model in models.items()]
    def measure(self, trained):
        return [{"metric": "width", "value": trained.config.width}]

STUDY = Sizes()
"""


@pytest.mark.parametrize(
    ("mixers", "access_class", "rho"),
    [
        ([Delta(), Diagonal(), LSTM()], "pure-compressive", 0),
        ([Delta(), Attention(window=4, sinks=1)], "local-index", 0),
        ([Attention(convolution=True), Attention(window=4)], "pure-index", 0.5),
        ([Delta(), Attention()], "access-complete", 0.5),
    ],
)
def test_the_formula_equals_the_states_that_a_call_returns(mixers, access_class, rho):
    model = Backbone(5, 16, mixers)
    tokens = jnp.zeros((1, 11), int)
    (_, states), _ = jax.eval_shape(model.init_with_output, jax.random.key(0), tokens)
    held = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(states) if x.ndim)
    access = from_model(model)
    assert (access.cache_bytes(11), access.access_class, access.rho) == (held, access_class, rho)


def test_a_users_own_mixer():
    class Pooled(Mixer):
        def empty(self, batch, width, length):
            return {
                "recent": jnp.zeros((batch, min(length, 7), width), jnp.bfloat16),
                "pooled": {"keys": jnp.zeros((batch, length // 64, width))},
                "mean": jnp.zeros((batch, width)),
            }

    model = Backbone(5, 8, [Pooled()])
    access = from_model(model)
    assert (access.state_bytes, access.window_bytes, access.kv_bytes_per_token) == (32, 112, 0.5)
    assert access.cache_bytes(640) == sum(x.nbytes for x in jax.tree.leaves(model.empty(1, 640)))


def test_ncr_keeps_its_operator_and_loopedvec_needs_the_pairs():
    study = find_study("ncr")
    found = {cell.arm: study.access(cell) for cell in study.cells(study.config("smoke"))}
    looped = found.pop("loopedvec")
    assert (looped.access_class, looped.kv_bytes_per_token) == ("pure-index", 2 * 16 * 4)
    assert {(x.access_class, x.state_bytes) for x in found.values()} == {
        ("pure-compressive", 16 * 16 * 4)
    }


def test_the_report_and_the_command_show_a_workdirs_arms(tmp_path, command):
    (tmp_path / "sizes.py").write_text(STUDY_FILE)
    workdir = tmp_path / "run"
    report = statelab.run(tmp_path / "sizes.py", workdir=workdir, sweep={"width": [8, 16]})
    assert "<td>&lt;b&gt;hybrid,width=16</td><td>access-complete</td>" in report.path.read_text()
    models = json.loads(command("access", workdir, "--json").stdout)["models"]
    assert {model["model"]: model["kv_bytes_per_token"] for model in models} == {
        "<b>hybrid,width=8": 2 * 8 * 4,
        "<b>hybrid,width=16": 2 * 16 * 4,
        "fixed": 0,
    }

    report = statelab.run(tmp_path / "sizes.py", workdir=tmp_path / "bare", arms="none")
    assert "Access structure" not in report.path.read_text()
    error = command("access", tmp_path / "bare").exception
    assert isinstance(error, InputError)
    assert "no arm" in str(error)
