"""What a newcomer sees: the public names, a report, and its figures."""

import inspect

import jax
import numpy as np
import pytest
from etils import epath

import statelab
from statelab.launch.analysis import plots
from statelab.launch.analysis.results import read_results
from statelab.launch.workdir.store import Workdir
from tests.launch import toy_study


def test_each_public_name_is_listed_with_its_arguments_and_an_example():
    assert {"by_seed", "median", "__version__"} <= set(dir(statelab))
    assert statelab.__version__[0].isdigit()
    for name in statelab.__all__:
        text = inspect.getdoc(getattr(statelab, name))
        assert ">>> " in text and ("Args:" in text or name == "studies"), name


def test_a_report_opens_in_words_and_puts_unjudged_claims_last(clean, tmp_path, capsys):
    def unfair(rows):
        raise statelab.Vacuous("no rival")

    class Told(toy_study.Toy):
        question = "Can it fit <a> sine?"
        arm_meanings = {"narrow": "eight units"}  # noqa: RUF012
        claims = (
            statelab.Claim("A", unfair, title="It beats a rival"),
            statelab.Claim("B", toy_study.learns, title="It learns"),
        )

    report = statelab.report(clean, out=tmp_path, study=Told())
    assert [(v["claim"], v["outcome"]) for v in report.verdicts] == [("B", "met"), ("A", "vacuous")]
    shown = capsys.readouterr().out
    for words in "narrow: eight units", "Met: It learns, n=2.", "It learns (B, n=2)", "met (PASS)":
        assert words in shown and words in report._repr_html_()
    assert shown.index("Can it fit") < shown.index("Claim") and "<a>" not in report._repr_html_()


def test_the_loss_figure_marks_the_curriculum_and_keeps_an_arms_colour(clean):
    with plots.drawing_arms(["wide", "narrow"]):
        (figure,) = plots.loss_figures(read_results([Workdir(clean)]))
        colours = plots.arm_colour("narrow"), plots.arm_colour("wide")
    *curves, mark = figure.drawing.axes[0].lines
    assert {curve.get_color() for curve in curves} == {colours[0]} != {colours[1]}
    assert list(mark.get_xdata()) == [15, 15]


@pytest.mark.parametrize("limits", [(1.2, 9), (4.1, 4.6), (1e-7, 10)])
def test_a_logarithmic_axis_always_has_numbers(limits):
    _, (axes,) = plots.canvas()
    plots.log_axis(axes.yaxis)
    axes.set_ylim(limits)
    assert sum(limits[0] <= tick <= limits[1] for tick in axes.get_yticks()) >= 2


@pytest.mark.parametrize("examples", [7, 4096])
def test_evaluate_is_the_mean_over_the_seeds_examples(examples):
    cell = toy_study.STUDY.cells(toy_study.STUDY.config("cpu"))[0]
    variables = cell.model.init(jax.random.key(0), np.ones((1, 2)))
    trained = statelab.Trained(cell, None, 3, variables, epath.Path())
    x, y = jax.vmap(cell.task.sample)(jax.random.split(trained.key("evaluate"), examples))
    want = float(np.mean((trained(x) - y) ** 2))
    assert trained.evaluate(examples=examples) == {"error": pytest.approx(want, rel=1e-5)}
