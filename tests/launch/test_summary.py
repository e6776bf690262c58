"""Every report's table, and which swept keys are picked."""

import numpy as np
import pandas as pd
import pytest

import statelab
from statelab.launch import terminal
from statelab.launch.analysis.summary import Score, Summary
from tests.launch import toy_study

QUICK = {"arms": "narrow", "seeds": [0, 1]}


def test_a_swept_rate_is_a_column_and_a_figure_and_steps_are_never_picked(tmp_path, capsys):
    sweep = {"train.lr": [1e-6, 1e-2], "train.steps": [20, 40]}
    report = statelab.run(toy_study.STUDY, workdir=tmp_path, sweep=sweep, **QUICK)
    table = pd.read_csv(tmp_path / "summary.csv")
    assert table[["train.steps", "train.lr"]].to_numpy().tolist() == [[20, 0.01], [40, 0.01]]
    rows = report.rows.query("metric == 'error' and `train.lr` == 0.01")
    want = rows.groupby("train.steps")["value"].agg(["mean", "std", "size"])
    np.testing.assert_allclose(table[["error", "error sd", "error seeds"]], want)
    shown = Score(*want.iloc[0, :2], 2).text(want["mean"].max())
    assert shown in capsys.readouterr().out and shown in report.body
    name = next(name for name in report.figures if name.startswith("search-train.lr"))
    assert (tmp_path / f"figures/{name}.pdf").read_bytes().startswith(b"%PDF")
    assert "<svg" in (tmp_path / f"figures/{name}.svg").read_text()


def test_arms_with_other_budgets_are_not_set_side_by_side(tmp_path):
    for arm, steps in {"narrow": 40, "wide": 20}.items():
        options = {"arms": arm, "seeds": 0, "workdir": tmp_path / arm}
        statelab.run(toy_study.STUDY, {"train.steps": steps}, **options)
    report = statelab.report(tmp_path / "narrow", tmp_path / "wide", study=toy_study.STUDY)
    assert {v["conditions"]["train.steps"] for v in report.verdicts} == {20, 40}
    assert sum(name.startswith("loss") for name in report.figures) == 2


def test_a_dead_seed_stays_in_a_score():
    assert Score.of([0.5, np.nan]).text(1) == "nan ± nan (2)"
    assert Score.of([0.5]).text(1) == "0.500 (1)"


def test_a_name_stays_text():
    table = Summary([{"arm": "[a_b|_c] 5% \\x\n<i>", "s": Score(1, 0.25, 3)}], ["arm"], ["s"], "")
    assert r"| \[a_b\|\_c\] 5% \\x \<i\> | 1.000 ± 0.250 (3) |" in table.markdown()
    name = r"{[}a\_b\textbar{}\_c] 5\% \textbackslash{}x \textless{}i\textgreater{}"
    assert rf"{name} & 1.000 $\pm$ 0.250 (3) \\" in table.latex()


@pytest.mark.parametrize(("width", "parts"), [(80, 1), (30, 2)])
def test_a_narrow_terminal_gets_the_table_in_parts(width, parts, monkeypatch, capsys):
    monkeypatch.setattr(terminal, "stdout", terminal._Console(force_terminal=True, width=width))
    terminal.print_wide_table(["arm", "a", "b"], [["mine", "1" * 15, "2" * 15]], keys=1)
    shown = capsys.readouterr().out
    assert shown.count("mine") == parts and "1" * 15 in shown and "2" * 15 in shown
