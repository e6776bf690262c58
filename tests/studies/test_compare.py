"""`statelab compare`, from a user's file to the table."""

import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner

import statelab
from ssm_hybrid.mixers import Diagonal, Mixer
from statelab import cli
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.studies.compare import Comparison

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/compare.md").read_text()
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", PAGE)[1]


class Growing(Mixer):
    sizes: tuple = ()

    def empty(self, batch, width, length):
        return {"seen": jnp.zeros((batch, 0, width))}

    def __call__(self, x, state=None):
        return x, {"seen": jnp.concatenate([state["seen"], x], 1) if state else x}


class Noisy(Mixer):
    def empty(self, batch, width, length):
        return dict.fromkeys("ab", jnp.zeros((batch, width)))

    @nn.compact
    def __call__(self, x, state=None):
        return nn.Dropout(0.1)(nn.BatchNorm()(x)), dict.fromkeys("ab", x[:, -1])


@pytest.mark.usefixtures("unoptimised")
def test_a_mixer_with_modes_and_a_narrow_state_is_timed():
    study = Comparison({"noisy": Noisy()})
    (config := study.config("smoke")).model.dtype = "bfloat16"
    study.rehearse(cell := study.cells(config)[0], config)
    rows = study.measure(statelab.Trained(cell, config, 0, None, None))
    found = {row["metric"]: row["value"] for row in rows}
    assert found["state_bytes"] == 2 * 48 * 4 and found["decoding_tokens_per_second"] > 0


def command(*words):
    return CliRunner().invoke(cli.statelab, ["compare", *words], catch_exceptions=False).output


def parameters(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), int))["params"]
    inner = [value for name, value in shapes.items() if name not in ("embedding", "head")]
    return sum(leaf.size for leaf in jax.tree.leaves(inner))


@pytest.mark.slow
def test_the_pages_file_gets_its_table_and_a_renamed_edit_keeps_the_rest(tmp_path, monkeypatch):
    assert (ROOT / "configs/mine.py").read_text() == EXAMPLE
    monkeypatch.chdir(tmp_path)
    (file := tmp_path / "mine.py").write_text(EXAMPLE)
    (tmp_path / "own.txt").write_text("Each line is the same as the last. " * 400)
    words = "mine.py", "text.path=own.txt", "--preset=smoke", "--seeds=0,1", "--workdir=run"
    shown = command(*words, "--arms=signed")
    (row,) = pd.read_csv("run/summary.csv").to_dict("records")
    assert (row["state bytes"], row["cache bytes/token"], row["text lr"]) == (4 * 48, 0, 1e-3)
    assert row["tracking T=8 seeds"] == row["recall pairs=2 seeds"] == 2
    assert row["training tokens/s"] > 0 < row["decoding tokens/s"] and 6 < row["bits/byte"] < 9
    assert f"{row['bits/byte']:.3f} ± {row['bits/byte sd']:.3f} (2)" in shown
    assert {"recall.pdf", "tracking.svg"} <= {path.name for path in Path("run/figures").iterdir()}

    file.write_text(edited := EXAMPLE.replace("jnp.tanh", "jnp.sin"))
    with pytest.raises(InputError, match="give the edited mixer a new name"):
        command(*words, "--arms=signed")
    file.write_text(edited.replace('"signed"', '"=sine"'))
    command(*words, "--arms==sine", "--suites=recall")
    table = pd.read_csv("run/summary.csv")
    assert table["arm"].tolist() == ["signed", "'=sine"] and table["bits/byte"].count() == 1
    assert statelab.load("run", "signed", where={"suite": "text"}).generate("Each", tokens=2)


def test_every_arm_has_the_size_of_a_transformer():
    study = Comparison({"three": [Diagonal(8), Diagonal(64), Diagonal(80)]})
    cells = [cell for cell in study.cells(study.config("cpu")) if not cell.recipe]
    sizes = [parameters(cell.model) for cell in cells]
    assert len(sizes) == 10 and sizes == pytest.approx([2 * 12 * 48**2] * 10, rel=0.02)
    with pytest.raises(ValueError, match=r"Diagonal has 38,840 parameters.*model\.mlp_ratio"):
        parameters(cells[0].model.clone(mixers=[Diagonal(200)] * 2))


def test_more_arms_and_suites_share_a_workdir_and_a_search():
    plan = make_plan(Request("compare", extra_arms=["gla"], suites=["recall"]))
    assert plan.workdir == make_plan(Request("compare")).workdir == "runs/compare-cpu"
    found = [(j.cell.arm, j.cell.recipe.lr) for j in plan.jobs if j.cell.recipe]
    arms = "gated_deltanet", "attention", "gla"
    assert sorted(found) == sorted((arm, lr) for arm in arms for lr in (0.01, 0.02, 0.04))
    assert {"--with=gla", "--suites=recall"} < set(plan.request.arguments())
    fixed = make_plan(Request("compare", overrides={"train.lr": 0.02}))
    assert fixed.workdir == "runs/compare-cpu,train.lr=0.02" and len(fixed.jobs) == 2 * 4


@pytest.mark.parametrize(
    ("mixers", "options", "words"),
    [
        ([Diagonal()], {}, "must be a dict"),
        ({"a": Diagonal}, {}, "must be an instance"),
        ({"a": []}, {}, "must be an instance"),
        ({"lstm": Diagonal()}, {}, "a baseline's name"),
        ({"a": Diagonal(900)}, {}, "make it smaller"),
        ({"a": Growing()}, {}, "must keep the shapes"),
        ({"a": Growing([1])}, {}, "use a tuple"),
        ({}, {"suites": "recal"}, "recall"),
        ({}, {"extra_arms": "mamba"}, "mamba2"),
    ],
)
def test_bad_input_is_refused_in_words(mixers, options, words, tmp_path):
    with pytest.raises(InputError, match=words):
        statelab.compare(mixers, preset="smoke", workdir=tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()
