"""Edits between runs: those that change a result are refused, and the others are not."""

import json
import shlex
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import jax
import numpy as np
import pytest
from click.testing import CliRunner

import statelab
from statelab import cli
from statelab.launch.errors import InputError, Preempted
from statelab.launch.training import compilation
from statelab.launch.workdir import store, versions
from tests.launch.helpers import interrupt_after, parameters, snapshot

PROJECT = Path(__file__).with_name("project")
POINTS = np.array([[1.0, 1.0], [1.0, -1.0]])

pytestmark = pytest.mark.xdist_group("provenance")


class Lab:
    def __init__(self, root):
        self.root, self.workdir = root, root / "run"

    def run(self, overrides=None, workdir=None, **options):
        options = {"arms": "mlp", "workdir": workdir or self.workdir} | options
        return statelab.run(self.root / "code/parity.py", overrides, **options)

    def edit(self, file, old, new):
        text = (path := self.root / "code" / file).read_text()
        assert old in text
        path.write_text(text.replace(old, new))

    def logits(self, **options):
        return statelab.load(self.workdir, "mlp", **options)(POINTS)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    lab = Lab(tmp_path_factory.mktemp("lab"))
    shutil.copytree(PROJECT, lab.root / "code")
    lab.run()
    return lab, shutil.copytree(lab.root, tmp_path_factory.mktemp("saved") / "lab")


@pytest.fixture
def lab(first_run):
    """A project whose seed 0 has finished."""
    lab, saved = first_run
    shutil.rmtree(lab.root)
    shutil.copytree(saved, lab.root)
    return lab


@pytest.fixture
def stranger(tmp_path, monkeypatch):
    return lambda: monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))


def upgrade(monkeypatch, **newer):
    real = versions.importlib.metadata.version
    monkeypatch.setattr(versions.importlib.metadata, "version", lambda n: newer.get(n) or real(n))


def command(*words):
    return CliRunner().invoke(cli.statelab, list(map(str, words)), catch_exceptions=False)


def value(report, metric, seed=0):
    return report.rows.set_index(["metric", "seed"])["value"][metric, seed]


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("nets.py", "nn.relu(x)", "nn.tanh(x)", "trained.*squash has changed"),
        ("nets.py", "GAIN = 1.0", "GAIN = 2.0", "trained.*GAIN has changed"),
        ("parity.py", "Recipe(**config.train)", "Recipe(**config.train, b2=0.9)", "b2 is unset"),
        ("nets.py", '"hidden"', '"renamed"', "trained.*MLP.__call__"),
        ("parity.py", '"mlp": nets.MLP()', '"mlp": nets.MLP(jax.nn.tanh)', "model.last"),
        ("parity.py", '"mlp": nets.MLP(', '"mlp": nets.MLP(dtype=jax.numpy.float16', "model.dtype"),
        ("nets.py", "np.float32(0)", "np.float32(1)", "model.offsets"),
        ("parity.py", "m, Parity()", "m, Parity(jax.numpy.array(0.4))", "task.density"),
        ("bits.txt", "2", "3", "trained.*a file that it reads"),
        ("parity.py", '"evaluate"', '"test"', "measured.*measure has changed.*--from"),
        ("parity.py", "logits > 0", "logits >= 0", "measured.*Parity.scores"),
        ("nets.py", "abs(x).mean()", "abs(x).sum()", "measured.*seed-0 had confidence"),
        ("bonus.txt", "1", "2", "measured.*bonus.txt has changed"),
    ],
)
def test_a_change_is_refused_by_name(lab, file, old, new, message):
    before = snapshot(lab.workdir)
    lab.edit(file, old, new)
    with pytest.raises(InputError, match=message):
        lab.run(seeds="0-1")
    assert snapshot(lab.workdir) == before


def test_harmless_changes_are_accepted(lab):
    lab.edit("nets.py", "def squash(x):\n", '# why\n\ndef squash(x):\n    """Bends."""\n')
    lab.edit("parity.py", "keys", "all_keys")
    lab.edit("parity.py", "        logits = task.predict(", "        logits = task.predict(\n")
    claim = "statelab.Claim('Runs', lambda rows: statelab.Verdict('PASS', ''))"
    lab.edit("parity.py", "claims = ()", f"claims = [{claim}]")
    assert [v["claim"] for v in statelab.report(lab.workdir).verdicts] == ["Runs"]
    assert lab.run(seeds="0-1").origins == []
    # Another arm, through a new setting, and a new field and branch of the same class.
    lab.edit("nets.py", "np.float32(0)\n", "np.float32(0)\n    flat: bool = False\n")
    lab.edit(
        "nets.py",
        "self.last(nn.Dense(1)(hidden))",
        "self.last(nn.Dense(1)(x if self.flat else hidden))",
    )
    lab.edit("parity.py", '"twin": nets.MLP()', '"twin": nets.MLP(flat=config.flat)')
    lab.edit("parity.py", '"eval":', '"flat": True, "eval":')
    assert set(lab.run(arms="mlp,twin").rows["arm"]) == {"mlp", "twin"}


def test_another_process_with_other_devices_and_another_folder_agrees(lab):
    (lab.root / "code").rename(lab.root / "moved")
    words = ["run", lab.root / "moved/parity.py", "--arms=mlp", "--seeds=0-1"]
    done = subprocess.run(
        [sys.executable, "-m", "statelab", *words, f"--workdir={lab.workdir}"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert "differ in their making" not in done.stdout
    first, second = (
        json.loads(file.read_text())[0]
        for file in sorted(lab.workdir.glob("cells/*/*/origin.json"))
    )
    assert first["fingerprint"] == second["fingerprint"]
    assert (first["hardware"]["devices"], "--seeds=0-1" in second["command"]) == (8, True)


def test_a_newer_jax_is_accepted_and_reported_but_hides_no_edit(lab, monkeypatch):
    upgrade(monkeypatch, jax="9.0")
    lab.edit("bits.txt", "2", "3")
    with pytest.raises(InputError, match="seed-0 had validation_loss"):
        lab.run(seeds="0-1")
    lab.edit("bits.txt", "3", "2")
    report = lab.run(seeds="0-1")
    assert report.origins == [f"jax: {jax.__version__} for seed 0 of mlp; 9.0 for seed 1 of mlp"]
    assert report.origins[0] in report.path.read_text()


def test_an_arm_that_is_not_asked_for_is_checked_too(lab):
    lab.edit("nets.py", "nn.relu(x)", "nn.tanh(x)")
    with pytest.raises(InputError, match=r"^mlp in .*squash"):
        lab.run(arms="twin")


def test_a_stopped_arm_is_remembered_while_another_runs(lab, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Preempted):
        interrupt_after(patch, 1)
        lab.run(arms="twin")
    lab.edit("parity.py", "m, Parity()", "m, Parity(0.5 if arm == 'mlp' else 0.1)")
    assert lab.run().pending == 0
    with pytest.raises(InputError, match=r"task\.density is 0\.5 there, 0\.1 here"):
        lab.run(arms="twin")


def test_a_notebook_trains_what_it_has_redefined(tmp_path):
    cells = {"__name__": "__main__", "__file__": str(PROJECT / "parity.py"), "log": []}
    exec((PROJECT / "nets.py").read_text(), cells)
    study = (PROJECT / "parity.py").read_text().replace("import nets", "").replace("nets.", "")
    exec(study.replace("task = trained", "log.append(1); task = trained"), cells)

    def run(workdir, **options):
        return statelab.run(cells["STUDY"], workdir=tmp_path / workdir, arms="mlp", **options)

    exec("def squash(x): return x", cells)
    assert value(run("linear"), "accuracy") < 0.9
    run("linear", seeds=[1])  # its own log has grown, which is no edit
    exec("def squash(x): return nn.relu(x)", cells)
    assert value(run("bent"), "accuracy") == 1
    with pytest.raises(InputError, match=r"squash has changed.*pass workdir="):
        run("linear", seeds=[2])
    with pytest.raises(InputError, match="trained with another model"):
        statelab.load(tmp_path / "linear", "mlp", study=cells["STUDY"])


def test_two_projects_each_get_their_own_module(lab, tmp_path):
    other = Lab(tmp_path)
    shutil.copytree(PROJECT, tmp_path / "code")
    other.edit("nets.py", "nn.relu(x)", "x")
    assert value(other.run(), "accuracy") < 0.9 < value(lab.run(seeds=[1]), "accuracy", 1)
    assert "nets" not in sys.modules
    with pytest.raises(InputError, match=r"different code or data \(squash"):
        statelab.report(lab.workdir, other.workdir)


def test_load_and_report_use_the_code_that_made_the_seeds(lab):
    logits, table = lab.logits(), (lab.workdir / "results.csv").read_text()
    lab.edit("nets.py", "nn.relu(x)", "nn.tanh(x)")
    lab.edit("parity.py", "claims = ()", "title = 'Another study'")
    np.testing.assert_array_equal(lab.logits(), logits)
    assert "Another study" not in statelab.report(lab.workdir).path.read_text()
    for file in (lab.root / "code").glob("*.py"):
        file.unlink()
    np.testing.assert_array_equal(lab.logits(), logits)
    statelab.report(lab.workdir)
    assert (lab.workdir / "results.csv").read_text() == table
    (lab.root / "code/bits.txt").unlink()
    with pytest.raises(InputError, match=r"bits\.txt"):
        lab.logits()


def test_a_strangers_code_runs_only_on_request(lab, stranger):
    lab.edit("nets.py", "GAIN = 1.0", f"GAIN = 1.0; open({str(lab.root / 'ran')!r}, 'w').close()")
    lab.run(seeds="0-1")
    (lab.root / "ran").unlink()
    stranger()
    assert "done" in command("status", lab.workdir).output
    with pytest.raises(InputError, match="has a state to measure"):
        command("access", lab.workdir / "config.json")
    for attempt in lambda: lab.logits(seed=1), lambda: command("report", lab.workdir):
        with pytest.raises(InputError, match="--trust"):
            attempt()
    assert not (lab.root / "ran").exists()
    command("report", lab.workdir, "--trust")
    assert (lab.root / "ran").exists() and lab.logits(seed=1).shape == (2, 1)


def test_no_command_leaves_fewer_results(lab):
    table = (lab.workdir / "results.csv").read_text()
    shutil.rmtree(lab.workdir / "cells")
    assert statelab.report(lab.workdir).path.parent.name == "partial"
    with pytest.raises(InputError, match='study is "parity" there'):
        statelab.run("ncr", workdir=lab.workdir)
    lab.run(seeds=[1])
    assert (lab.workdir / "results.csv").read_text() == table


@pytest.mark.parametrize(
    "pattern",
    ["config.json", "results.csv", "fingerprints/*", "code/*/nets.py"]
    + [f"cells/*/seed-0/{name}.json" for name in ("result", "origin", "training", "progress")],
)
def test_a_truncated_file_blocks_nothing_and_the_next_run_mends_it(lab, pattern, caplog):
    table, file = (lab.workdir / "results.csv").read_text(), next(lab.workdir.glob(pattern))
    file.write_bytes(file.read_bytes()[:30])
    assert len(statelab.status(lab.workdir)) == 1
    assert statelab.report(lab.workdir).pending == (file.name == "result.json")
    if file.name in ("config.json", "result.json", "origin.json"):
        assert f"{file} is damaged; " in caplog.text
    lab.run()
    assert (lab.workdir / "results.csv").read_text() == table
    assert lab.logits().shape == (2, 1)


def test_the_suggested_command_measures_again_and_trains_nothing(lab, monkeypatch):
    lab.edit("parity.py", '"metric": "bonus"', '"metric": "extra"')
    before = snapshot(lab.workdir)
    with pytest.raises(InputError) as refusal:
        lab.run()
    monkeypatch.delattr(compilation.CompiledCell, "__init__")
    command(*shlex.split(str(refusal.value).partition("run: statelab ")[2]), "eval.examples=8")
    assert "extra" in (lab.root / "run-2/results.csv").read_text()
    assert statelab.load(lab.root / "run-2", "mlp").config.eval.examples == 8
    np.testing.assert_array_equal(*(parameters(lab.root / d, 0, "mlp") for d in ("run", "run-2")))
    assert snapshot(lab.workdir) == before


def test_more_steps_train_on_as_if_never_stopped(lab):
    short, longer, whole = (lab.root / name for name in ("short", "longer", "whole"))
    lab.run({"eval.examples": 32}, short, seeds=[3], sweep={"train.lr": [0.01, 0.02]})
    report = lab.run({"train.steps": 300, "train.lr": 0.02}, longer, source=short, arms=None)
    assert report.origins == [f"trained on: from step 40 of {short} for seed 3 of mlp"]
    lab.run({"train.steps": 300, "train.lr": 0.02, "eval.examples": 32}, whole, seeds=[3])
    one, other = (statelab.load(folder, "mlp", 3) for folder in (longer, whole))
    np.testing.assert_array_equal(one(POINTS), other(POINTS))
    np.testing.assert_allclose(one.losses(), other.losses(), rtol=1e-5)
    assert one.config.eval.examples == 32


@pytest.mark.parametrize("overrides", [{"train.lr": 0.5}, {"train.steps": 20}])
def test_from_refuses_other_training(lab, overrides):
    with pytest.raises(InputError, match="trained another way"):
        lab.run(overrides, lab.root / "new", source=lab.workdir)
    assert not (lab.root / "new").exists()


@pytest.fixture
def released(tmp_path, stranger):
    """Written by 0.1.0. Each has seed 0 finished; `run` and `s5` have seed 1 stopped midway."""
    zipfile.ZipFile(PROJECT.with_name("released.zip")).extractall(tmp_path)
    shutil.copytree(PROJECT, tmp_path / "code")
    file = tmp_path / "run/config.json"
    saved = json.loads(file.read_text())
    file.write_text(json.dumps(saved | {"study_file": str(tmp_path / "code/parity.py")}))
    stranger()
    return Lab(tmp_path)


def test_a_users_released_workdir_goes_on(released, monkeypatch):
    with pytest.raises(InputError, match="--trust"):
        statelab.report(released.workdir)
    assert statelab.report(released.workdir, trust=True).pending == 1
    logits, cells = released.logits(), snapshot(released.workdir / "cells/mlp/seed-0")
    released.edit("nets.py", "nn.relu(x)", "nn.tanh(x)")
    for attempt in lambda: released.logits(trust=True), lambda: released.run(seeds="0-2"):
        with pytest.raises(InputError, match="seed-0 had validation_loss"):
            attempt()
    released.edit("nets.py", "nn.tanh(x)", "nn.relu(x)")
    released.edit("parity.py", '"lr": 0.05', '"lr": 0.5')  # a default that has changed since

    def killed(path, content):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(store, "write_json", killed)
        released.run(seeds="0-2")
    report = released.run(seeds="0-2")
    assert [value(report, "accuracy", seed) for seed in range(3)] == [1, 1, 1]
    assert "not recorded for seeds 0, 1 of mlp" in report.origins[0]
    assert statelab.load(released.workdir, "mlp", 2).config.train.lr == 0.05
    assert snapshot(released.workdir / "cells/mlp/seed-0") == cells
    np.testing.assert_array_equal(released.logits(), logits)


def test_a_built_in_released_workdir_goes_on(released):
    workdir = released.root / "s5"
    assert statelab.report(workdir).pending == 1
    assert "delta_b2" in command("access", workdir).output
    before = parameters(workdir, 0, "delta_b2")
    report = statelab.run("s5", preset="smoke", workdir=workdir, arms="delta_b2", seeds="0-2")
    assert (report.pending, set(report.rows["seed"])) == (0, {0, 1, 2})
    np.testing.assert_array_equal(parameters(workdir, 0, "delta_b2"), before)


def test_a_released_workdir_opens_after_its_task_and_a_setting_were_renamed(released):
    workdir = released.root / "floor"
    saved = json.loads((workdir / "config.json").read_text())
    assert saved["cells"][0]["definition"]["task"] == "Apple" and saved["config"]["shallow"]
    trained = statelab.load(workdir, "hybrid", 0)
    assert type(trained.cell.task).__name__ == "Bindings" and trained.config.drop_repeated_layers
    assert len(statelab.report(workdir).rows) == 16
