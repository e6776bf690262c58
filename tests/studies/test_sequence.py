"""The studies of the sequence backbone: every arm at smoke size, and the published sizes."""

import functools
import math
import shutil
import types

import jax
import numpy as np
import pytest

import statelab
from ssm_hybrid.mixers import Attention, Delta, contract
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.settings import flatten
from statelab.launch.studies import find_study
from statelab.launch.training.state import initial_state
from statelab.launch.training.trees import as_arrays
from tests.launch.helpers import typed

pytestmark = pytest.mark.usefixtures("unoptimised")

# Flax's LSTM has one bias of 1,024 a layer, where the published 1,019,904 counts two.
PARAMETERS = {
    "s5": [247_556, 247_556, 280_840, 347_408, 427_776, 294_912, 1_086_720, 1_019_904 - 2048],
    "floor": [226_562, 233_730, 248_066, 289_281, 289_281, 289_281, 348_928, 348_928],
    "conjunction": [448_388, 448_388, 448_388, 424_710, 1_155_584],
    # Published without the two added tokens.
    "recall": [count + 2 * 256 for count in (14_048_896, 14_047_872, 14_439_936)],
}


def parameters(model):
    shapes = jax.eval_shape(model.init, jax.random.key(0), np.zeros((1, 1), int))
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(shapes))


def cells(name, preset):
    study = find_study(name)
    return study.cells(study.config(preset))


@pytest.mark.parametrize("name", PARAMETERS)
def test_paper_presets_have_the_published_sizes(name):
    assert [
        parameters(cell.model) for cell in cells(name, "paper") if not cell.optional
    ] == PARAMETERS[name]


@pytest.mark.parametrize("name", [*PARAMETERS, "text"])
def test_cpu_arms_share_one_recipe_and_see_no_padding(name):
    first, *others = cells(name, "cpu")
    for cell in others:
        assert (cell.recipe, cell.task, cell.curriculum) == (
            first.recipe,
            first.task,
            first.curriculum,
        )
    if name == "s5":
        assert first.recipe.batch * first.recipe.steps <= 250_000 and first.task.T == 40
    if name == "text":
        sizes = [parameters(cell.model) for cell in (first, *others)]
        assert max(sizes) < 1.01 * min(sizes)
    if name in ("floor", "conjunction"):
        for task in (first.task, first.curriculum[0][1]):
            assert jax.jit(jax.vmap(task.sample))(
                jax.random.split(jax.random.key(0), 50)
            ).tokens.all()


@pytest.mark.parametrize("name", ["s5", "conjunction"])
def test_a_variant_brings_all_its_defaults(name):
    switch, value, changes = find_study(name).variant
    settings = make_plan(Request(name, overrides={switch: value})).settings
    assert {key: settings[key] for key in changes} == flatten(changes)


@pytest.mark.parametrize("arm", [0, 2])
def test_the_published_recall_loss_reaches_every_parameter(arm):
    cell = cells("recall", "paper")[arm]
    model, task = cell.model.clone(vocabulary=386, width=8), cell.task.replace(K=2, queries=2)

    @jax.jit
    def gradient(task):
        batch = jax.vmap(task.sample)(jax.random.split(jax.random.key(0), 2))
        variables = initial_state(model, 0, task, cell.recipe).variables
        return jax.grad(
            lambda v: task.loss(task.predict(jax.tree_util.Partial(model.apply, v), batch), batch)
        )(variables)

    grads = gradient(as_arrays(task))["params"]
    assert "second" in grads and all(0 < np.abs(g).max() < np.inf for g in jax.tree.leaves(grads))


@pytest.mark.parametrize(
    ("name", "metrics", "figures"),
    [
        ("s5", {"accuracy"}, 2),
        ("floor", {"error", "log_loss", "state_scalars", "mutual_knn", "linear_cka"}, 3),
        ("conjunction", {"accuracy", "accuracy_without_state", "probe_referent", "probe_value"}, 3),
        ("recall", {"accuracy", "accuracy_wiped", "capped_accuracy", "state_bytes"}, 2),
        ("text", {"bits_per_byte", "cache_bytes_per_token"}, 2),
    ],
)
def test_every_arm_runs(name, metrics, figures, smoke):
    arms = [cell.arm for cell in cells(name, "smoke")]
    report = smoke(name, arms=arms)
    assert list(dict.fromkeys(report.rows["arm"])) == arms
    assert not report.rows.query("metric == 'skipped_steps'")["value"].any()
    assert "memory" not in [job.cell.arm for job in make_plan(Request(name)).jobs]
    assert metrics <= set(report.rows["metric"]) and np.isfinite(report.rows["value"]).all()
    assert report.path.read_text().count("data:image/png") == figures
    # Four steps teach nothing, and no rule may say otherwise.
    assert not {v["verdict"] for v in report.verdicts} & {
        "Supported",
        "Met",
        "HOLDS",
        "WIN",
        "LEARNS",
    }


@pytest.mark.parametrize(
    ("name", "arm", "overrides", "metrics"),
    [
        (
            "floor",
            "window",
            {"task.layout": "mixed", "task.overlap": "mixed"},
            {"error_late", "error_low_overlap"},
        ),
        ("recall", "deltanet", {"task.hops": 2}, {"hop_accuracy", "hop_accuracy_after_filler"}),
    ],
)
def test_variants_are_measured(name, arm, overrides, metrics, smoke):
    assert metrics <= set(smoke(name, overrides, arms=arm).rows["metric"])


def test_a_key_that_changes_the_loss_is_not_picked_on_it(smoke):
    sweep = {"train.smoothing": [0.0, 0.1], "train.lr": [1e-3, 1e-2]}
    picks = smoke("s5", arms="diagonal", sweep=sweep, seeds=0).selection
    assert len(picks) == 2 and all("best of 2" in pick for pick in picks)
    assert "train.smoothing=0.1: train.lr=" in picks[1]


class Mixed(type(find_study("recall"))):
    second = Delta(1, 4, 4)

    def layers(self, model):
        return {"mixed": [Attention(2), self.second]}


def test_attention_beside_another_mixer_is_measured(tmp_path):
    rows = statelab.run(Mixed(), preset="smoke", seeds=[0], workdir=tmp_path).rows
    assert {"accuracy", "accuracy_wiped"} <= set(rows["metric"])


def test_an_arm_that_cannot_be_measured_is_refused_before_it_trains(tmp_path):
    class Short(Delta):
        def __call__(self, x, state=None):
            assert x.shape[1] < 20 or len(x) == contract.ROWS, "too long for me"
            return super().__call__(x, state)

    study = Mixed()
    study.second = Short(1, 4, 4)
    with pytest.raises(InputError, match=r"'mixed' could not be measured.*too long for me"):
        statelab.run(study, preset="smoke", workdir=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_longer_published_budget_keeps_its_share_of_warm_up():
    plan = make_plan(Request("floor", "paper", overrides={"train.steps": 24000}))
    assert plan.settings["train.warmup"] == 720


def test_a_list_of_words_needs_no_quotes():
    plan = make_plan(typed("recall", "eval.fillers=buffer,text"))
    assert plan.settings["eval.fillers"] == ["buffer", "text"]


def test_text_resumes_exactly_refuses_edits_and_reports_without_its_files(smoke, tmp_path):
    file, workdir = tmp_path / "notes.txt", tmp_path / "run"
    file.write_text("".join(f"{n} squared is {n * n}.\n" for n in range(500)))
    run = functools.partial(smoke, "text", {"task.path": file}, arms="state")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("statelab.launch.training.loop.SAVE_SECONDS", 0)
        whole = run().rows
    (seed,) = workdir.glob("cells/*/seed-0")
    shutil.rmtree(seed / "checkpoints" / "4")
    for name in ("result.json", "training.json"):
        (seed / name).unlink()
    assert any((seed / "checkpoints").iterdir()) and run().rows.equals(whole)
    file.write_text(file.read_text().replace("400", "401"))
    with pytest.raises(InputError, match="digest"):
        run()
    file.unlink()
    assert statelab.report(workdir).rows.equals(whole)


def test_the_construction_is_exact_and_only_its_index_grows(tmp_path):
    report = statelab.run("construction", preset="smoke", seeds=[0], workdir=tmp_path)
    values = report.rows.query("arm == 'hybrid'").groupby("metric")["value"].agg(list)
    assert values["accuracy"] == values["tracking_accuracy"] == [1, 1]
    assert values["state_bytes"] == [100, 100]
    assert values["index_bytes"] == [58 * (960 + 50), 58 * (960 + 100)]
    assert report.verdicts[0]["verdict"] == "Supported"


@pytest.mark.parametrize(
    ("name", "override", "words"),
    [
        ("s5", "task.stream=swaps", "swap, general"),
        ("s5", "model.width=50", "divisible by 8"),
        ("s5", "eval.lengths=(0,40)", "eval.lengths"),
        ("s5", "train.schedule=onecycle", "one_cycle"),
        ("s5", "train.schedule=cosine", "train.decay must be 0"),
        ("floor", "task.loads=(4,200)", "from 1 to 169"),
        ("floor", "task.collisions=200", "collisions"),
        ("floor", "task.overlap=hi", "high"),
        ("conjunction", "eval.loads=(121,)", "from 1 to 120"),
        ("conjunction", "eval.lesioned=(256,16)", "pairs"),
        ("conjunction", "eval.lesioned=()", "eval.lesioned must be"),
        ("conjunction", "task.loads=(4,64)", "task.padded_to"),
        ("recall", "eval.lengths=(100,)", "cannot hold"),
        ("recall", "eval.fillers=('noise',)", "buffer, clauses, text"),
        ("recall", "eval.text=absent.txt", "absent.txt"),
        ("construction", "task.lengths=(2000000000,)", "lower task.lengths"),
    ],
)
def test_bad_settings_are_refused_before_any_training(name, override, words, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(total=2**34))
    with pytest.raises(InputError, match=words):
        make_plan(typed(name, override))
