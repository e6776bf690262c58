import re
from pathlib import Path

import statelab

DOCS = Path(__file__).parents[2] / "docs"


def test_the_documented_study_runs_and_passes(tmp_path):
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS / "extending.md").read_text(), re.DOTALL)
    (tmp_path / "parity.py").write_text(code)
    report = statelab.run(tmp_path / "parity.py", workdir=tmp_path / "run")
    assert [verdict["verdict"] for verdict in report.verdicts] == ["PASS"]


def test_the_readme_example_runs():
    (code,) = re.findall(r"```python\n(.*?)```", (DOCS.parent / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code, names)
    assert names["out"].shape == (2, 100, 4, 16)
    assert names["direction"][0].tolist() == [0, 0, 0, 1, 0, 0, 0, 0]
