"""What users type and bring is understood, or refused."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

import statelab
from statelab import cli
from statelab.data.corpus import documents
from statelab.launch import running
from statelab.launch.errors import InputError
from statelab.launch.planning.plan import make_plan
from statelab.launch.planning.request import Request
from tests.launch import toy_study
from tests.launch.helpers import TOY, typed


class Untrained(toy_study.Toy):
    row = (("metric", "error"), ("value", 0.1))

    def cells(self, config):
        return [statelab.Cell(config.name, seeds=[0], conditions={"n": 1})]

    def measure(self, trained):
        yield dict(self.row)


def command(*words):
    return CliRunner().invoke(cli.statelab, list(map(str, words)), catch_exceptions=False)


@pytest.fixture
def planned(monkeypatch):
    monkeypatch.setattr(running, "execute", lambda request, study: make_plan(request))
    return statelab.run


def test_python_values_arrive_as_they_are(planned):
    plan = planned("s5", {"eval.lengths": 2 ** np.arange(6, 8)}, seeds=np.arange(2), arms=["lstm"])
    assert (plan.settings["eval.lengths"], plan.jobs[0].entry.seeds) == ([64, 128], [0, 1])
    assert planned("s5", {"eval.lengths": range(8, 11)}).settings["eval.lengths"] == [8, 9, 10]
    names = [Path("a,b"), "(c", "d\\,"]
    plan = planned(TOY, sweep={"name": names, "train.lr": np.geomspace(0.1, 1, 2)})
    assert {job.config.name for job in plan.jobs} == set(map(str, names))
    again = make_plan(typed(*plan.request.arguments()))
    assert [job.entry for job in again.jobs] == [job.entry for job in plan.jobs]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seeds": range(10**12)}, "too many"),
        ({"seeds": [0.5]}, "bad seeds"),
        ({"seeds": []}, "bad seeds"),
        ({"overrides": {"eval.lengths": range(10**12)}}, "may list"),
    ],
)
def test_bad_python_values_are_refused(planned, options, message):
    with pytest.raises(InputError, match=message):
        planned("s5", **options)


def test_repeated_lists_add_up_and_other_repeats_are_refused():
    jobs = make_plan(typed("s5", "--arms=lstm", "--arms=diagonal", "--seeds=0", "--seeds=4-5")).jobs
    assert {job.cell.arm: job.entry.seeds for job in jobs} == {
        "diagonal": [0, 4, 5],
        "lstm": [0, 4, 5],
    }
    for words in ["--preset=smoke", "--preset=cpu"], ["task.T=3", "task.T=4"]:
        with pytest.raises(InputError, match="is given twice"):
            command("run", "s5", *words)


def test_a_config_file_may_return_its_config(tmp_path):
    (file := tmp_path / "config.py").write_text(
        "import copy\ndef configure(config):\n"
        "    config = copy.deepcopy(config); config.train.steps = 7; return config"
    )
    assert make_plan(Request(TOY, config=str(file))).settings["train.steps"] == 7


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("def configure(config): pass\nsweep = {'train.lr': [1]}", "did you mean SWEEP"),
        ("SWEEP = {}\ndef get_config(): pass", "did you mean configure"),
        ("SWEEP = {'train.lr': None}", "a list of values"),
        ("def configure(config): return 3", "or return one"),
    ],
)
def test_a_config_file_that_would_be_misread_is_refused(tmp_path, code, message):
    (file := tmp_path / "config.py").write_text(code)
    with pytest.raises(InputError, match=message):
        make_plan(Request(TOY, config=str(file)))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("conjunction --preset paper train.first=recall", "needs train.curriculum"),
        ("ncr --preset paper train.decay_power=2", "needs train.decay"),
        ("ncr model.layers=1000000000", "from 1 to 256"),
        ("ncr eval.episodes=1000000000", "from 1 to 1,000,000"),
    ],
)
def test_a_setting_with_no_effect_or_no_end_is_refused(words, message):
    with pytest.raises(InputError, match=message):
        make_plan(typed(*words.split()))


def test_a_workdir_is_not_read_as_text(tmp_path):
    (tmp_path / "notes.txt").write_text("words")
    statelab.run(Untrained(), workdir=tmp_path / "runs/one")
    assert documents(str(tmp_path)) == {"notes.txt": "words"}


def test_a_metric_named_pending_is_kept(tmp_path):
    study = Untrained()
    study.row = {"metric": "pending", "value": 3}
    report = statelab.run(study, workdir=tmp_path)
    assert (report.pending, report.rows["value"].tolist()) == (0, [3])


@pytest.mark.parametrize(
    "row", [{"value": 1}, {"metric": "a", "value": [1, 2]}, {"metric": "a", "value": 1, "seed": 4}]
)
def test_a_row_that_would_be_misread_is_refused(tmp_path, row):
    study = Untrained()
    study.row = row
    with pytest.raises(InputError, match="measure must yield"):
        statelab.run(study, workdir=tmp_path)


def test_an_unknown_key_in_a_manifest_is_named(clean, tmp_path):
    file = Path(shutil.copy(clean / "config.json", tmp_path))
    file.write_text(json.dumps(json.loads(file.read_text()) | {"colour": "red"}))
    with pytest.raises(InputError, match="colour"):
        statelab.status(tmp_path)


def test_escape_codes_do_not_reach_the_terminal(tmp_path, capsys):
    statelab.run(Untrained(), {"name": "\x1b]0;title\a\x9b"}, workdir=tmp_path)
    shown = "".join(capsys.readouterr()) + command("status", tmp_path).output
    assert "\\x1b]0;title" in shown and not {"\x1b", "\a", "\x9b"} & set(shown)
