import doctest
import importlib
import re
from pathlib import Path

import pytest

import statelab
from statelab.launch.errors import InputError

pytestmark = pytest.mark.usefixtures("unoptimised")

DOCS = Path(__file__).parents[2] / "docs"


WITH_EXAMPLES = [
    ".".join(file.relative_to(DOCS.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in ("ncr", "ssm_hybrid", "statelab")
    for file in sorted((DOCS.parent / package).rglob("*.py"))
    if ">>> " in file.read_text()
]


def examples(page):
    return re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_docstring_examples(module):
    failed, attempted = doctest.testmod(
        importlib.import_module(module), optionflags=doctest.ELLIPSIS
    )
    assert attempted and not failed


def test_the_documented_study_runs_and_passes(tmp_path):
    (tmp_path / "parity.py").write_text(examples("extending.md")[0])
    report = statelab.run(tmp_path / "parity.py", workdir=tmp_path / "run")
    assert [verdict["verdict"] for verdict in report.verdicts] == ["PASS"]


def test_the_documented_arm_is_measured_and_one_without_a_write_is_refused(tmp_path):
    code, file = examples("extending.md")[1], tmp_path / "hebb.py"
    options = {"preset": "smoke", "arms": "hebb", "seeds": 0, "workdir": tmp_path / "run"}
    file.write_text(code.replace("Hebb(config.task.d)", "nn.Dense(16)"))
    with pytest.raises(InputError, match="'hebb' must subclass"):
        statelab.run(file, **options)
    file.write_text(code)
    assert {"mean_cos", "phase_residual"} <= set(statelab.run(file, **options).rows["metric"])


def test_the_readme_example_runs():
    (code,) = examples("../README.md")
    names = {}
    exec(code, names)
    assert names["out"].shape == (2, 100, 4, 16)
    assert names["direction"][0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]


def test_the_model_examples_run_and_a_users_mixer_trains(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (DOCS / "models.md").read_text(), {"__name__": __name__}
    exec("".join(examples("models.md")), names)
    assert str(names["stream"].bytes()) in page
    assert set(names["report"].rows.query("metric == 'accuracy'")["arm"]) == {"signed"}
