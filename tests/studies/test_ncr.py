import json

import jax
import numpy as np
import pytest

import statelab
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from statelab.launch.settings import flatten
from statelab.launch.studies.ncr import ARMS, STUDY, ablation
from statelab.launch.workdir.seals import SealError
from tests.launch.helpers import typed

pytestmark = pytest.mark.usefixtures("unoptimised")


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("ncr")
    return statelab.run("ncr", preset="smoke", seeds=[0], arms=ARMS, workdir=workdir)


def test_the_paper_preset_is_the_published_recipe():
    config = STUDY.config("paper")
    cells = STUDY.cells(config)
    seeds = {cell.arm: len(cell.seeds) for cell in cells if not cell.optional}
    assert seeds == {"ncr": 5, "fwm": 5, "loopedvec": 5, "cmlp": 3}
    assert config.eval.episodes == 2048
    for cell in cells:
        recipe, task, encoder = cell.recipe, cell.task, cell.model.encoder
        assert (recipe.optimizer, recipe.batch, recipe.steps) == ("adam", 256, 80_000)
        assert (recipe.clip, recipe.weight_decay, recipe.b2) == (1, 0, 0.999)
        np.testing.assert_allclose([recipe.rate(step) for step in (0, 40_000, 79_999)], 3e-4)
        assert (task.K, task.d, task.depths, task.exhaustive) == (8, 16, (1, 2, 3), False)
        assert (encoder.input_gain, encoder.row_query_sd, encoder.torch_init) == (1, 0.02, True)
        assert [share for share, _ in cell.curriculum] == [0]


def test_the_cpu_preset_keeps_its_budget_and_one_recipe():
    cells = STUDY.cells(STUDY.config("cpu"))
    ((recipe, task, encoder),) = {(cell.recipe, cell.task, cell.model.encoder) for cell in cells}
    assert recipe.batch * recipe.steps <= 100_000
    assert task.depths == (1, 2, 3)
    assert (encoder.width, encoder.layers, encoder.heads) == (64, 3, 4)


@pytest.mark.xdist_group("ncr")
def test_every_arm_is_measured_judged_and_drawn(report):
    deepest = report.rows.query("metric == 'recovered_frac@0.9' and h == 1021")
    assert list(deepest["arm"]) == ["ncr", "fwm", "loopedvec", "cmlp", "delta_prior"]
    assert report.rows.query("metric == 'bottleneck_leak'")["value"].max() < 1e-5
    assert report.rows.query("metric == 'shadow_gap' and h <= 7")["value"].max() < 1e-4
    assert {v["claim"]: v["verdict"] for v in report.verdicts}["Axis A"] == "vacuous"
    assert "train.steps: 20 (paper: 80000)" in report.departures
    page = report.path.read_text()
    assert page.count("data:image/png") == 4
    assert "http" not in page.split("base64")[0]


@pytest.mark.xdist_group("ncr")
def test_deep_evaluation_needs_a_valid_lock(report):
    trained = statelab.load(report.path.parent, "ncr")
    other = jax.tree.map(lambda x: x + 1, trained.variables)
    with pytest.raises(SealError, match="other parameters"):
        list(
            STUDY.measure(statelab.Trained(trained.cell, trained.config, 0, other, trained.folder))
        )

    lock = trained.folder / "seal.json"
    original = lock.read_text()
    edited = json.loads(original)
    edited["prediction"]["mean_cos"][0] += 0.01
    lock.write_text(json.dumps(edited))
    with pytest.raises(SealError, match="edited"):
        list(STUDY.measure(trained))
    with pytest.raises(SealError, match="edited"):
        statelab.report(report.path.parent)
    lock.unlink()
    with pytest.raises(SealError, match="no sealed prediction"):
        list(STUDY.measure(trained))
    lock.write_text(original)


@pytest.mark.xdist_group("ncr")
def test_the_cost_study_times_every_read(tmp_path):
    report = statelab.run("ncr-cost", preset="smoke", workdir=tmp_path)
    timed = report.rows.query("metric == 'read_seconds' and h == 1021")
    assert sorted(timed["read"]) == ["fwm", "loop", "loopedvec", "ncr"]
    assert report.verdicts[0]["verdict"] == "vacuous"  # twenty steps teach fwm nothing


def test_defaults_follow_k_unless_they_are_given():
    def planned(*overrides, sweep=()):
        return make_plan(typed("ncr", "--arms=ncr", *overrides, *(f"--sweep={s}" for s in sweep)))

    def sizes(job):
        return job.cell.task.d, job.cell.model.encoder.width, job.cell.model.encoder.heads

    assert planned().settings == flatten(STUDY.config("cpu")) | {"train.precision": "highest"}
    large = planned("task.K=32")
    assert (large.settings["task.d"], sizes(large.jobs[0])) == (32, (32, 96, 3))
    assert large.workdir == "runs/ncr-cpu,task.K=32"
    narrow = planned("task.K=32", "model.width=64")
    assert sizes(narrow.jobs[0]) == (32, 64, 4) and narrow.workdir != large.workdir
    swept = planned(sweep=("task.K=8,32",)).jobs
    assert [sizes(job) for job in swept] == [(16, 64, 4), (32, 96, 3)]
    assert [job.entry.point.get("task.d") for job in swept] == [None, 32]
    with pytest.raises(InputError, match="between 2 and d=16"):
        planned("task.K=32", "task.d=16")


def test_a_subclass_and_a_config_file_overrule_the_defaults_that_follow_k(tmp_path):
    class Brief(type(STUDY)):
        def config(self, preset):
            config = super().config(preset)
            config.train.steps = 50
            return config

    file = tmp_path / "large.py"
    file.write_text("def configure(config):\n    config.task.K, config.model.width = 32, 64\n")
    settings = make_plan(Request("ncr", config=str(file)), Brief()).settings
    assert [settings[key] for key in ("train.steps", "model.width", "task.d")] == [50, 64, 32]

    file.write_text(
        "SWEEP = {'task.K': [16, 32]}\n"
        "def configure(config):\n    config.model.update(width=64); config.train.steps = 1500\n"
    )
    jobs = make_plan(Request("ncr", config=str(file), arms=["ncr"])).jobs
    assert [(job.config.model.width, job.cell.recipe.steps) for job in jobs] == [(64, 1500)] * 2


def test_the_ablation_runs_from_the_published_recipe_to_ours():
    study = ablation.STUDY
    cells = {cell.arm: cell for cell in study.cells(study.config("cpu"))}
    ours, published = (STUDY.cells(STUDY.config(preset))[0] for preset in ("cpu", "paper"))
    assert (cells["all"].model, cells["all"].recipe) == (ours.model, ours.recipe)
    assert (cells["none"].model, cells["none"].task) == (published.model, published.task)
    steps = np.arange(1500)
    np.testing.assert_array_equal(cells["none"].recipe.rate(steps), published.recipe.rate(steps))
    assert (
        cells["none"].recipe.replace(batch=256, steps=80_000, decay_power=1.0) == published.recipe
    )
    assert len({(c.model, c.task, c.recipe, c.curriculum[0][0]) for c in cells.values()}) == 24


@pytest.mark.parametrize(
    ("study", "metrics"),
    [("ncr-bank", {"chain", "wrong_relation"}), ("ncr-ablation", {"plateau_steps", "mean_cos"})],
)
def test_every_arm_of_the_follow_up_studies_runs(study, metrics, smoke):
    report = smoke(study)
    for _, rows in report.rows.groupby("arm"):
        assert metrics <= set(rows["metric"])
    assert report.verdicts[-1]["verdict"] == "vacuous"  # nothing learns in twenty steps
    assert report.path.read_text().count("data:image/png") == 2
